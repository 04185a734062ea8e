"""Which rank gets which token. A token goes once to each rank that holds any of its experts: call that a copy.

Copies are sorted by chunk, a run of tokens that travels as one message, and then by rank.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_mx.functional.routing import route
from moe_mx.kernels.operands import Routing
from moe_mx.torch_internals import group_named


class Placement(NamedTuple):
    """Where a layer's experts are. Rank `owner * width + part` holds that part of the owner's experts."""

    group_name: str  # unlike the group, its name can be copied and compiled
    rank: int
    experts: int
    owners: int
    width: int
    chunks: int

    @property
    def group(self) -> dist.ProcessGroup:
        return group_named(self.group_name)

    @property
    def ranks(self) -> int:
        return self.owners * self.width

    @property
    def local_experts(self) -> int:
        return self.experts // self.owners

    def even_shares(self, k: int) -> tuple[float, float]:
        """The copies and the slots that a token sends to each rank, on average, if it picks k experts at random."""
        missed = 1.0
        for taken in range(min(k, self.experts)):
            missed *= max(self.experts - self.local_experts - taken, 0) / (self.experts - taken)
        return 1 - missed, k / self.owners


class Chunk(NamedTuple):
    start: int  # among this rank's sorted copies
    end: int
    sent: list[int]  # copies, for each rank
    received: list[int]
    slots: int  # at most this many slots of the received copies name an expert here


class Schedule(NamedTuple):
    placement: Placement
    chunks: list[Chunk]
    tokens: Tensor  # int32 [copies]: each copy's token
    rows: Tensor  # int32 [tokens, width * k]: each token's copies, UNUSED_SLOT, and BAD_SLOT for one left behind
    backend: str


class Copies(NamedTuple):
    """A call's copies, sorted by message."""

    experts: Tensor  # int64 [tokens, k]
    same: Tensor  # bool [tokens, k, k]: whether two slots' experts have the same owner
    messages: Tensor  # [tokens, width * k]: the message of each slot that makes a copy, else the number of messages
    routing: Routing  # of `messages`
    sizes: Tensor  # int64 [2, messages]: the copies in each, and their slots that name an expert of its rank

    def local_ids(self, tokens: Tensor, slots: Tensor, local: int) -> Tensor:
        """[copies, k]: the experts of these copies, as their rank numbers them. `local` stands for another rank's."""
        here = self.same[tokens, slots % self.experts.shape[1]]
        return torch.where(here, (self.experts % local)[tokens], local).to(
            torch.int16 if local < 1 << 15 else torch.int32
        )


def sort_copies(index: Tensor, placement: Placement, backend: str) -> Copies:
    """index: [tokens, k]. An id out of range makes no copy."""
    tokens, device, count = index.shape[0], index.device, placement.chunks * placement.ranks
    index = index.long()
    owner, unused = index // placement.local_experts, (index < 0) | (index >= placement.experts)
    same = owner[:, :, None] == owner[:, None, :]
    first_message = owner * placement.width
    if placement.chunks > 1:
        chunk = torch.arange(tokens, device=device) * placement.chunks // max(tokens, 1)
        first_message += chunk[:, None] * placement.ranks
    messages = first_message[:, None] + torch.arange(placement.width, device=device)[:, None]  # [tokens, width, k]
    messages = messages.masked_fill(unused[:, None], count)
    ones = messages.new_ones(()).expand(messages.numel())
    slots = messages.new_zeros(count + 1).scatter_add(0, messages.flatten(), ones)[:-1]
    messages = messages.masked_fill(same.tril(-1).any(2)[:, None], count).flatten(1)
    routing = route(messages, count, backend)
    sizes = torch.stack([routing.offs.diff(prepend=routing.offs.new_zeros(1)).long(), slots])
    return Copies(index, same, messages, routing, sizes)


def out_of_range(index: Tensor, placement: Placement) -> Tensor:
    return (index < 0) | (index > placement.experts)
