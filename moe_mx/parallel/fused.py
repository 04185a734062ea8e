"""The fused MLP between its all-to-alls, as one autograd node that works chunk by chunk."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import encode
from moe_mx.functional import engine, fused, fused_passes
from moe_mx.functional.mlp import MLP
from moe_mx.functional.passes import Wanted
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import Tokens
from moe_mx.parallel import local_passes, wire
from moe_mx.parallel.local_passes import How, oriented


class Call(NamedTuple):
    """The arguments of `ShardedMLP` that are not tensors. Those lie as in `FusedMLP`."""

    sent: wire.Sent
    how: How
    layout: fused_passes.How
    main_grads: tuple[Tensor | None, Tensor | None]


class ShardedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *given: Any) -> Tensor:
        (parcels, plan, encoding), how, layout, main_grads = call
        up, down = layout.weights(given)
        keeps_x = ctx.needs_input_grad[1 + fused.UP] or up.low_rank is not None
        first, second = oriented(up, False, how, len(parcels)), oriented(down, False, how, len(parcels))
        returning, saved = [], []
        for chunk, parcel in zip(plan.chunks, parcels, strict=True):
            x, (ids, weights) = wire.receive(parcel)
            offs, slots, tokens, places = wire.sort_slots(ids, plan.placement.local_experts, chunk.slots, plan.backend)
            rows = [offs, weights.flatten().index_select(0, slots), tokens, places]
            y, *h = local_passes.forward(x, rows, first, second, how)
            returning.append(wire.send_back(y, chunk, plan))
            saved += [*((x.values, x.scales) if keeps_x else (None, None)), slots, *rows, *h]
        ctx.save_for_backward(None, None, *up.tensors(bias=False), *down.tensors(), *saved)
        # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
        ctx.main_grads, ctx.plan, ctx.encoding, ctx.how, ctx.layout = main_grads, plan, encoding, how, layout
        ctx.of_chunk = len(saved) // len(parcels)
        return wire.collect(wire.joined(returning), parcels[0].width, plan)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        plan, how, layout, saved, needs = ctx.plan, ctx.how, ctx.layout, list(ctx.saved_tensors), engine.wanted(ctx)[1:]
        wanted = Wanted(*fused.wanted_gradients(needs, layout.down_start, layout.down_end))
        parcels, of_chunk = wire.dispatch_gradient(dy, plan, ctx.encoding), ctx.of_chunk
        sums = engine.accumulator(ctx.main_grads[0]), engine.accumulator(ctx.main_grads[1])
        up, down = layout.weights(saved, sums)
        first = oriented(up, True, how, len(parcels)) if wanted.x else up
        second = oriented(down, True, how, len(parcels))
        dx, dweights = [], []
        totals: list[Any] = [None] * 8  # of the experts' gradients
        for number, chunk in enumerate(plan.chunks):
            values, scales, slots, *rest = saved[layout.down_end + number * of_chunk :][:of_chunk]
            arrived, rows, h = wire.receive(parcels.pop(0))[0], rest[:4], rest[4:]
            here = local_passes.backward(arrived, Tokens(values, scales), h, rows, first, second, wanted, how)
            if here.x is not None:
                dx.append(wire.send_back(here.x, chunk, plan))
            if here.weights is not None:
                by_slot = here.weights.new_zeros(rows[3].numel()).index_copy_(0, slots.long(), here.weights)
                dweights.append(wire.send_back(by_slot.view(rows[3].shape), chunk, plan))
            totals = [term if total is None else total.add_(term) for total, term in zip(totals, here[2:], strict=True)]
            del arrived, here
        gradients = wire.joined(dx) if dx else None, wire.joined(dweights) if dweights else None, *totals
        return fused.input_gradients(ctx, needs, gradients, saved, sums, layout.down_start, layout.down_end)


def run_fused(x_link: Tensor, weights_link: Tensor, sent: wire.Sent, mlp: MLP) -> Tensor:
    up, down, activation, config = mlp
    assert isinstance(activation, Activation)
    how, first = How(activation.encode(), sent.encoding.dtype, encode(config), sent.plan.fixed), up.tensors()
    given = x_link, weights_link, *first, *down.tensors()
    layout = fused_passes.How(fused.UP + len(first), len(given), up.format, down.format, *how[:3])
    return ShardedMLP.apply(Call(sent, how, layout, (up.main_grad, down.main_grad)), *given)
