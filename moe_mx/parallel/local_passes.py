"""The fused MLP's two passes over the copies that arrived. Codes from the wire go straight to its quantizers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx.config import resolve
from moe_mx.formats.weight import Weight
from moe_mx.functional import passes
from moe_mx.functional.fused_passes import empty_gradients, empty_h
from moe_mx.functional.passes import Gradients, Rows, Wanted
from moe_mx.kernels import activations
from moe_mx.kernels.operands import RowWeights, Tokens
from moe_mx.kernels.plans import planned
from moe_mx.library import define, some_of


class How(NamedTuple):
    activation: str
    dtype: torch.dtype
    config: str
    repeats: bool  # whether later calls will have the same sizes, so that a launch plan pays


# `rows` is `Routing.offs`, each row's routing weight, `Routing.tokens` and `Routing.rows`.


def _rows(rows: Sequence[Tensor]) -> Rows:
    offs, weights, tokens, places = rows
    return Rows(offs, len(tokens), RowWeights(weights), tokens, places)


def _forward(x: Tokens, rows: Sequence[Tensor], up: Weight, down: Weight, how: How) -> list[Tensor]:
    s = resolve(how.config, x.values.device)
    y, h = passes.forward(x, _rows(rows), up, down, activations.decode(how.activation), how.dtype, s)
    return [y, *passes.pack(h, s)]


def _backward(
    dy: Tokens, x: Tokens | None, h: Sequence[Tensor], rows: Sequence[Tensor], up: Weight, down: Weight, *rest: Any
) -> Sequence[Tensor | None]:
    wanted, how = rest
    s, activation = resolve(how.config, dy.values.device), activations.decode(how.activation)
    h_values = passes.unpack(h, how.dtype, s)
    return passes.backward(dy, x, h_values, _rows(rows), up, down, activation, wanted, how.dtype, s)


_planned_forward, _planned_backward = planned(_forward), planned(_backward)


def oriented(w: Weight, transposed: bool, how: How, chunks: int = 1) -> Weight:
    """Ready for a pass. When compiling, the pass's operator does this."""
    if torch.compiler.is_compiling():
        return w
    return w.oriented(transposed, resolve(how.config, w.data.device), chunks > 1)


def forward(x: Tokens, rows: list[Tensor], up: Weight, down: Weight, how: How) -> list[Tensor]:
    """Returns each copy's result, and then what `backward` needs of the pre-activation."""
    if torch.compiler.is_compiling():
        return forward_op(x.values, x.scales, rows, up.tensors(), down.tensors(), up.format, down.format, *how)
    return (_planned_forward if how.repeats else _forward)(x, rows, up, down, how)


def backward(
    dy: Tokens, x: Tokens, h: list[Tensor], rows: list[Tensor], up: Weight, down: Weight, wanted: Wanted, how: How
) -> Gradients:
    """x may hold None unless a gradient of up or of its factors is wanted."""
    if torch.compiler.is_compiling():
        weights = up.tensors(), down.tensors(), up.main_grad, down.main_grad, up.format, down.format
        results = backward_op(dy.values, dy.scales, x.values, x.scales, h, rows, *weights, list(wanted), *how)
        return Gradients(*[t if made else None for t, made in zip(results, _returned(wanted, up, down), strict=True)])
    # A saved-tensor hook may hand a tensor back in another layout.
    x, rows = Tokens(x.values, None if x.scales is None else x.scales.contiguous()), [t.contiguous() for t in rows]
    return Gradients(*(_planned_backward if how.repeats else _backward)(dy, x, h, rows, up, down, wanted, how))


def _returned(wanted: Wanted, up: Weight, down: Weight) -> list[bool]:
    """Whether each of the `Gradients` is a tensor."""
    of_up, of_down = wanted.up and up.main_grad is None, wanted.down and down.main_grad is None
    factors = [wanted.up_factors] * 2 + [wanted.down_factors] * 2
    return [wanted.x, wanted.weights, of_up, wanted.up_bias, of_down, wanted.down_bias, *factors]


def _forward_operator(
    values: Tensor,
    scales: Tensor | None,
    rows: Sequence[Tensor],
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    up_format: str,
    down_format: str,
    activation: str,
    dtype: torch.dtype,
    config: str,
    repeats: bool,
) -> list[Tensor]:
    s, how = resolve(config, values.device), How(activation, dtype, config, repeats)
    first, second = Weight.of(up, up_format).oriented(False, s), Weight.of(down, down_format).oriented(False, s)
    return _planned_forward(Tokens(values, scales), rows, first, second, how)


def _forward_fake(values: Tensor, _: Any, rows: Sequence[Tensor], up: Any, __: Any, *rest: Any) -> list[Tensor]:
    up_format, _, _, dtype, config, _ = rest
    count, width = rows[2].shape[0], Weight.of(up, up_format).shape[1]
    return [values.new_empty(values.shape, dtype=dtype), *empty_h(values, count, width, dtype, config)]


def _backward_operator(
    dy_values: Tensor,
    dy_scales: Tensor | None,
    values: Tensor | None,
    scales: Tensor | None,
    h: Sequence[Tensor],
    rows: Sequence[Tensor],
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    up_main_grad: Tensor | None,
    down_main_grad: Tensor | None,
    up_format: str,
    down_format: str,
    wanted: Sequence[bool],
    activation: str,
    dtype: torch.dtype,
    config: str,
    repeats: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    s, how, want = resolve(config, dy_values.device), How(activation, dtype, config, repeats), Wanted(*wanted)
    first, second = Weight.of(up, up_format, up_main_grad), Weight.of(down, down_format, down_main_grad)
    first, second = first.oriented(True, s) if want.x else first, second.oriented(True, s)
    x = None if values is None else Tokens(values, scales)
    return some_of(_planned_backward(Tokens(dy_values, dy_scales), x, h, rows, first, second, want, how))


def _backward_fake(dy: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, rows, up, down, up_main_grad, down_main_grad, up_format, down_format, wanted, _, dtype, _, _ = rest
    want = Wanted(*wanted)
    first, second = Weight.of(up, up_format, up_main_grad), Weight.of(down, down_format, down_main_grad)
    dx = dy.new_empty(dy.shape, dtype=dtype) if want.x else None
    return some_of([dx, torch.empty_like(rows[1]) if want.weights else None, *empty_gradients(first, second, want)])


forward_op = define("_sharded_mlp", _forward_operator, _forward_fake)
backward_op = define(
    "_sharded_mlp_backward", _backward_operator, _backward_fake, mutates=("up_main_grad", "down_main_grad")
)
