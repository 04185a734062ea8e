"""The exact exchange: ranks trade their message sizes, and the host reads them. Mistakes travel with the sizes."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from moe_mx.parallel.agreement import check_same, together
from moe_mx.parallel.exchange.schedule import Chunk, Placement, Schedule, out_of_range, sort_copies


class Header(NamedTuple):
    """What a rank says of its call, beside the sizes of its messages."""

    signature: int  # a hash of what all ranks must share, or FAILED
    wants_dx: int
    wants_dweights: int
    bad_ids: int


FAILED = -1


class Agreed(NamedTuple):
    schedule: Schedule
    ids: Tensor  # [copies, k]: each copy's local experts
    wanted: tuple[bool, bool]  # whether any rank needs the gradients of its tokens, and of its weights
    capacity: float  # with which an exchange of fixed size would have held this call


def exact_schedule(
    index: Tensor, placement: Placement, call: Mapping[str, object], wanted: tuple[bool, bool], backend: str
) -> Agreed:
    """Makes the layer's one host sync.

    index: [tokens, k]; call: what all ranks must share; wanted: whether tokens and weights need gradients.
    """
    copies, count = sort_copies(index, placement, backend), placement.chunks
    table = _empty_table(placement, index.device)
    for column, value in enumerate((zlib.crc32(repr(call).encode()), *wanted)):
        table[0, :, column].fill_(value)
    table[0, :, 3] = out_of_range(copies.experts, placement).sum()
    table[0, :, len(Header._fields) :] = copies.sizes.view(2 * count, placement.ranks).T
    headers, sent, received = _trade(table, placement)
    _check(headers, call, placement)

    chunks, start = [], 0
    for number in range(count):
        end = start + sum(sent[number])
        chunks.append(Chunk(start, end, sent[number], received[number], sum(received[count + number])))
        start = end
    schedule = Schedule(placement, chunks, copies.routing.tokens[:start], copies.routing.rows, backend)
    ids = copies.local_ids(schedule.tokens, copies.routing.slots[:start], placement.local_experts)
    largest = (max(map(sum, zip(*sizes, strict=True))) for sizes in (sent[:count], sent[count:]))
    loads = zip(largest, placement.even_shares(index.shape[1]), strict=True)
    capacity = max(size / share for size, share in loads) / max(len(index), 1)
    return Agreed(schedule, ids, (any(h.wants_dx for h in headers), any(h.wants_dweights for h in headers)), capacity)


def announce_failure(error: Exception, placement: Placement, device: torch.device) -> NoReturn:
    """Stands in for `exact_schedule` on a rank whose arguments are bad. Raises `error`, and the others raise too."""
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
