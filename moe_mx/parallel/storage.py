"""The checkpoint format, as a storage back end of `torch.distributed.checkpoint`. Nothing in it is pickled.

    index.json                       the format version, each tensor's dtype, shape and pieces, and the caller's values
    shards-<id>/<rank>-<n>.safetensors   the pieces

Each save fills a new shards folder and then renames its index into place, which is the moment it takes effect.
"""

import dataclasses
import json
import math
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
    TensorStorageMetadata,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from moe_mx.files import sync

T = TypeVar("T")

FORMAT, VERSION = "moe_mx.checkpoint", 1
INDEX = "index.json"
SHARDS = r"shards-[0-9a-f]{32}"
FILE_BYTES = 1 << 31  # a file is put together in host memory


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, cannot be read, or does not fit the model."""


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
    def __init__(self, folder: Path, values: dict[str, Any]) -> None:
        self.folder, self.values = folder, values
        self.shards = f"shards-{uuid.uuid4().hex}"  # the coordinator's is the one used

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
        # Reading the old index first keeps this save from replacing a file that is not a checkpoint of ours.
        self._remove_shards(keep=Reader(self.folder).shards if (self.folder / INDEX).exists() else None)
        (self.folder / self.shards).mkdir(parents=True)
        return [dataclasses.replace(plan, storage_data=(self.shards, rank)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        (shards, rank), results = plan.storage_data, []
        for number, items in enumerate(_files(plan.items)):
            path = self.folder / shards / f"{rank}-{number}.safetensors"
            pieces = {}
            for item in items:
                piece = planner.resolve_data(item)
                assert isinstance(piece, Tensor)
                pieces[item.index.fqn] = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
                results.append(WriteResult(item.index, piece.nbytes, path.name))
            # With this header, torch's own HuggingFaceStorageReader reads a shards folder too.
            offsets = {item.index.fqn: {"saved_offsets": item.index.offset} for item in items}
            write_file(path, pieces, {"DCP_SHARDING_INFO": json.dumps(offsets)})
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files = {result.index: result.storage_data for of_rank in results for result in of_rank}
        tensors = {}
        for name, stored in metadata.state_dict_metadata.items():
            assert isinstance(stored, TensorStorageMetadata)
            pieces = [
                {"file": files[MetadataIndex(name, chunk.offsets)], "offsets": chunk.offsets, "shape": chunk.sizes}
                for chunk in stored.chunks
            ]
            dtype = str(stored.properties.dtype).removeprefix("torch.")
            tensors[name] = {"dtype": dtype, "shape": stored.size, "pieces": pieces}
        index = {"format": FORMAT, "version": VERSION, "shards": self.shards, "values": self.values, "tensors": tensors}
        draft = self.folder / self.shards / INDEX
        draft.write_text(json.dumps(index), encoding="utf-8")
        for path in (draft, draft.parent, self.folder):
            sync(path)
        if unseen := [file for file in files.values() if not (draft.parent / file).exists()]:
            raise CheckpointError(f"rank 0 does not see {unseen[0]}: the folder must be shared by all ranks")
        draft.replace(self.folder / INDEX)
        sync(self.folder)
        self._remove_shards(keep=self.shards)

    def _remove_shards(self, keep: str | None) -> None:
        for path in self.folder.glob("shards-*"):
            if path.name != keep and re.fullmatch(SHARDS, path.name):
                shutil.rmtree(path, ignore_errors=True)


class Reader(StorageReader):
    """Reads and checks the index when it is made."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, TensorStorageMetadata] = {}
        self.files: dict[MetadataIndex, str] = {}
        path = folder / INDEX
        try:
            index = json.loads(path.read_bytes())
            if index["format"] != FORMAT:
                raise ValueError(f"its format is {index['format']!r}")
            if index["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has format version {index['version']}, but this moe_mx reads up to {VERSION}: upgrade it"
                )
            self.shards: str = _matching(SHARDS, index["shards"])
            self.values: dict[str, Any] = {key: dict(index["values"][key]) for key in ("extra", "optimizer")}
            for name, entry in index["tensors"].items():
                self._add(name, entry)
        except OSError as error:
            raise CheckpointError(f"{folder} holds no checkpoint: {INDEX}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{path} is damaged, or is not a checkpoint's index: {error!r}") from error

    def _add(self, name: str, entry: dict[str, Any]) -> None:
        dtype, shape, chunks = vars(torch).get(entry["dtype"]), torch.Size(entry["shape"]), []
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{name} has the unknown dtype {entry['dtype']!r}")
        for piece in entry["pieces"]:
            chunk = ChunkStorageMetadata(torch.Size(piece["offsets"]), torch.Size(piece["shape"]))
            spans = zip(chunk.offsets, chunk.sizes, shape, strict=True)
            if not all(0 <= start <= start + size <= end for start, size, end in spans):
                raise ValueError(f"a piece of {name} lies outside it")
            self.files[MetadataIndex(name, chunk.offsets)] = _matching(r"\d+-\d+\.safetensors", piece["file"])
            chunks.append(chunk)
        if sum({chunk.offsets: math.prod(chunk.sizes) for chunk in chunks}.values()) != math.prod(shape):
            raise ValueError(f"the pieces of {name} do not cover it")
        self.tensors[name] = TensorStorageMetadata(TensorProperties(dtype), shape, chunks)

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """Finds missing and truncated files among this rank's share, so that a load fails before changing anything."""
        for file in sorted(set(self.files.values()))[rank::ranks]:
            path = self.folder / self.shards / file
            try:
                safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{path} is missing or damaged: {error}") from error

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(dict(self.tensors))

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file = defaultdict(list)
        for item in plan.items:
            by_file[self.files[item.storage_index]].append(item)
        for name, items in by_file.items():
            with safe_open(self.folder / self.shards / name, "pt") as file:
                for item in items:
                    piece = file.get_tensor(item.storage_index.fqn)  # mapped, not read
                    planner.resolve_tensor(item).copy_(window(piece, item.storage_offsets, item.lengths))
        return _done(None)


def window(tensor: Tensor, offsets: torch.Size, lengths: torch.Size) -> Tensor:
    for dim, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
        tensor = tensor.narrow(dim, offset, length)
    return tensor


def _matching(pattern: str, name: str) -> str:
    """An index may name only files inside its own folder."""
    if not re.fullmatch(pattern, name):
        raise ValueError(f"it names the file {name!r}")
    return name
