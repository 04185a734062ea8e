"""The fused MLP between its all-to-alls, as one autograd node that works chunk by chunk."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import encode
from moe_mx.formats.weight import Weight
from moe_mx.functional import engine
from moe_mx.functional.mlp import MLP
from moe_mx.functional.passes import NO_FACTORS, Wanted
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import Tokens
from moe_mx.parallel import local_passes, wire
from moe_mx.parallel.local_passes import How, oriented


class Call(NamedTuple):
    """The arguments of `ShardedMLP` that get no gradient."""

    sent: wire.Sent
    up: Weight  # its `rest`
    down: Weight
    how: How


class ShardedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_link: Tensor,
        weights_link: Tensor,
        up_master: Tensor | None,
        up_bias: Tensor | None,
        down_master: Tensor | None,
        down_bias: Tensor | None,
        call: Call,
        up_a: Tensor | None,
        up_b: Tensor | None,
        down_a: Tensor | None,
        down_b: Tensor | None,
    ) -> Tensor:
        (parcels, plan, encoding), how = call.sent, call.how
        up = call.up.having(up_master, up_bias, up_a, up_b)
        down = call.down.having(down_master, down_bias, down_a, down_b)
        keeps_x = ctx.needs_input_grad[2] or up_a is not None
        first, second = oriented(up, False, how, len(parcels)), oriented(down, False, how, len(parcels))
        returning, saved = [], []
        for chunk, parcel in zip(plan.chunks, parcels, strict=True):
            x, (ids, weights) = wire.receive(parcel)
            offs, slots, tokens, places = wire.sort_slots(ids, plan.placement.local_experts, chunk.slots, plan.backend)
            rows = [offs, weights.flatten().index_select(0, slots), tokens, places]
            y, *h = local_passes.forward(x, rows, first, second, how)
            returning.append(wire.send_back(y, chunk, plan))
            saved += [*((x.values, x.scales) if keeps_x else (None, None)), slots, *rows, *h]
        ctx.save_for_backward(*up.tensors(bias=False), *down.tensors(), *saved)
        # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
        ctx.up_main_grad, ctx.down_main_grad, ctx.formats = up.main_grad, down.main_grad, (up.format, down.format)
        ctx.plan, ctx.encoding, ctx.how = plan, encoding, how
        ctx.counts = len(up.tensors()), len(down.tensors()), len(saved) // len(parcels)
        return wire.collect(wire.joined(returning), parcels[0].width, plan)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        plan, how, saved, needs = ctx.plan, ctx.how, list(ctx.saved_tensors), engine.wanted(ctx)
        wanted = Wanted(*needs[:6], needs[7] or needs[8], needs[9] or needs[10])  # type: ignore[call-arg]
        parcels, (of_up, of_down, of_chunk) = wire.dispatch_gradient(dy, plan, ctx.encoding), ctx.counts
        up = Weight.of(saved[:of_up], ctx.formats[0], engine.accumulator(ctx.up_main_grad))
        down = Weight.of(saved[of_up:][:of_down], ctx.formats[1], engine.accumulator(ctx.down_main_grad))
        first = oriented(up, True, how, len(parcels)) if wanted.x else up
        second = oriented(down, True, how, len(parcels))
        dx, dweights = [], []
        totals: list[Any] = [None] * 8  # of the experts' gradients
        for number, chunk in enumerate(plan.chunks):
            values, scales, slots, *rest = saved[of_up + of_down + number * of_chunk :][:of_chunk]
            arrived, rows, h = wire.receive(parcels.pop(0))[0], rest[:4], rest[4:]
            here = local_passes.backward(arrived, Tokens(values, scales), h, rows, first, second, wanted, how)
            if here.x is not None:
                dx.append(wire.send_back(here.x, chunk, plan))
            if here.weights is not None:
                by_slot = here.weights.new_zeros(rows[3].numel()).index_copy_(0, slots.long(), here.weights)
                dweights.append(wire.send_back(by_slot.view(rows[3].shape), chunk, plan))
            totals = [term if total is None else total.add_(term) for total, term in zip(totals, here[2:], strict=True)]
            del arrived, here
        dup, dup_bias, ddown, ddown_bias, *dfactors = totals
        return (
            wire.joined(dx) if dx else None,
            wire.joined(dweights) if dweights else None,
            engine.weight_gradient(ctx, 2, dup, saved[0], ctx.up_main_grad, up.main_grad) if wanted.up else None,
            dup_bias,
            engine.weight_gradient(ctx, 4, ddown, saved[of_up], ctx.down_main_grad, down.main_grad)
            if wanted.down
            else None,
            ddown_bias,
            None,
            *(dfactors[i] if needs[7 + i] else None for i in range(4)),
        )


def run_fused(x_link: Tensor, weights_link: Tensor, sent: wire.Sent, mlp: MLP) -> Tensor:
    up, down, activation, config = mlp
    assert isinstance(activation, Activation)
    how = How(activation.encode(), sent.encoding.dtype, encode(config), sent.plan.fixed)
    call = Call(sent, up.rest(), down.rest(), how)
    factors = *(up.low_rank or NO_FACTORS), *(down.low_rank or NO_FACTORS)
    return ShardedMLP.apply(x_link, weights_link, up.master, up.bias, down.master, down.bias, call, *factors)
