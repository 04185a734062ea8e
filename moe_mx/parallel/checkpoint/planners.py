"""Tells `torch.distributed.checkpoint` which pieces of each tensor this rank holds."""

import dataclasses
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    Metadata,
    ReadItem,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from moe_mx.parallel.checkpoint import optimizer_state
from moe_mx.parallel.checkpoint.pieces import Held, Samples, check_replicas
from moe_mx.parallel.checkpoint.storage import window


class SavePieces(DefaultSavePlanner):
    """The base class picks one rank to write a piece that many hold, and checks that the pieces cover each tensor."""

    def __init__(self, tensors: dict[str, Held], optimizer: dict[str, Any], samples: Samples) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.tensors, self.optimizer, self.samples = tensors, optimizer, samples

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, (shape, pieces) in self.tensors.items():
            for offsets, piece in pieces.items():
                data = TensorWriteData(ChunkStorageMetadata(offsets, piece.shape), TensorProperties(piece.dtype), shape)
                items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items, planner_data=(self.optimizer, self.samples))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        optimizers, samples = zip(*(plan.planner_data for plan in all_plans), strict=True)
        check_replicas(samples)
        plans, metadata = super().create_global_plan([SavePlan(plan.items) for plan in all_plans])
        return plans, dataclasses.replace(metadata, planner_data=optimizer_state.merge(optimizers))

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
