"""Which rank gets which token. A token goes once to each rank that holds any of its experts: call that a copy.

Copies are sorted by chunk, a run of tokens that travels as one message, and then by rank.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.parallel.agreement import check_same, together


class Placement(NamedTuple):
    """Where a layer's experts are. Rank `owner * width + part` holds that part of the owner's experts."""

    group: dist.ProcessGroup
    experts: int
    owners: int
    width: int
    chunks: int

    @property
    def ranks(self) -> int:
        return self.owners * self.width

    @property
    def local_experts(self) -> int:
        return self.experts // self.owners


class Chunk(NamedTuple):
    copies: slice  # of this rank's sorted copies
    sent: list[int]  # copies, for each rank
    received: list[int]
    slots: int  # how many slots of the received copies name an expert here


class Plan(NamedTuple):
    placement: Placement
    chunks: list[Chunk]
    tokens: Tensor  # int32 [copies]: each copy's token
    rows: Tensor  # int32 [tokens, width * k]: each token's copies, and UNUSED_SLOT
    backend: str


class Header(NamedTuple):
    """What a rank says of its call, beside the sizes of its messages."""

    signature: int  # a hash of what all ranks must share, or FAILED
    wants_dx: int
    wants_dweights: int
    bad_ids: int


FAILED = -1


def make_plan(
    index: Tensor, placement: Placement, call: Mapping[str, object], wanted: tuple[bool, bool], backend: str
) -> tuple[Plan, Tensor, tuple[bool, bool]]:
    """Trades message sizes with the other ranks, which is the layer's one host sync.

    index: [tokens, k]; call: what all ranks must share; wanted: whether tokens and weights need gradients.
    Returns the plan, each copy's local expert ids [copies, k], and the gradients that any rank needs.
    """
    (tokens, k), device = index.shape, index.device
    messages, local = placement.chunks * placement.ranks, placement.local_experts
    index = index.long()
    owner, unused = index // local, (index < 0) | (index >= placement.experts)
    same = owner[:, :, None] == owner[:, None, :]
    chunk = torch.arange(tokens, device=device) * placement.chunks // max(tokens, 1)
    first_message = chunk[:, None] * placement.ranks + owner * placement.width
    message = first_message[:, None] + torch.arange(placement.width, device=device)[:, None]  # [tokens, width, k]
    message.masked_fill_(unused[:, None], messages)
    ones = message.new_ones(()).expand(message.numel())
    slot_counts = message.new_zeros(messages + 1).scatter_add_(0, message.flatten(), ones)[:-1]
    message.masked_fill_(same.tril(-1).any(2)[:, None], messages)
    routing = ops.route(message.flatten(1).contiguous(), messages, backend)

    table = _empty_table(placement, device)
    for column, value in enumerate((zlib.crc32(repr(call).encode()), *wanted)):
        table[0, :, column].fill_(value)
    table[0, :, 3] = (unused & (index != placement.experts)).sum()
    sizes = torch.stack([routing.offs.diff(prepend=routing.offs.new_zeros(1)), slot_counts])
    table[0, :, len(Header._fields) :] = sizes.view(2 * placement.chunks, placement.ranks).T
    headers, sent, received = _trade(table, placement)
    _check(headers, call, placement)

    chunks, start = [], 0
    for number in range(placement.chunks):
        end = start + sum(sent[number])
        chunks.append(
            Chunk(slice(start, end), sent[number], received[number], sum(received[placement.chunks + number]))
        )
        start = end
    plan = Plan(placement, chunks, routing.tokens[:start], routing.rows, backend)
    here = same[plan.tokens, routing.slots[:start] % k]
    ids = torch.where(here, (index % local)[plan.tokens], local).to(torch.int16 if local < 1 << 15 else torch.int32)
    return plan, ids, (any(h.wants_dx for h in headers), any(h.wants_dweights for h in headers))


def announce_failure(error: Exception, placement: Placement, device: torch.device) -> NoReturn:
    """Stands in for `make_plan` on a rank whose arguments are bad. Raises `error`, and makes the others raise too."""
    _trade(_empty_table(placement, device).fill_(FAILED), placement)
    with together(ValueError, placement.group):
        raise error


def _empty_table(placement: Placement, device: torch.device) -> Tensor:
    """[to, from] x ranks x (a Header, each chunk's copies, each chunk's slots)."""
    columns = len(Header._fields) + 2 * placement.chunks
    return torch.empty((2, placement.ranks, columns), dtype=torch.int64, device=device)


def _trade(table: Tensor, placement: Placement) -> tuple[list[Header], list[list[int]], list[list[int]]]:
    """Returns every rank's header, and the sizes sent and received: for each column, a list over the ranks."""
    dist.all_to_all_single(table[1], table[0], group=placement.group)
    sent, received = table.cpu().mT.tolist()
    fields = len(Header._fields)
    return [Header(*header) for header in zip(*received[:fields], strict=True)], sent[fields:], received[fields:]


def _check(headers: list[Header], call: Mapping[str, object], placement: Placement) -> None:
    """All ranks hold the same headers, so all take the same branch."""
    if len({header.signature for header in headers}) > 1:
        with together(ValueError, placement.group):
            pass
        check_same("a call of sharded experts", call, placement.group)
    for rank, header in zip(dist.get_process_group_ranks(placement.group), headers, strict=True):
        if header.bad_ids:
            raise ValueError(
                f"top_k_index on rank {rank} holds {header.bad_ids} ids out of range: ids must be between 0 and "
                f"{placement.experts - 1}, or {placement.experts} for an unused slot"
            )
