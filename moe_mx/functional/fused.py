"""The fused expert MLP as one autograd node.

Its inputs are a `Call`, x, the routing weights, up's `tensors` and down's, and then any that get no gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.functional import engine, fused_passes
from moe_mx.functional.fused_passes import How, Tensors
from moe_mx.kernels import plans

UP, FACTORS = 2, 4  # where up's tensors start among the tensors, and where a weight's factors do among its own


def wanted_gradients(needs: Sequence[bool], down: int, end: int) -> tuple[bool, ...]:
    """The fields of `Wanted`, from `engine.wanted` of the tensors. down's lie from `down` to `end`."""
    return *needs[:4], *needs[down : down + 2], any(needs[UP + FACTORS : down]), any(needs[down + FACTORS : end])


def input_gradients(
    ctx: Any, needs: Sequence[bool], gradients: Tensors, saved: Tensors, sums: Tensors, down: int, end: int
) -> tuple[Tensor | None, ...]:
    """What backward returns, from the `Gradients`. `sums` are the `accumulator` of each of `ctx.main_grads`."""
    dx, dweights, dup, dup_bias, ddown, ddown_bias, *dfactors = gradients
    if needs[UP]:
        dup = engine.weight_gradient(ctx, 1 + UP, dup, saved[UP], ctx.main_grads[0], sums[0])
    if needs[down]:
        ddown = engine.weight_gradient(ctx, 1 + down, ddown, saved[down], ctx.main_grads[1], sums[1])
    of_up = (dx, dweights, dup, dup_bias, None, None, *dfactors[:2])[:down]
    of_down = (ddown, ddown_bias, None, None, *dfactors[2:])[: end - down]
    in_order = zip((*of_up, *of_down, None), needs, strict=False)
    return None, *[gradient if needed else None for gradient, needed in in_order]


class Call(NamedTuple):
    how: How
    main_grads: tuple[Tensor | None, Tensor | None]
    grad_enabled: bool
    signature: plans.Signature | None  # of the tensors, and then of `main_grads`; without it, the operator runs


class FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *given: Any) -> Tensor:
        how, main_grads, grad_enabled, signature = call
        needs = ctx.needs_input_grad
        training = grad_enabled and any(needs)
        if signature is None:
            y, *made = fused_passes.forward_op(list(given), training, *how)
        else:
            y, *made = fused_passes.forward(given, signature, how, training)
        if training:
            x, weights, up_master, _, *rest, index = given
            # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
            ctx.how, ctx.main_grads = how, main_grads
            ctx.dtypes = x.dtype, x.dtype if weights is None else weights.dtype
            ctx.save_for_backward(
                x if needs[1 + UP] or how.down_start > UP + FACTORS else None,  # for up's gradient, or its factors'
                made.pop(0) if fused_passes.casts(weights) else weights,
                *(up_master, None, *rest, *made),
                *([index] if index.ndim == 1 else ()),
            )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        how, saved, needs = ctx.how, ctx.saved_tensors, engine.wanted(ctx)[1:]
        wanted = wanted_gradients(needs, how.down_start, how.down_end)
        sums = engine.accumulator(ctx.main_grads[0]), engine.accumulator(ctx.main_grads[1])
        signature = plans.signature_of((dy, *saved, *sums))
        if signature is None:
            gradients = fused_passes.backward_op(dy, list(saved), *sums, list(wanted), *ctx.dtypes, *how)
        else:
            gradients = fused_passes.backward(dy, saved, sums, signature, how, wanted, ctx.dtypes)
        return input_gradients(ctx, needs, gradients, saved, sums, how.down_start, how.down_end)


# `FusedMLP.apply` without its Python, which only looks for the tensors of `torch.func`.
apply_to_plain = super(torch.autograd.Function, FusedMLP).apply  # type: ignore[misc]
