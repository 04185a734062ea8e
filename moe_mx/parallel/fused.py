"""The fused layer between its all-to-alls, as one autograd node. Codes that arrive go straight to its quantizers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings
from moe_mx.formats.weight import Weight
from moe_mx.functional import passes
from moe_mx.kernels.activations import SWIGLU
from moe_mx.kernels.operands import Routing, RowWeights, Tokens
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


def _rows(routing: Routing, weights: Tensor) -> passes.Rows:
    """For weights that are sorted like the rows already."""
    return passes.Rows(routing.offs, len(weights), RowWeights(weights), routing.tokens, routing.rows)


def _add(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    return term if total is None or term is None else total.add_(term)


class ShardedFusedExperts(torch.autograd.Function):
    """gate_up is [local experts, 2 I, H] and down is [local experts, H, I]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, plan: Plan, options: Options
    ) -> Tensor:
        results = wire.Collector(plan, x.shape[1], options.dtype)
        extras = ids, weights.index_select(0, plan.tokens)
        arrivals = wire.dispatch(wire.encode(x, options.quantized, options.dtype), extras, plan)
        saved: list[Tensor | None] = []
        first, second = (Weight(w).oriented(False, options.settings, len(plan.chunks) > 1) for w in (gate_up, down))
        for chunk, (tokens, (local_ids, local_weights)) in zip(plan.chunks, arrivals, strict=True):
            routing = wire.sort_slots(local_ids, chunk, plan)
            by_row = local_weights.flatten().index_select(0, routing.slots)
            y, h = passes.forward(
                tokens, _rows(routing, by_row), first, second, SWIGLU, options.dtype, options.settings
            )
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
        wanted = passes.Wanted(want_dx, want_dweights, want_dgate_up, False, want_ddown, False)
        first, second = (
            Weight(w, None, main_grad).oriented(True, options.settings, len(plan.chunks) > 1)
            for w, main_grad in zip((gate_up, down), options.main_grads, strict=True)
        )
        dx = wire.Collector(plan, dy.shape[1], options.dtype) if want_dx else None
        dweights = wire.Collector(plan, ctx.k, torch.float32) if want_dweights else None
        dgate_up = ddown = None
        arrivals = wire.dispatch(wire.encode(dy, options.quantized, options.dtype), (), plan)
        ranks, fields = plan.placement.ranks, len(Saved._fields)
        for number, (chunk, (dy_here, _)) in enumerate(zip(plan.chunks, arrivals, strict=True)):
            # A saved-tensor hook may hand a tensor back in another layout.
            parts: list[Any] = [t if t is None else t.contiguous() for t in saved[number * fields :][:fields]]
            s = Saved(*parts)
            x = None if s.x is None else Tokens(s.x, s.x_scales)
            # Experts see every rank's tokens, but gradients are means over ranks. Both weight gradients and dx
            # are linear in the routing weights, so dividing those saves a pass over the weight gradients.
            rows = _rows(Routing(s.offs, s.slots, s.tokens, s.rows), s.weights / ranks)
            here = passes.backward(
                dy_here, x, s.h, rows, first, second, SWIGLU, wanted, options.dtype, options.settings
            )
            if dx and here.x is not None:
                dx.send(chunk, here.x)
            if dweights and here.weights is not None:
                by_slot = here.weights.new_zeros(s.rows.numel()).index_copy_(0, s.slots.long(), here.weights)
                dweights.send(chunk, by_slot.view(s.rows.shape))
            dgate_up, ddown = _add(dgate_up, here.up), _add(ddown, here.down)
            del here
        return (
            dx.total(ctx.x_dtype).mul_(ranks) if dx else None,
            dweights.total(torch.float32) if dweights else None,
            dgate_up if want_dgate_up and options.main_grads[0] is None else None,
            ddown if want_ddown and options.main_grads[1] is None else None,
            *[None] * 3,
        )
