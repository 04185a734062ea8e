"""SwiGLU experts in one autograd node. It computes, for the rows sorted by expert,

    h = x[tokens] gate_up        a = weight * silu(gate of h) * (up of h)        y = sum over a token's rows of a down

and saves only x and h. Backward rebuilds `a` while it differentiates it. As the routing weight multiplies `a` and
not y, its gradient is a dot product with `dy down^T`, which backward needs anyway.
Here gate_up is [E, H, 2 I] and down is [E, I, H].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings, resolve
from moe_mx.functional import engine, probe
from moe_mx.functional.products import empty_gradient, project, weight_gradient
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Routing, Tokens
from moe_mx.kernels.reference.layer import activation, h_gradient
from moe_mx.library import define


class Projection(NamedTuple):
    """Weights [E, K, N], and what backward is to do about their gradient."""

    w: Tensor
    wanted: bool = False
    main_grad: Tensor | None = None


def experts_forward(
    x: Tokens, weights: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, dtype: torch.dtype, s: Settings
) -> tuple[Tensor, Tensor]:
    """x: [tokens, H]; weights: float32 [tokens * k], contiguous. Returns y and h."""
    groups = ops.plan_groups(routing.offs, len(routing.slots), s.backend)
    x = x._replace(gather=routing.tokens)
    rowwise, _ = ops.quantize_tokens(x, groups, s.row, None, s.rounding, s.backend)
    h = project(rowwise, gate_up, groups, dtype, s)
    if observer := probe.observer:
        observer.forward(x, gate_up, groups, s)
        observer.forward(Tokens(activation(h, weights[routing.slots])), down, groups, s)
    rowwise = ops.swiglu(h, weights, routing.slots, groups, s.row, s.rounding, s.backend)
    y = project(rowwise, down, groups, dtype, s)
    del rowwise
    return ops.combine(y, routing.rows, dtype, s.backend), h


def experts_backward(
    dy: Tokens,
    x: Tokens | None,
    h: Tensor,
    weights: Tensor,
    routing: Routing,
    gate_up: Projection,
    down: Projection,
    dx_dtype: torch.dtype | None,
    s: Settings,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of x, weights, gate_up and down; one that is not wanted is an empty tensor.

    x is needed only for gate_up's gradient. Each operand is dropped after its last use, to keep the peak low.
    """
    groups = ops.plan_groups(routing.offs, len(routing.slots), s.backend)
    dx, dgate_up, ddown = h.new_empty(0), gate_up.w.new_empty(0), down.w.new_empty(0)

    dy = dy._replace(gather=routing.tokens)
    dy_rowwise, dy_colwise = ops.quantize_tokens(
        dy, groups, s.row, s.row if down.wanted else None, s.rounding, s.backend
    )
    da = project(dy_rowwise, down.w.mT, groups, h.dtype, s)
    del dy_rowwise
    if observer := probe.observer:
        observer.backward(dy, down.w, groups, s, True, down.wanted)
        dh = Tokens(h_gradient(da, h, weights[routing.slots]))
        observer.backward(dh, gate_up.w, groups, s, dx_dtype is not None, gate_up.wanted)
    regions = (s.row if dx_dtype else None, s.row if gate_up.wanted else None, s.tile if down.wanted else None)
    dh_rowwise, dh_colwise, a, dweights = ops.swiglu_backward(
        da, h, weights, routing.slots, groups, regions, s.rounding, s.backend
    )
    del da
    if down.wanted:
        ddown = weight_gradient(a, dy_colwise, down.w, down.main_grad, groups, s)
    del a, dy_colwise
    if dx_dtype:
        dx = ops.combine(project(dh_rowwise, gate_up.w.mT, groups, h.dtype, s), routing.rows, dx_dtype, s.backend)
    del dh_rowwise
    if gate_up.wanted:
        assert x is not None
        _, x_colwise = ops.quantize_tokens(
            x._replace(gather=routing.tokens), groups, None, s.tile, s.rounding, s.backend
        )
        dgate_up = weight_gradient(x_colwise, dh_colwise, gate_up.w, gate_up.main_grad, groups, s)
    return dx, dweights, dgate_up, ddown


def _forward(
    x: Tensor,
    weights: Tensor,
    routing: Sequence[Tensor],
    gate_up: Tensor,
    down: Tensor,
    dtype: torch.dtype,
    config: str,
) -> tuple[Tensor, Tensor]:
    s = resolve(config, x.device)
    return experts_forward(Tokens(x), weights.contiguous(), Routing(*routing), gate_up, down, dtype, s)


def _forward_fake(
    x: Tensor,
    weights: Tensor,
    routing: Sequence[Tensor],
    gate_up: Tensor,
    down: Tensor,
    dtype: torch.dtype,
    config: str,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((weights.shape[0], gate_up.shape[2]), dtype=dtype)


def _backward(
    dy: Tensor,
    x: Tensor | None,
    h: Tensor,
    weights: Tensor,
    routing: Sequence[Tensor],
    gate_up: Tensor,
    down: Tensor,
    gate_up_main_grad: Tensor | None,
    down_main_grad: Tensor | None,
    dx_dtype: torch.dtype | None,
    want_ddown: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # A saved-tensor hook may hand a tensor back in another layout.
    return experts_backward(
        Tokens(dy),
        None if x is None else Tokens(x),
        h.contiguous(),
        weights.contiguous(),
        Routing(*(part.contiguous() for part in routing)),
        Projection(gate_up, x is not None, gate_up_main_grad),
        Projection(down, want_ddown, down_main_grad),
        dx_dtype,
        resolve(config, dy.device),
    )


def _backward_fake(
    dy: Tensor,
    x: Tensor | None,
    h: Tensor,
    weights: Tensor,
    routing: Sequence[Tensor],
    gate_up: Tensor,
    down: Tensor,
    gate_up_main_grad: Tensor | None,
    down_main_grad: Tensor | None,
    dx_dtype: torch.dtype | None,
    want_ddown: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        h.new_empty(0) if dx_dtype is None else dy.new_empty(dy.shape, dtype=dx_dtype),
        weights.new_empty(weights.shape),
        empty_gradient(gate_up) if x is not None and gate_up_main_grad is None else gate_up.new_empty(0),
        empty_gradient(down) if want_ddown and down_main_grad is None else down.new_empty(0),
    )


forward_op = define("_experts", _forward, _forward_fake)
backward_op = define("_experts_backward", _backward, _backward_fake, mutates=("gate_up_main_grad", "down_main_grad"))


class FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_main_grad: Tensor | None,
        down_main_grad: Tensor | None,
        routing: Routing,
        dtype: torch.dtype,
        config: str,
    ) -> Tensor:
        y, h = forward_op(x, weights, list(routing), gate_up, down, dtype, config)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, h, weights, gate_up, down, *routing)
        ctx.gate_up_main_grad, ctx.down_main_grad = gate_up_main_grad, down_main_grad
        ctx.x_dtype, ctx.config = x.dtype, config
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        x, h, weights, gate_up, down, *routing = ctx.saved_tensors
        want_dx, want_dweights, want_dgate_up, want_ddown = ctx.needs_input_grad[:4]
        main_grads = ctx.gate_up_main_grad, ctx.down_main_grad
        dx_dtype = ctx.x_dtype if want_dx else None
        sums = [engine.accumulator(main_grad) for main_grad in main_grads]
        dx, dweights, dgate_up, ddown = backward_op(
            dy, x, h, weights, routing, gate_up, down, *sums, dx_dtype, want_ddown, ctx.config
        )
        for main_grad, accumulated in zip(main_grads, sums, strict=True):
            engine.settle(main_grad, accumulated)
        return (
            dx if want_dx else None,
            dweights if want_dweights else None,
            dgate_up if want_dgate_up and main_grads[0] is None else None,
            ddown if want_ddown and main_grads[1] is None else None,
            *[None] * 5,
        )
