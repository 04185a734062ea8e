"""Text as one file of tokens, read a sequence at a time, so that its size is bounded by the disk alone."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from moe_mx.errors import UsageError
from moe_mx.files import replacing
from moe_mx.recipes.text import documents, text_of

HELD_OUT_EVERY = 20  # one sequence in 20 is never trained on


class Encoder(Protocol):
    name: str  # changes whenever the tokens would
    dtype: str

    def render(self, record: dict[str, Any]) -> str:
        """The text of a JSON Lines record."""

    def encode(self, document: Iterator[str]) -> Iterator[bytes]:
        """A document's tokens, as the bytes of `dtype`."""


class Bytes:
    """Each byte of UTF-8 is a token."""

    name, dtype, vocabulary = "bytes", "u1", 256

    def render(self, record: dict[str, Any]) -> str:
        text = text_of(record)
        return text + "\n" if text and not text.endswith("\n") else text

    def encode(self, document: Iterator[str]) -> Iterator[bytes]:
        return (piece.encode() for piece in document)


def tokenize(files: Sequence[Path], encoder: Encoder, path: Path) -> str:
    """Writes the tokens to `path`, unless it holds those of these very files already. Returns their SHA-256."""
    index = path.with_suffix(".json")
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    sources = hashlib.sha256(json.dumps([encoder.name, stamps]).encode()).hexdigest()
    try:
        known = json.loads(index.read_bytes())
        if known["sources"] == sources and known["bytes"] == path.stat().st_size:
            return known["sha256"]
    except (OSError, ValueError, KeyError):
        pass  # It is only a cache.
    index.unlink(missing_ok=True)
    digest = hashlib.sha256()
    bar = tqdm(desc="reading", unit="token", unit_scale=True, delay=2, leave=False)
    with bar, replacing(path, sole_writer=True) as draft, draft.open("wb") as out:
        for file in files:
            for document in documents(file, encoder.render):
                for tokens in encoder.encode(document):
                    out.write(tokens)
                    digest.update(tokens)
                    bar.update(len(tokens) // np.dtype(encoder.dtype).itemsize)
    with replacing(index, sole_writer=True) as draft:
        draft.write_text(json.dumps({"sources": sources, "bytes": path.stat().st_size, "sha256": digest.hexdigest()}))
    return digest.hexdigest()


def shuffled(position: int, size: int, key: bytes) -> int:
    """Entry `position` of a permutation of range(size) that takes no memory.

    A Feistel network permutes the next power of four; following it until it comes back in range permutes the range.
    """
    bits = (size.bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        high, low = position >> bits, position & mask
        for round_ in range(4):
            noise = hashlib.blake2s(low.to_bytes(8) + bytes([round_]) + key, digest_size=8).digest()
            high, low = low, high ^ (int.from_bytes(noise) & mask)
        position = high << bits | low
        if position < size:
            return position


class Corpus:
    """A token file, cut into sequences of `length` + 1 tokens: the inputs, and one more for the last target."""

    def __init__(self, path: Path, dtype: str, length: int) -> None:
        self.path, self.dtype, self.width = path, np.dtype(dtype), length + 1
        self.tokens = path.stat().st_size // self.dtype.itemsize
        sequences = self.tokens // self.width
        if not self.tokens:
            raise UsageError("the files of --data are empty")
        if sequences < 2:
            raise UsageError(
                f"the data is {self.tokens} tokens long, but one sequence to train on and one to hold out take "
                f"{2 * self.width}; add text, or lower --sequence-length"
            )
        self.held_out_sequences = -(-sequences // HELD_OUT_EVERY)
        self.training_sequences = sequences - self.held_out_sequences

    def training(self, positions: Iterable[int], seed: int) -> Tensor:
        """The sequences at these places in the order of training, which visits each once an epoch.

        The order depends on the seed alone, so a resumed run needs no state and may have any number of ranks.
        """
        indices = []
        for position in positions:
            epoch, place = divmod(position, self.training_sequences)
            index = shuffled(place, self.training_sequences, f"{seed},{epoch}".encode())
            indices.append(index + index // (HELD_OUT_EVERY - 1) + 1)
        return self._read(indices)

    def held_out(self, positions: Iterable[int], count: int) -> Tensor:
        """Those at these places among `count` held-out sequences, spread evenly over the file."""
        return self._read([position * self.held_out_sequences // count * HELD_OUT_EVERY for position in positions])

    def _read(self, indices: Sequence[int]) -> Tensor:
        """Returns int64 [sequences, length + 1]."""
        size, rows = self.width * self.dtype.itemsize, []
        with open(self.path, "rb", buffering=0) as file:
            for index in indices:
                file.seek(index * size)
                rows.append(file.read(size))
        return torch.from_numpy(np.frombuffer(b"".join(rows), self.dtype).astype(np.int64)).view(-1, self.width)
