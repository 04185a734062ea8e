"""Decides which rank writes each piece of a checkpoint, and into which file."""

import zlib
from collections import defaultdict
from typing import NamedTuple

import torch

from moe_mx.parallel.checkpoint.index import Piece, Stored, check_cover
from moe_mx.parallel.checkpoint.per_rank import own_name
from moe_mx.parallel.checkpoint.pieces import Held

FILE_BYTES = 1 << 31  # a file is put together in host memory


class Offer(NamedTuple):
    """What a rank holds of one tensor."""

    dtype: torch.dtype
    shape: torch.Size
    checksum: int | None  # of a plain tensor, which may differ between ranks
    pieces: dict[torch.Size, torch.Size]  # their shapes, by their offsets


# A rank's work. By file, and then by the name in it: the tensor's own name and the piece's offsets.
Files = dict[str, dict[str, tuple[str, torch.Size]]]


def offer_of(tensor: Held, compared: bool) -> Offer:
    piece, checksum = next(iter(tensor.pieces.values())), None
    if compared and piece.numel():
        host = piece.new_empty(piece.shape, device="cpu").copy_(piece)
        checksum = zlib.crc32(host.view(-1).view(torch.uint8).numpy().data)
    return Offer(piece.dtype, tensor.shape, checksum, {offsets: each.shape for offsets, each in tensor.pieces.items()})


def plan(offers: list[dict[str, Offer]]) -> tuple[dict[str, Stored], list[Files]]:
    """A piece that many hold goes to the rank with the least to write. A file has one piece of a tensor at most."""
    tensors: dict[str, Stored] = {}
    first: dict[str, Offer] = {}
    holders = defaultdict(list)
    for rank, offered in enumerate(offers):
        for name, offer in offered.items():
            stored = name if first.setdefault(name, offer)[:3] == offer[:3] else own_name(name, rank, len(offers))
            tensors.setdefault(stored, Stored(offer.dtype, offer.shape, []))
            for offsets, shape in offer.pieces.items():
                holders[stored, name, offsets, shape].append(rank)

    work: list[Files] = [{} for _ in offers]
    written, room = [0] * len(offers), [-1] * len(offers)
    for (stored, name, offsets, shape), ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        rank, size = min(ranks, key=written.__getitem__), shape.numel() * tensors[stored].dtype.itemsize
        files = work[rank]
        if size > room[rank] or stored in files[next(reversed(files))]:
            files[f"{rank}-{len(files)}.safetensors"], room[rank] = {}, FILE_BYTES
        files[file := next(reversed(files))][stored] = name, offsets
        written[rank], room[rank] = written[rank] + size, room[rank] - size
        tensors[stored].pieces.append(Piece(file, offsets, shape))
    for name, tensor in tensors.items():
        check_cover(name, tensor)
    return tensors, work
