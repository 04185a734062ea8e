"""The all-to-alls of a layer. Each starts when it is asked for and is waited for when its result is needed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Routing, Tokens
from moe_mx.parallel.plan import Chunk, Plan


class Arrival(NamedTuple):
    """One chunk's copies, at the rank of their experts."""

    tokens: Tokens
    extras: list[Tensor]


def encode(x: Tensor, quantized: Settings | None, dtype: torch.dtype) -> Tokens:
    """x [tokens, H] as it travels: with the codes and scales that the GEMM would give it, or else in `dtype`."""
    if quantized is None:
        return Tokens(x.to(dtype))
    codes, scales = ops.quantize(x[None], quantized.row, quantized.rounding, quantized.backend)
    return Tokens(codes[0], scales[0])


def _bytes(rows: Tensor) -> Tensor:
    """A view of contiguous rows in the one dtype that every back end takes."""
    # A dimension of size 0 or 1 may have any stride, which `view` would refuse.
    return rows.as_strided(rows.shape, (rows.shape[1], 1)).view(torch.uint8)


def _start(out: Tensor, rows: Tensor, received: list[int], sent: list[int], plan: Plan) -> dist.Work:
    work = dist.all_to_all_single(_bytes(out), _bytes(rows), received, sent, plan.placement.group, async_op=True)
    assert work is not None
    return work


def dispatch(x: Tokens, extras: Sequence[Tensor], plan: Plan) -> Iterator[Arrival]:
    """Sends each copy its token's row of x and its own row of each extra. Yields what arrives, chunk by chunk.

    All chunks start before the first is waited for, so later ones travel while the caller works on earlier ones.
    """
    narrow = [*extras] if x.scales is None else [*extras, x.scales.index_select(0, plan.tokens)]
    # The narrow parts share a message, which saves the latency of one each.
    messages = [x.values.index_select(0, plan.tokens).contiguous()]
    if narrow:
        messages.append(torch.cat([_bytes(part.contiguous()) for part in narrow], 1))
    pending = []
    for chunk in plan.chunks:
        outs = [message.new_empty((sum(chunk.received), message.shape[1])) for message in messages]
        pairs = zip(outs, messages, strict=True)
        pending.append(
            (outs, [_start(out, rows[chunk.copies], chunk.received, chunk.sent, plan) for out, rows in pairs])
        )
    has_scales = x.scales is not None
    del x, messages, pairs
    while pending:
        outs, works = pending.pop(0)
        while works:
            works.pop().wait()
        parts = _unpack(outs[1], narrow) if narrow else []
        yield Arrival(Tokens(outs[0], parts.pop() if has_scales else None), parts)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = [part.new_empty((len(packed), part.shape[1])) for part in like]
    raw = [_bytes(part) for part in parts]
    for part, columns in zip(raw, packed.split([part.shape[1] for part in raw], 1), strict=True):
        part.copy_(columns)
    return parts


class Collector:
    """Brings each copy's result back to its token's rank, and sums a token's results in float32."""

    def __init__(self, plan: Plan, width: int, dtype: torch.dtype) -> None:
        self.plan = plan
        # `combine` may read row 0 for an unused slot.
        self.results = plan.tokens.new_empty((max(len(plan.tokens), 1), width), dtype=dtype)
        self.works: list[dist.Work] = []

    def send(self, chunk: Chunk, rows: Tensor) -> None:
        """rows: [the chunk's received copies, width]."""
        rows = rows.to(self.results.dtype).contiguous()
        self.works.append(_start(self.results[chunk.copies], rows, chunk.sent, chunk.received, self.plan))

    def total(self, dtype: torch.dtype) -> Tensor:
        while self.works:
            self.works.pop().wait()
        return ops.combine(self.results, self.plan.rows, dtype, self.plan.backend)


def sort_slots(ids: Tensor, chunk: Chunk, plan: Plan) -> Routing:
    """The routing of the copies that arrived, less its unused rows. With many ranks, most of them are unused."""
    routing = ops.route(ids.int(), plan.placement.local_experts, plan.backend)
    return routing._replace(slots=routing.slots[: chunk.slots], tokens=routing.tokens[: chunk.slots])
