"""Any other experts: their own forward runs between the all-to-alls, on one row for each slot in use.

Gradients are means over ranks, so they are divided by the number of ranks while they pass through the experts.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings
from moe_mx.functional.routing import Combine, Gather
from moe_mx.kernels import ops
from moe_mx.parallel import wire
from moe_mx.parallel.plan import Plan


def _spread(
    x: Tensor, extras: tuple[Tensor, ...], plan: Plan, quantized: Settings | None, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    ((tokens, arrived),) = wire.dispatch(wire.encode(x, quantized, dtype), extras, plan)
    if tokens.scales is None:
        return tokens.values, *arrived
    # Exact, and the same on every back end.
    return ops.dequantize(tokens.values[None], tokens.scales[None], x.shape[1], "e4m3", dtype, "auto")[0], *arrived


def _collect(rows: Tensor, plan: Plan, dtype: torch.dtype) -> Tensor:
    collector = wire.Collector(plan, rows.shape[1], rows.dtype)
    collector.send(plan.chunks[0], rows)
    return collector.total(dtype)


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, ids: Tensor, plan: Plan, quantized: Settings | None, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        ctx.plan, ctx.dtypes = plan, (x.dtype, weights.dtype)
        arrived = _spread(x, (weights.index_select(0, plan.tokens), ids), plan, quantized, dtype)
        ctx.mark_non_differentiable(
            *(t for t, wanted in zip(arrived, ctx.needs_input_grad, strict=False) if not wanted)
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results = (
            _collect(grad, ctx.plan, dtype).mul_(ctx.plan.placement.ranks) if wanted else None
            for grad, dtype, wanted in zip(grads, ctx.dtypes, ctx.needs_input_grad, strict=False)
        )
        return *results, *[None] * 4


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, plan: Plan, quantized: Settings | None) -> Tensor:
        ctx.plan, ctx.quantized = plan, quantized
        return _collect(y, plan, y.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        return _spread(dy, (), ctx.plan, ctx.quantized, dy.dtype)[0].div_(ctx.plan.placement.ranks), None, None


def run_unfused(
    forward: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    plan: Plan,
    quantized: Settings | None,
    dtype: torch.dtype,
) -> Tensor:
    x, weights, ids = Dispatch.apply(x, weights, ids, plan, quantized, dtype)
    routing = wire.sort_slots(ids, plan.chunks[0], plan)
    rows = Gather.apply(x, routing.tokens, routing.rows, plan.backend)
    inputs = [rows, *(t.flatten().index_select(0, routing.slots)[:, None] for t in (ids.long(), weights))]
    # Given no rows, a forward may return a constant, and this rank would miss the all-to-alls of backward.
    y = forward(*inputs) if len(rows) else forward(*(F.pad(t, (0, 0, 0, 1)) for t in inputs))[:0]
    return Collect.apply(Combine.apply(y.to(dtype), routing.tokens, routing.rows, plan.backend), plan, quantized)
