"""The fused expert MLP as one autograd node, over one operator for each pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings, resolve
from moe_mx.formats.weight import Weight
from moe_mx.functional import engine, low_rank, passes
from moe_mx.functional.passes import Rows, Wanted
from moe_mx.kernels import activations, ops
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import BLOCK, Routing, RowWeights, Tokens, ceil_div
from moe_mx.kernels.plans import planned
from moe_mx.library import define, direct, some_of

# `index` is expert ids [tokens, k], or for rows that are sorted already, the groups' offsets [E].
# `routing` is the four tensors of a `Routing`, or those offsets alone.


def _rows(routing: Sequence[Tensor], weights: Tensor | None, count: int) -> Rows:
    return Rows(routing[0], count, RowWeights(weights)) if len(routing) == 1 else Rows.of(Routing(*routing), weights)


@planned
def _run_forward(
    x: Tensor,
    index: Tensor,
    weights: Tensor | None,
    up: Weight,
    down: Weight,
    activation: Activation,
    dtype: torch.dtype,
    s: Settings,
    training: bool,
) -> list[Tensor]:
    routing = ops.route(index, up.shape[0], s.backend) if index.ndim == 2 else ()
    y, h = passes.forward(Tokens(x), _rows(routing or [index], weights, len(x)), up, down, activation, dtype, s)
    return [y, *passes.pack(h, s), *routing] if training else [y]


@planned
def _run_backward(
    dy: Tensor,
    x: Tensor | None,
    h: Sequence[Tensor],
    routing: Sequence[Tensor],
    weights: Tensor | None,
    up: Weight,
    down: Weight,
    activation: Activation,
    wanted: Wanted,
    dtypes: tuple[torch.dtype, torch.dtype],
    s: Settings,
) -> Sequence[Tensor | None]:
    inputs = Tokens(dy), None if x is None else Tokens(x), passes.unpack(h, dtypes[0], s)
    rows = _rows(routing, weights, len(dy))
    return passes.backward(*inputs, rows, up, down, activation, wanted, dtypes[1], s)


def _forward(
    x: Tensor,
    index: Tensor,
    weights: Tensor | None,
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    up_format: str,
    down_format: str,
    activation: str,
    dtype: torch.dtype,
    config: str,
    training: bool,
) -> list[Tensor]:
    """Returns y, and in training what backward needs: h in one or two tensors, and a `Routing` if it made one."""
    s = resolve(config, x.device)
    first, second = Weight.of(up, up_format).oriented(False, s), Weight.of(down, down_format).oriented(False, s)
    if index.ndim == 2:
        checks.check_expert_ids(index, first.shape[0])
    else:
        checks.check_offset_values(index, len(x))
    weights = None if weights is None else weights.contiguous()
    return _run_forward(
        x, index.contiguous(), weights, first, second, activations.decode(activation), dtype, s, training
    )


def _forward_fake(
    x: Tensor,
    index: Tensor,
    weights: Tensor | None,
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    up_format: str,
    *rest: Any,
) -> list[Tensor]:
    *_, dtype, config, training = rest
    y = x.new_empty(x.shape, dtype=dtype)
    if not training:
        return [y]
    experts, width, _ = Weight.of(up, up_format).shape
    rows = index.numel() if index.ndim == 2 else x.shape[0]
    h = [x.new_empty((rows, width), dtype=dtype)]
    if resolve(config, torch.device("cpu")).saves_codes:
        h = [x.new_empty((rows, columns), dtype=torch.uint8) for columns in (width, ceil_div(width, BLOCK))]
    routing = [(experts,), (rows,), (rows,), index.shape] if index.ndim == 2 else []
    return [y, *h, *(x.new_empty(shape, dtype=torch.int32) for shape in routing)]


def _backward(
    dy: Tensor,
    x: Tensor | None,
    h: Sequence[Tensor],
    routing: Sequence[Tensor],
    weights: Tensor | None,
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    up_main_grad: Tensor | None,
    down_main_grad: Tensor | None,
    up_format: str,
    down_format: str,
    activation: str,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    dx_dtype: torch.dtype,
    config: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the `Gradients`."""
    s, want = resolve(config, dy.device), Wanted(*wanted)
    first, second = Weight.of(up, up_format, up_main_grad), Weight.of(down, down_format, down_main_grad)
    if engine.left_out(first) or engine.left_out(second):
        want = want._replace(up=want.up and not engine.left_out(first), down=want.down and not engine.left_out(second))
    # A saved-tensor hook may hand a tensor back in another layout.
    routing, weights = [part.contiguous() for part in routing], None if weights is None else weights.contiguous()
    first, second = first.oriented(True, s) if want.x else first, second.oriented(True, s)
    how = activations.decode(activation), want, (dtype, dx_dtype), s
    return some_of(_run_backward(dy, x, h, routing, weights, first, second, *how))


def _backward_fake(
    dy: Tensor,
    x: Tensor | None,
    h: Sequence[Tensor],
    routing: Sequence[Tensor],
    weights: Tensor | None,
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    *rest: Any,
) -> tuple[Tensor, ...]:
    up_main_grad, down_main_grad, up_format, down_format, _, wanted, _, dx_dtype, _ = rest
    results = [
        dy.new_empty(dy.shape, dtype=dx_dtype) if wanted[0] else None,
        dy.new_empty(h[0].shape[0], dtype=torch.float32) if wanted[1] else None,
        *engine.empty_gradients(Weight.of(up, up_format, up_main_grad), *wanted[2:4]),
        *engine.empty_gradients(Weight.of(down, down_format, down_main_grad), *wanted[4:6]),
    ]
    for tensors, of_factors in zip((up, down), wanted[6:], strict=True):
        results += low_rank.empty_gradients(Weight.of(tensors, up_format).low_rank if of_factors else None)
    return some_of(results)


def _forward_flops(
    x: Tensor, index: Tensor, _: Any, up: Any, down: Any, up_format: str, down_format: str, *__: Any
) -> int:
    rows = index.numel() if index.ndim == 2 else x.shape[0]
    both = Weight.of(up, up_format), Weight.of(down, down_format)
    return rows * sum(engine.flops_a_row(w) + low_rank.flops_a_row(w.low_rank) for w in both)


def _backward_flops(*args: Any) -> int:
    _, _, h, _, _, up, down, _, _, up_format, down_format, _, wanted, *_ = args
    want = Wanted(*wanted)
    first, second = Weight.of(up, up_format), Weight.of(down, down_format)
    of_up, of_down = (want.x + want.up) * engine.flops_a_row(first), (1 + want.down) * engine.flops_a_row(second)
    of_up += (want.x + want.up_factors) * low_rank.flops_a_row(first.low_rank)
    of_down += (1 + want.down_factors) * low_rank.flops_a_row(second.low_rank)
    return h[0].shape[0] * (of_up + of_down)


forward_op = direct(define("_expert_mlp", _forward, _forward_fake, flops=_forward_flops), _forward)
backward_op = direct(
    define(
        "_expert_mlp_backward",
        _backward,
        _backward_fake,
        mutates=("up_main_grad", "down_main_grad"),
        flops=_backward_flops,
    ),
    _backward,
)


class Call(NamedTuple):
    """The arguments of `FusedMLP` that get no gradient."""

    ids_or_offs: Tensor
    up: Weight  # its `rest`
    down: Weight
    activation: str
    dtype: torch.dtype
    config: str
    grad_enabled: bool


class FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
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
        weights = None if weights is None else weights.float()  # here, the cast makes no autograd node
        up = call.up.having(up_master, up_bias, up_a, up_b)
        down = call.down.having(down_master, down_bias, down_a, down_b)
        training = call.grad_enabled and any(ctx.needs_input_grad)
        how = up.format, down.format, call.activation
        y, *made = forward_op(
            x, call.ids_or_offs, weights, up.tensors(), down.tensors(), *how, call.dtype, call.config, training
        )
        if training:
            routed = call.ids_or_offs.ndim == 2
            x_for_wgrad = x if ctx.needs_input_grad[2] or up_a is not None else None
            made = made if routed else [*made, call.ids_or_offs]
            ctx.save_for_backward(x_for_wgrad, weights, *up.tensors(bias=False), *down.tensors(), *made)
            # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
            ctx.up_main_grad, ctx.down_main_grad = up.main_grad, down.main_grad
            ctx.how, ctx.dtype, ctx.x_dtype, ctx.config, ctx.routed = how, call.dtype, x.dtype, call.config, routed
            ctx.counts = 4 if up_a is None else 6, 4 if down_a is None else 6
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        x, weights, *saved = ctx.saved_tensors
        parts = 4 if ctx.routed else 1
        first, second = ctx.counts[0], sum(ctx.counts)
        up, down, h, routing = saved[:first], saved[first:second], saved[second:-parts], saved[-parts:]
        wanted = engine.wanted(ctx)
        want = Wanted(*wanted[:6], wanted[7] or wanted[8], wanted[9] or wanted[10])  # type: ignore[call-arg]
        sums = engine.accumulator(ctx.up_main_grad), engine.accumulator(ctx.down_main_grad)
        dx, dweights, dup, dup_bias, ddown, ddown_bias, *dfactors = backward_op(
            dy, x, h, routing, weights, up, down, *sums, *ctx.how, list(want), ctx.dtype, ctx.x_dtype, ctx.config
        )
        return (
            dx if want.x else None,
            dweights.view(weights.shape) if want.weights else None,
            engine.weight_gradient(ctx, 2, dup, up[0], ctx.up_main_grad, sums[0]) if want.up else None,
            dup_bias if want.up_bias else None,
            engine.weight_gradient(ctx, 4, ddown, down[0], ctx.down_main_grad, sums[1]) if want.down else None,
            ddown_bias if want.down_bias else None,
            None,
            *(dfactors[i] if wanted[7 + i] else None for i in range(4)),
        )
