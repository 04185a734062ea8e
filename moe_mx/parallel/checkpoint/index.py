"""`index.json`: the format version, the caller's values, each tensor's pieces and each file's checksum.

Version 1 has no checksums, and holds one optimizer, whose type stands beside its groups.
"""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

FORMAT, VERSION = "moe_mx.checkpoint", 2
INDEX = "index.json"
SHARDS = r"shards-[0-9a-f]{32}"


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, cannot be read, or does not fit the model."""


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def index_text(
    shards: str,
    values: dict[str, Any],
    tensors: dict[str, TensorStorageMetadata],
    files: dict[MetadataIndex, str],
    checksums: dict[str, str],
) -> str:
    entries = {}
    for name, stored in tensors.items():
        pieces = [
            {"file": files[MetadataIndex(name, chunk.offsets)], "offsets": chunk.offsets, "shape": chunk.sizes}
            for chunk in stored.chunks
        ]
        dtype = str(stored.properties.dtype).removeprefix("torch.")
        entries[name] = {"dtype": dtype, "shape": stored.size, "pieces": pieces}
    contents = {"format": FORMAT, "version": VERSION, "shards": shards, "values": values, "tensors": entries}
    # The checksum is of what a reader gets, and JSON turns every key into a string.
    contents = json.loads(json.dumps(contents | {"files": checksums}))
    return json.dumps(contents | {"sha256": _checksum(contents)})


class Index:
    """Reads and checks a folder's index."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, TensorStorageMetadata] = {}
        self.files: dict[MetadataIndex, str] = {}
        path = folder / INDEX
        try:
            self._read(json.loads(path.read_bytes()))
        except OSError as error:
            raise CheckpointError(f"{folder} holds no checkpoint: {INDEX}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged, or is not a checkpoint's index: {error!r}") from error

    def _read(self, index: dict[str, Any]) -> None:
        if index["format"] != FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        if index["version"] > VERSION:
            raise CheckpointError(
                f"{self.folder / INDEX} has format version {index['version']}, but this moe_mx reads up to "
                f"{VERSION}: upgrade it"
            )
        self.shards: str = _matching(SHARDS, index["shards"])
        self.extra: dict[str, Any] = dict(index["values"]["extra"])
        self.optimizer: dict[str, Any] = dict(index["values"]["optimizer"])
        for name, entry in index["tensors"].items():
            self._add(name, entry)
        self.checksums: dict[str, str | None] = dict.fromkeys(self.files.values())
        if index["version"] == 1 and "sha256" not in index:
            for entry in self.optimizer.get("parameters", {}).values():
                entry["type"] = self.optimizer["type"]
        elif index.pop("sha256") == _checksum(index):
            self.checksums = {file: index["files"][file] for file in self.checksums}
        else:
            raise ValueError("it does not match its checksum")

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


def _matching(pattern: str, name: str) -> str:
    """An index may name only files inside its own folder."""
    if not re.fullmatch(pattern, name):
        raise ValueError(f"it names the file {name!r}")
    return name
