"""Any other experts: a forward in plain torch runs between the all-to-alls, on one row for each slot."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx import checks
from moe_mx.functional.routing import Combine, Gather
from moe_mx.parallel import wire
from moe_mx.parallel.plan import Plan


class Arrive(torch.autograd.Function):
    """Puts the copies that arrived in the place of their `wire.Link`."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, arrived: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        return arrived.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return wire.send_back(gradient, ctx.plan.chunks[0], ctx.plan), None, None


class Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, plan: Plan, encoding: wire.Encoding) -> Tensor:
        ctx.plan, ctx.encoding = plan, encoding
        return wire.collect(wire.send_back(y, plan.chunks[0], plan), y.shape[1], plan)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        arrived, _ = wire.receive(wire.dispatch_gradient(dy, ctx.plan, ctx.encoding)[0])
        return wire.as_floats(arrived, ctx.encoding.dtype), None, None


def run_unfused(
    x_link: Tensor, weights_link: Tensor, sent: wire.Sent, forward: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    (parcel,), plan, encoding = sent
    arrived, (ids, weights) = wire.receive(parcel)
    x = Arrive.apply(x_link, wire.as_floats(arrived, encoding.dtype), plan)
    weights = Arrive.apply(weights_link, weights, plan)
    routing = wire.sort_slots(ids, plan.placement.local_experts, plan.chunks[0].slots, plan.backend)
    rows = Gather.apply(x, routing.tokens, routing.rows, plan.backend)
    inputs = [rows, *(t.flatten().index_select(0, routing.slots)[:, None] for t in (ids.long(), weights))]
    # Given no rows, a forward may return a constant, and this rank would miss the all-to-alls of backward.
    y = forward(*inputs) if rows.shape[0] else forward(*(F.pad(t, (0, 0, 0, 1)) for t in inputs))[:0]
    return Return.apply(Combine.apply(y.to(encoding.dtype), routing.tokens, routing.rows, plan.backend), plan, encoding)
