"""Files of tokens, which are read where they lie: nanoGPT's and llm.c's .bin, and numpy's .npy."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from moe_mx.errors import UsageError

SUFFIXES = (".bin", ".npy")
# A header is 256 int32, which start with a magic number, a version and the count of tokens.
HEADER_BYTES = 1024
HEADERS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
PIECE = 1 << 22  # tokens held in memory at a time


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: str
    tokens: int
    offset: int = 0  # in bytes

    def read(self, start: int, count: int) -> NDArray[Any]:
        """Up to `count` tokens."""
        count = min(count, self.tokens - start)
        tokens = np.fromfile(self.path, self.dtype, count, offset=self.offset + start * np.dtype(self.dtype).itemsize)
        if len(tokens) < count:
            raise UsageError(f"{self.path} has become shorter since the run opened it")
        return tokens


def whole_file(path: Path, dtype: str) -> Shard:
    return Shard(path, dtype, path.stat().st_size // np.dtype(dtype).itemsize)


def open_shard(path: Path, vocabulary: int) -> Shard:
    return _open_npy(path) if path.suffix.lower() == ".npy" else _open_bin(path, vocabulary)


def _open_npy(path: Path) -> Shard:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} is not an array that numpy saved ({error}); bare uint16 tokens go in .bin") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else " in Fortran order"
        raise UsageError(f"{path} holds {array.dtype}{order}, but must hold integers, row by row")
    return Shard(path, array.dtype.str, array.size, array.offset)


def _open_bin(path: Path, vocabulary: int) -> Shard:
    size, start = path.stat().st_size, np.fromfile(path, "<i4", HEADER_BYTES // 4).tolist()
    if len(start) > 2 and (dtype := HEADERS.get((start[0], start[1]))):
        if size != (expected := HEADER_BYTES + start[2] * np.dtype(dtype).itemsize):
            raise UsageError(f"{path} has {size:,} bytes, but its header's {start[2]:,} tokens take {expected:,}")
        return Shard(path, dtype, start[2], HEADER_BYTES)
    # In wider integers, every second uint16 is 0 or nearly so.
    if size % 2 or vocabulary > 2**16 or (len(start) >= 16 and any(start) and all(0 <= n < 2**16 for n in start)):
        raise UsageError(
            f"{path} has no header, so it must hold uint16, which does not fit its bytes or the vocabulary of "
            f"{vocabulary:,}; save the tokens as .npy, which records their type"
        )
    return whole_file(path, "<u2")


def scan(shards: Sequence[Shard], vocabulary: int) -> str:
    """Checks every token, and returns a SHA-256 that does not depend on how they are stored."""
    digest = hashlib.sha256()
    total = sum(shard.tokens for shard in shards)
    with tqdm(desc="checking", total=total, unit="token", unit_scale=True, delay=2, leave=False, disable=None) as bar:
        for shard in shards:
            for start in range(0, shard.tokens, PIECE):
                tokens = shard.read(start, PIECE)
                if tokens.min() < 0 or tokens.max() >= vocabulary:
                    raise UsageError(
                        f"{shard.path} holds the token {tokens.min() if tokens.min() < 0 else tokens.max()}, but the "
                        f"model's vocab_size is {vocabulary}"
                    )
                digest.update(tokens.astype("<u4").data)
                bar.update(len(tokens))
    return digest.hexdigest()
