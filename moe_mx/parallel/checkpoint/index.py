"""`index.json`: the format version, the caller's values, each tensor's pieces and each file's checksum.

Version 1 has no checksums, and holds one optimizer, whose type stands beside its groups.
"""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

FORMAT, VERSION = "moe_mx.checkpoint", 2
INDEX = "index.json"
SHARDS = r"shards-[0-9a-f]{32}"


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, cannot be read, or does not fit the model."""


class Piece(NamedTuple):
    file: str
    offsets: torch.Size
    shape: torch.Size


class Stored(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    pieces: list[Piece]


def check_cover(name: str, tensor: Stored) -> None:
    for _, offsets, shape in tensor.pieces:
        if not all(0 <= at <= at + size <= end for at, size, end in zip(offsets, shape, tensor.shape, strict=True)):
            raise ValueError(f"a piece of {name} lies outside it")
    sizes = {piece.offsets: math.prod(piece.shape) for piece in tensor.pieces}
    if len(sizes) != len(tensor.pieces) or sum(sizes.values()) != math.prod(tensor.shape):
        raise ValueError(f"the pieces of {name} do not cover it")


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def index_text(shards: str, values: dict[str, Any], tensors: dict[str, Stored], checksums: dict[str, str]) -> str:
    entries = {
        name: {"dtype": str(dtype).removeprefix("torch."), "shape": shape, "pieces": [p._asdict() for p in pieces]}
        for name, (dtype, shape, pieces) in tensors.items()
    }
    contents = {"format": FORMAT, "version": VERSION, "shards": shards, "values": values, "tensors": entries}
    # The checksum is of what a reader gets, and JSON turns every key into a string.
    contents = json.loads(json.dumps(contents | {"files": checksums}))
    return json.dumps(contents | {"sha256": _checksum(contents)})


class Index:
    """Reads and checks a folder's index."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, Stored] = {}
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
        self.checksums: dict[str, str | None] = {p.file: None for t in self.tensors.values() for p in t.pieces}
        if index["version"] == 1 and "sha256" not in index:
            for entry in self.optimizer.get("parameters", {}).values():
                entry["type"] = self.optimizer["type"]
        elif index.pop("sha256") == _checksum(index):
            self.checksums = {file: index["files"][file] for file in self.checksums}
        else:
            raise ValueError("it does not match its checksum")

    def _add(self, name: str, entry: dict[str, Any]) -> None:
        if not isinstance(dtype := vars(torch).get(entry["dtype"]), torch.dtype):
            raise ValueError(f"{name} has the unknown dtype {entry['dtype']!r}")
        pieces = [
            Piece(_matching(r"\d+-\d+\.safetensors", p["file"]), torch.Size(p["offsets"]), torch.Size(p["shape"]))
            for p in entry["pieces"]
        ]
        self.tensors[name] = Stored(dtype, torch.Size(entry["shape"]), pieces)
        check_cover(name, self.tensors[name])


def _matching(pattern: str, name: str) -> str:
    """An index may name only files inside its own folder."""
    if not re.fullmatch(pattern, name):
        raise ValueError(f"it names the file {name!r}")
    return name
