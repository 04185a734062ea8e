"""Tokens as sequences, read a few at a time, so that their number is bounded by the disk alone."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from moe_mx.errors import UsageError
from moe_mx.recipes.data.shards import Shard

HELD_OUT_EVERY = 20  # Without data to evaluate on, one sequence in 20 is never trained on.
IGNORED = -100  # a target that is not trained on


@dataclass(frozen=True)
class Batch:
    """Each is int64 [sequences, length]."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None  # within each conversation, and -1 for padding

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.inputs[rows], self.targets[rows], None if self.positions is None else self.positions[rows])

    def to(self, device: torch.device) -> "Batch":
        def move(x: Tensor) -> Tensor:
            return x.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x

        return Batch(move(self.inputs), move(self.targets), None if self.positions is None else move(self.positions))

    def count(self) -> Tensor:
        """The targets that are trained on."""
        return (self.targets != IGNORED).sum()


class Sequences(Protocol):
    tokens: int
    count: int

    def read(self, indices: Sequence[int]) -> Batch: ...


class Stream:
    """Shards end to end, cut into sequences of `length` + 1 tokens: the inputs, and one more for the last target."""

    def __init__(self, shards: Sequence[Shard], length: int) -> None:
        self.shards, self.width = shards, length + 1
        *self.starts, self.tokens = itertools.accumulate((shard.tokens for shard in shards), initial=0)
        self.count = self.tokens // self.width

    def read(self, indices: Sequence[int]) -> Batch:
        parts = []
        for index in indices:
            at, end = index * self.width, (index + 1) * self.width
            while at < end:
                n = bisect.bisect_right(self.starts, at) - 1
                parts.append(self.shards[n].read(at - self.starts[n], end - at).astype(np.int64))
                at += len(parts[-1])
        tokens = torch.from_numpy(np.concatenate(parts)).view(-1, self.width)
        return Batch(tokens[:, :-1], tokens[:, 1:])

    def __str__(self) -> str:
        return f"{self.count:,} sequences"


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
    """The sequences to train on, and those to evaluate on."""

    def __init__(self, data: Sequences, eval_data: Sequences | None = None) -> None:
        self.data, self.eval_data = data, eval_data
        if eval_data is None:
            _check_size(data, "--data", 2, "one sequence to train on and one to hold out")
            self.held_out_sequences = -(-data.count // HELD_OUT_EVERY)
            self.training_sequences = data.count - self.held_out_sequences
        else:
            _check_size(data, "--data", 1, "one sequence")
            _check_size(eval_data, "--eval-data", 1, "one sequence")
            self.training_sequences, self.held_out_sequences = data.count, eval_data.count

    def training(self, positions: Iterable[int], seed: int) -> Batch:
        """The sequences at these places in the order of training, which visits each once an epoch.

        The order depends on the seed alone, so a resumed run needs no state and may have any number of ranks.
        """
        indices = []
        for position in positions:
            epoch, place = divmod(position, self.training_sequences)
            index = shuffled(place, self.training_sequences, f"{seed},{epoch}".encode())
            indices.append(index + index // (HELD_OUT_EVERY - 1) + 1 if self.eval_data is None else index)
        return self.data.read(indices)

    def held_out(self, positions: Iterable[int], count: int) -> Batch:
        """Those at these places among `count` held-out sequences, spread evenly over the data."""
        indices = [position * self.held_out_sequences // count for position in positions]
        if self.eval_data is not None:
            return self.eval_data.read(indices)
        return self.data.read([index * HELD_OUT_EVERY for index in indices])


def _check_size(data: Sequences, option: str, least: int, purpose: str) -> None:
    if not data.tokens:
        raise UsageError(f"the files of {option} are empty")
    if data.count < least:
        raise UsageError(
            f"{option} is {data.tokens} tokens long, which is too short for {purpose}; "
            "add text, or lower --sequence-length"
        )
