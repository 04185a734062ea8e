"""Whole conversations, packed into sequences."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from moe_mx.errors import UsageError
from moe_mx.recipes.data.corpus import IGNORED, Batch
from moe_mx.recipes.data.shards import PIECE, Shard

# A stored token is a uint32, whose top bits mark a token of an answer and the first of a conversation.
ANSWER, FIRST = 1 << 31, 1 << 30
TOKEN = FIRST - 1


def best_fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups the indices of `sizes`: from the largest down, each goes into the fullest group that has room for it."""
    groups: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the keys of by_room, sorted
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if (at := bisect.bisect_left(rooms, sizes[index])) == len(rooms):
            groups.append([])
            room, group = capacity, groups[-1]
        else:
            room, group = rooms[at], by_room[rooms[at]].pop()
            if not by_room[room]:
                del by_room[rooms.pop(at)]
        group.append(index)
        if (room := room - sizes[index]) not in by_room:
            bisect.insort(rooms, room)
        by_room[room].append(group)
    return groups


class Conversations:
    """A `corpus.Sequences` in which only answers are targets. A conversation longer than a sequence loses its end."""

    def __init__(self, shard: Shard, length: int, pack: bool) -> None:
        self.shard, self.length, self.tokens = shard, length, shard.tokens
        found = (np.flatnonzero(shard.read(at, PIECE) & FIRST) + at for at in range(0, shard.tokens, PIECE))
        bounds = np.concatenate([*found, [shard.tokens]])
        starts, sizes = bounds[:-1], np.diff(bounds) - 1  # The last token is a target, but no input.
        self.found, self.longest = len(sizes), int(sizes.max(initial=0))
        self.cut = self.lost_tokens = 0
        for n in np.flatnonzero(sizes > length):
            answers = shard.read(int(starts[n]) + 1, int(sizes[n])) & ANSWER
            self.cut += 1
            self.lost_tokens += int(np.count_nonzero(answers[length:]))
            sizes[n] = length if answers[:length].any() else 0
        self.starts, self.sizes = starts[sizes > 0].tolist(), sizes[sizes > 0].tolist()
        if self.found and not self.sizes:
            raise UsageError(f"no answer begins within {length} tokens; raise --sequence-length to {self.longest}")
        self.rows = best_fit(self.sizes, length) if pack else [[n] for n in range(len(self.sizes))]
        self.count = len(self.rows)

    def read(self, indices: Sequence[int]) -> Batch:
        rows = [self.rows[index] for index in indices]
        shape = len(rows), max(sum(self.sizes[n] for n in row) for row in rows)
        inputs, targets, positions = (np.full(shape, padding, np.int64) for padding in (0, IGNORED, -1))
        for r, row in enumerate(rows):
            at = 0
            for n in row:
                size = self.sizes[n]
                stored = self.shard.read(self.starts[n], size + 1).astype(np.int64)
                inputs[r, at : at + size] = stored[:-1] & TOKEN
                targets[r, at : at + size] = np.where(stored[1:] & ANSWER, stored[1:] & TOKEN, IGNORED)
                positions[r, at : at + size] = np.arange(size)
                at += size
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), torch.from_numpy(positions))

    def __str__(self) -> str:
        summary = f"{len(self.sizes):,} conversations in {self.count:,} sequences"
        if not self.cut:
            return f"{summary}; none was truncated"
        return (
            f"{summary}; {self.cut:,} were truncated to {self.length} tokens and lost {self.lost_tokens:,} tokens of "
            f"answers. {self.found - len(self.sizes):,} of those had none left, and are left out. "
            f"--sequence-length {self.longest} would keep all"
        )
