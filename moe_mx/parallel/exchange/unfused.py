"""Any other experts: a forward in plain torch runs between the all-to-alls, on one row for each slot."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx import checks
from moe_mx.functional.routing import Combine, Gather, route
from moe_mx.parallel.exchange.wire import Parcel, Wire, as_floats


class Arrive(torch.autograd.Function):
    """Puts the copies that arrived in the place of their `Link`."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, arrived: Tensor, wire: Wire) -> Tensor:
        ctx.wire = wire
        return arrived.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.wire.send_back(0, gradient), None, None


class Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, wire: Wire) -> Tensor:
        ctx.wire = wire
        return wire.combine([wire.send_back(0, y)])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        (parcel,) = ctx.wire.dispatch_gradient(dy)
        return as_floats(ctx.wire.receive_gradient(parcel), ctx.wire.encoding.dtype), None


def run_unfused(
    x_link: Tensor, weights_link: Tensor, parcels: list[Parcel], wire: Wire, forward: Callable[..., Tensor]
) -> Tensor:
    batch, dtype, backend = wire.receive(0, parcels[0]), wire.encoding.dtype, wire.schedule.backend
    x, weights = Arrive.apply(x_link, as_floats(batch.x, dtype), wire), Arrive.apply(weights_link, batch.weights, wire)
    assert batch.ids is not None
    _, slots, tokens, places = route(batch.ids, wire.schedule.placement.local_experts, backend)
    slots, tokens = (t[: wire.schedule.chunks[0].slots] for t in (slots, tokens))
    rows = Gather.apply(x, tokens, places, backend)
    inputs = [rows, *(t.flatten().index_select(0, slots)[:, None] for t in (batch.ids.long(), weights))]
    # Given no rows, a forward may return a constant, and this rank would miss the all-to-alls of backward.
    y = forward(*inputs) if rows.shape[0] else forward(*(F.pad(t, (0, 0, 0, 1)) for t in inputs))[:0]
    return Return.apply(Combine.apply(y.to(dtype), tokens, places, backend), wire)
