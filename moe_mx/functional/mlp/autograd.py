"""The expert MLP as one autograd node: receive each batch, run the operator, and send the results back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.formats.weight import Slots
from moe_mx.functional import engine
from moe_mx.functional.mlp import operators
from moe_mx.functional.mlp.exchange import Exchange
from moe_mx.functional.mlp.operators import KEPT, SLOTS, Spec

UP, DOWN = 3, 3 + SLOTS  # where each weight's slots begin among the inputs


class Job(NamedTuple):
    """The arguments of `ExpertMLP` that get no gradient."""

    exchange: Exchange
    parcels: list[Any]
    spec: Spec
    main_grads: tuple[Tensor | None, Tensor | None]
    grad_enabled: bool


class ExpertMLP(torch.autograd.Function):
    """Takes a `Job`, x, the routing weights, up's `Slots` and down's."""

    @staticmethod
    def forward(ctx: Any, job: Job, x: Tensor, weights: Tensor | None, *slots: Any) -> Tensor:
        exchange, parcels, spec, main_grads, grad_enabled = job
        (up, down), needs = operators.split(slots), ctx.needs_input_grad
        training, keeps_x = grad_enabled and any(needs), needs[UP] or up.lora_a is not None
        results: list[Tensor] = []
        saved: list[Tensor | None] = []
        for number, parcel in enumerate(parcels):
            tokens, of_slots, ids, offs, rows = exchange.receive(number, parcel, x, weights)
            y, *made, ends = operators.forward(*tokens[:2], of_slots, ids, offs, *slots, rows, training, *spec)
            results.append(exchange.send_back(number, y))
            kept_x = tokens[:2] if keeps_x else (None, None)
            saved += [*kept_x, of_slots, *made, ends if offs is None else offs]  # a `Kept`
        if training:
            ctx.save_for_backward(*up.without_bias(), *down, *saved)
            # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
            ctx.exchange, ctx.spec, ctx.main_grads, ctx.x_dtype = exchange, spec, main_grads, x.dtype
        return exchange.combine(results)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        exchange, saved, needs = ctx.exchange, ctx.saved_tensors, engine.wanted(ctx)
        slots = saved[: 2 * SLOTS]
        up, down = operators.split(needs[UP:])
        wanted = [*needs[1:UP], *up.wanted(), *down.wanted()]  # a `Wanted`
        sums = engine.accumulator(ctx.main_grads[0]), engine.accumulator(ctx.main_grads[1])

        parcels, returning = exchange.dispatch_gradient(dy), ([], [])  # type: ignore[var-annotated]
        totals: list[Any] = []
        for number in range(len(parcels)):
            arrived, kept = exchange.receive_gradient(parcels.pop(0)), saved[len(slots) + number * KEPT :][:KEPT]
            gradients = operators.backward(*arrived[:2], *kept, *slots, *sums, wanted, ctx.x_dtype, *ctx.spec)
            for sent, gradient in zip(returning, gradients[:2], strict=True):
                if gradient is not None:
                    sent.append(exchange.send_back(number, gradient))
            terms = zip(totals, gradients[2:], strict=False)
            totals = [t if t is None else t.add_(term) for t, term in terms] if number else list(gradients[2:])
            del arrived, gradients

        dx, dweights = (exchange.join(sent) if sent else None for sent in returning)
        of_inputs = [None, dx, dweights, *Slots(*totals[:4]), *Slots(*totals[4:])]
        for position, main_grad, total in zip((UP, DOWN), ctx.main_grads, sums, strict=True):
            if needs[position] and main_grad is not None:
                of_inputs[position] = engine.after_accumulating(ctx, position, slots[position - UP], main_grad, total)
        return tuple([gradient if needed else None for gradient, needed in zip(of_inputs, needs, strict=True)])
