"""Writes and reads the pieces, as a storage back end of `torch.distributed.checkpoint`. Nothing is pickled."""

import dataclasses
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import (
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageWriter,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from moe_mx.files import sync
from moe_mx.parallel.checkpoint.folder import Replacement
from moe_mx.parallel.checkpoint.index import CheckpointError, Index, file_checksum, index_text

T = TypeVar("T")

FILE_BYTES = 1 << 31  # a file is put together in host memory


def write_file(path: Path, tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    # safetensors ignores the umask, and would leave a file that only its owner can read.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, header)
    path.chmod(mode)
    sync(path)


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def _files(items: list[WriteItem]) -> Iterator[list[WriteItem]]:
    """Deals pieces into files. A file holds at most one piece of a tensor, under the tensor's name."""
    file: dict[str, WriteItem] = {}
    size = 0
    for item in items:
        assert item.tensor_data is not None
        piece = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if file and (item.index.fqn in file or size + piece > FILE_BYTES):
            yield list(file.values())
            file, size = {}, 0
        file[item.index.fqn] = item
        size += piece
    if file:
        yield list(file.values())


class Writer(StorageWriter):
    def __init__(self, replacement: Replacement, extra: dict[str, Any]) -> None:
        self.replacement, self.extra = replacement, extra  # rank 0's are the ones used

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self.replacement.begin()
        shards = self.replacement.shards.name
        return [dataclasses.replace(plan, storage_data=(shards, rank)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        (shards, rank), results = plan.storage_data, []
        for number, items in enumerate(_files(plan.items)):
            path = self.replacement.folder / shards / f"{rank}-{number}.safetensors"
            pieces = {}
            for item in items:
                piece = planner.resolve_data(item)
                assert isinstance(piece, Tensor)
                pieces[item.index.fqn] = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
            # With this header, torch's own HuggingFaceStorageReader reads a shards folder too.
            offsets = {item.index.fqn: {"saved_offsets": item.index.offset} for item in items}
            write_file(path, pieces, {"DCP_SHARDING_INFO": json.dumps(offsets)})
            file = path.name, file_checksum(path)
            results += [WriteResult(item.index, pieces[item.index.fqn].nbytes, file) for item in items]
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        written = {result.index: result.storage_data for of_rank in results for result in of_rank}
        files, checksums = {piece: file for piece, (file, _) in written.items()}, dict(written.values())
        tensors = {name: t for name, t in metadata.state_dict_metadata.items() if isinstance(t, TensorStorageMetadata)}
        values = {"extra": self.extra, "optimizer": metadata.planner_data}
        self.replacement.commit(index_text(self.replacement.shards.name, values, tensors, files, checksums), checksums)


def check_files(index: Index, rank: int = 0, ranks: int = 1) -> None:
    """Finds missing and damaged files among this rank's share, so that a load fails before changing anything."""
    for file, checksum in sorted(index.checksums.items())[rank::ranks]:
        path = index.folder / index.shards / file
        try:
            safe_open(path, "pt")
            if checksum is not None and file_checksum(path) != checksum:
                raise ValueError("it does not match its checksum")
        except (OSError, SafetensorError, ValueError) as error:
            raise CheckpointError(f"{path} is missing or damaged: {error}") from error


def read_pieces(index: Index, planner: LoadPlanner) -> None:
    by_file = defaultdict(list)
    for item in planner.create_local_plan().items:
        by_file[index.files[item.storage_index]].append(item)
    for name, items in by_file.items():
        with safe_open(index.folder / index.shards / name, "pt") as file:
            for item in items:
                piece = file.get_tensor(item.storage_index.fqn)  # mapped, not read
                planner.resolve_tensor(item).copy_(window(piece, item.storage_offsets, item.lengths))


def window(tensor: Tensor, offsets: torch.Size, lengths: torch.Size) -> Tensor:
    for dim, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
        tensor = tensor.narrow(dim, offset, length)
    return tensor
