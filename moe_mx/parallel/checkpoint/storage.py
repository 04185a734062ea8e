"""Writes and reads the files of pieces. Nothing is pickled."""

import json
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_mx.files import sync
from moe_mx.parallel.checkpoint.index import CheckpointError, Index, file_checksum
from moe_mx.parallel.checkpoint.pieces import Held, overlap


def write_file(path: Path, tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    # safetensors ignores the umask, and would leave a file that only its owner can read.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, header)
    path.chmod(mode)
    sync(path)


def write_pieces(path: Path, contents: dict[str, tuple[str, torch.Size]], tensors: dict[str, Held]) -> str:
    """Returns the file's checksum."""
    pieces = {stored: tensors[name].pieces[offsets] for stored, (name, offsets) in contents.items()}
    pieces = {name: piece.new_empty(piece.shape, device="cpu").copy_(piece) for name, piece in pieces.items()}
    # With this header, torch's own HuggingFaceStorageReader reads a shards folder too.
    header = {stored: {"saved_offsets": offsets} for stored, (_, offsets) in contents.items()}
    write_file(path, pieces, {"DCP_SHARDING_INFO": json.dumps(header)})
    return file_checksum(path)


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


@torch.no_grad()
def read_pieces(index: Index, tensors: dict[str, Held]) -> None:
    """Fills each held piece from the stored ones that overlap it."""
    by_file = defaultdict(list)
    for name, (_, pieces) in tensors.items():
        for (offsets, target), piece in product(pieces.items(), index.tensors[name].pieces):
            if boxes := overlap(offsets, target.shape, piece.offsets, piece.shape):
                by_file[piece.file].append((name, target[boxes[0]], boxes[1]))
    for file, wanted in by_file.items():
        with safe_open(index.folder / index.shards / file, "pt") as opened:
            for name, target, box in wanted:
                target.copy_(opened.get_tensor(name)[box])  # which is mapped, not read
