"""Tells `torch.distributed.checkpoint` which pieces of each tensor this rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from moe_mx.parallel.storage import window


class Held(NamedTuple):
    """A tensor's stored shape, and views of the pieces that are here, by their offsets in it."""

    shape: torch.Size
    pieces: dict[torch.Size, Tensor]


def held(name: str, tensor: Tensor) -> Held:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return Held(tensor.shape, {torch.Size([0] * tensor.ndim): tensor})
    local = tensor.to_local()
    if not local.numel():
        return Held(_stored_shape(name, tensor), {})
    offsets = tensor.__create_chunk_list__()[0].offsets
    shape = _stored_shape(name, tensor)
    if shape == tensor.shape:
        return Held(shape, {torch.Size(offsets): local})
    expert, first, row, column = offsets
    rows = ((first + half) * tensor.shape[2] + row for half in range(local.shape[1]))
    return Held(shape, {torch.Size([expert, row, column]): local[:, half] for half, row in enumerate(rows)})


def _stored_shape(name: str, tensor: DTensor) -> torch.Size:
    """A gate_up_proj that is split along its width is [E, 2, I, H]. It is stored as [E, 2 I, H], like any other."""
    if tensor.ndim == 4 and tensor.shape[1] == 2 and "gate_up_proj" in name:
        return torch.Size([tensor.shape[0], 2 * tensor.shape[2], tensor.shape[3]])
    return tensor.shape


class SavePieces(DefaultSavePlanner):
    """The base class picks one rank to write a piece that many hold, and checks that the pieces cover each tensor."""

    def __init__(self, tensors: dict[str, Held]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.tensors = tensors

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, (shape, pieces) in self.tensors.items():
            for offsets, piece in pieces.items():
                data = TensorWriteData(ChunkStorageMetadata(offsets, piece.shape), TensorProperties(piece.dtype), shape)
                items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return _piece(self.tensors, write_item.index)


class LoadPieces(DefaultLoadPlanner):
    def __init__(self, tensors: dict[str, Held], stored: dict[str, TensorStorageMetadata]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.tensors, self.stored = tensors, stored

    def create_local_plan(self) -> LoadPlan:
        items = []
        for name, (_, pieces) in self.tensors.items():
            chunks = [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in pieces.items()]
            items += create_read_items_for_chunk_list(name, self.stored[name], chunks)
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return window(_piece(self.tensors, read_item.dest_index), read_item.dest_offsets, read_item.lengths)


def _piece(tensors: dict[str, Held], index: MetadataIndex) -> Tensor:
    assert index.offset is not None
    return tensors[index.fqn].pieces[index.offset]
