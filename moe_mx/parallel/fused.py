"""The fused layer between its all-to-alls, as one autograd node. Codes that arrive go straight to its quantizers."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings
from moe_mx.formats.reuse import reuse_weights
from moe_mx.functional.fused import Projection, experts_backward, experts_forward
from moe_mx.kernels.operands import Routing, Tokens
from moe_mx.parallel import wire
from moe_mx.parallel.plan import Plan


class Options(NamedTuple):
    settings: Settings
    quantized: Settings | None  # of the wire
    dtype: torch.dtype
    main_grads: tuple[Tensor | None, Tensor | None]


class Saved(NamedTuple):
    """What backward needs of one chunk."""

    x: Tensor | None
    x_scales: Tensor | None
    h: Tensor
    weights: Tensor  # float32 [rows]
    offs: Tensor
    slots: Tensor
    tokens: Tensor
    rows: Tensor


def _by_row(routing: Routing) -> Routing:
    """For weights that are sorted like the rows already."""
    return routing._replace(slots=torch.arange(len(routing.slots), dtype=torch.int32, device=routing.slots.device))


def _weights_scope(plan: Plan) -> contextlib.AbstractContextManager[None]:
    return reuse_weights() if len(plan.chunks) > 1 else contextlib.nullcontext()


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


class ShardedFusedExperts(torch.autograd.Function):
    """gate_up is [local experts, H, 2 I] and down is [local experts, I, H]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, plan: Plan, options: Options
    ) -> Tensor:
        results = wire.Collector(plan, x.shape[1], options.dtype)
        extras = ids, weights.index_select(0, plan.tokens)
        arrivals = wire.dispatch(wire.encode(x, options.quantized, options.dtype), extras, plan)
        saved: list[Tensor | None] = []
        with _weights_scope(plan):
            for chunk, (tokens, (local_ids, local_weights)) in zip(plan.chunks, arrivals, strict=True):
                routing = wire.sort_slots(local_ids, chunk, plan)
                by_row = local_weights.flatten().index_select(0, routing.slots)
                y, h = experts_forward(tokens, by_row, _by_row(routing), gate_up, down, options.dtype, options.settings)
                results.send(chunk, y)
                values, scales = tokens[:2] if ctx.needs_input_grad[2] else (None, None)
                saved += Saved(values, scales, h, by_row, *routing)
        ctx.save_for_backward(gate_up, down, *saved)
        ctx.plan, ctx.options, ctx.x_dtype, ctx.k = plan, options, x.dtype, weights.shape[1]
        return results.total(options.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        plan: Plan = ctx.plan
        options: Options = ctx.options
        gate_up, down, *saved = ctx.saved_tensors
        want_dx, want_dweights, want_dgate_up, want_ddown = ctx.needs_input_grad[:4]
        projections = (
            Projection(gate_up, want_dgate_up, options.main_grads[0]),
            Projection(down, want_ddown, options.main_grads[1]),
        )
        dx = wire.Collector(plan, dy.shape[1], options.dtype) if want_dx else None
        dweights = wire.Collector(plan, ctx.k, torch.float32) if want_dweights else None
        dx_dtype = options.dtype if want_dx else None
        dgate_up = ddown = None
        arrivals = wire.dispatch(wire.encode(dy, options.quantized, options.dtype), (), plan)
        ranks, fields = plan.placement.ranks, len(Saved._fields)
        with _weights_scope(plan):
            for number, (chunk, (dy_here, _)) in enumerate(zip(plan.chunks, arrivals, strict=True)):
                # A saved-tensor hook may hand a tensor back in another layout.
                parts: list[Any] = [t if t is None else t.contiguous() for t in saved[number * fields :][:fields]]
                s = Saved(*parts)
                x = None if s.x is None else Tokens(s.x, s.x_scales)
                routing = _by_row(Routing(s.offs, s.slots, s.tokens, s.rows))
                # Experts see every rank's tokens, but gradients are means over ranks. Both weight gradients and dx
                # are linear in the routing weights, so dividing those saves a pass over the weight gradients.
                dx_here, by_row, dgate_up_here, ddown_here = experts_backward(
                    dy_here, x, s.h, s.weights / ranks, routing, *projections, dx_dtype, options.settings
                )
                if dx:
                    dx.send(chunk, dx_here)
                if dweights:
                    by_slot = by_row.new_zeros(s.rows.numel()).index_copy_(0, s.slots.long(), by_row)
                    dweights.send(chunk, by_slot.view(s.rows.shape))
                dgate_up, ddown = _add(dgate_up, dgate_up_here), _add(ddown, ddown_here)
                del dgate_up_here, ddown_here
        return (
            dx.total(ctx.x_dtype).mul_(ranks) if dx else None,
            dweights.total(torch.float32) if dweights else None,
            dgate_up if want_dgate_up and options.main_grads[0] is None else None,
            ddown if want_ddown and options.main_grads[1] is None else None,
            *[None] * 3,
        )
