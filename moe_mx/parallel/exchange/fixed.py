"""The exchange of fixed size: every message has room for `capacity` times an even share, and no count reaches the host.

A message holds as many of its copies, in order, as fit both its room for copies and its room for their slots. The
rest are left behind, and their tokens' results are NaN.
"""

import math

import torch
from torch import Tensor

from moe_mx.kernels.operands import BAD_SLOT, ceil_div
from moe_mx.parallel.exchange.schedule import Chunk, Placement, Schedule, out_of_range, sort_copies

ONE = 1 << 20  # shares are whole multiples of its inverse, so that a compiler can keep the token count symbolic


def room(placement: Placement, tokens: int, k: int, capacity: float) -> tuple[int, int]:
    """The copies and the slots that one message holds."""
    copies, slots = placement.even_shares(k)
    return (
        ceil_div(tokens * math.ceil(min(capacity * copies, 1) * ONE), ONE),
        ceil_div(tokens * math.ceil(min(capacity * slots, k) * ONE), ONE),
    )


def fixed_schedule(
    index: Tensor, placement: Placement, capacity: float, backend: str
) -> tuple[Schedule, Tensor, Tensor]:
    """Returns the schedule, each copy's local experts [copies, k], and the least capacity that holds this call."""
    (tokens, k), ranks, local = index.shape, placement.ranks, placement.local_experts
    most_copies, most_slots = room(placement, tokens, k, capacity)
    copies = sort_copies(index, placement, backend)
    counts, routing = copies.sizes[0], copies.routing
    starts = routing.offs - counts

    # A place that is left empty carries some other token, and names no expert.
    places = torch.arange(most_copies, device=index.device)
    sources = (starts[:, None] + places).clamp(max=routing.slots.shape[0] - 1).flatten()
    sent_tokens = routing.tokens[sources]
    ids = copies.local_ids(sent_tokens, routing.slots[sources], local).view(ranks, most_copies, k)
    filled = (places < counts[:, None]) & ((ids < local).sum(2).cumsum(1) <= most_slots)
    ids = ids.masked_fill(~filled[..., None], local).flatten(0, 1)

    rank = copies.messages.clamp(max=ranks - 1)
    place = routing.rows - starts[rank]
    rows = torch.where(place < filled.sum(1)[rank], rank * most_copies + place, BAD_SLOT)
    rows = torch.where(routing.rows < 0, routing.rows, rows)
    rows = rows.masked_fill(out_of_range(copies.experts, placement).any(1, keepdim=True), BAD_SLOT).int()

    sizes = [most_copies] * ranks
    chunk = Chunk(0, most_copies * ranks, sizes, sizes, most_slots * ranks)
    largest, shares = copies.sizes.amax(1), placement.even_shares(k)
    needed = torch.maximum(largest[0] / shares[0], largest[1] / shares[1]) / max(tokens, 1)
    return Schedule(placement, [chunk], sent_tokens, rows, backend), ids, needed
