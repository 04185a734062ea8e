"""The maths of the fused expert MLP, for every named activation. For the rows sorted by expert:

    h = x up^T + up's bias        a = weight * activation(h)        y = a down^T + weight * down's bias

and a token's result is the sum of its rows of y. Backward needs only x and h, and rebuilds `a` while it differentiates
it. As the routing weight multiplies `a`, its gradient is a dot product with `dy down`, which backward needs anyway.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.formats.weight import Weight
from moe_mx.functional import low_rank, probe, products
from moe_mx.kernels import ops
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import Counted, Region, RoutedTokens, Routing, RowWeights, Tokens

NO_FACTORS: tuple[Tensor | None, Tensor | None] = None, None


class Rows(NamedTuple):
    """What the experts multiply. Rows that came sorted have only the first three."""

    offs: Tensor  # int32 [E], contiguous
    size: int  # the number of rows
    weights: RowWeights
    tokens: Tensor | None = None  # `Routing.tokens`
    places: Tensor | None = None  # `Routing.rows`

    @classmethod
    def of(cls, routing: Routing, weights: Tensor | None, tokens: int, most: int | None, s: Settings) -> "Rows":
        """weights: contiguous. most: the slots that can name an expert, if not all can."""
        weights = None if weights is None else ops.cast_weights(weights, torch.float32, s.backend)
        if routing.slots is None:
            return cls(routing.offs, Counted(tokens), RowWeights(weights))
        by_slot = RowWeights(None if weights is None else weights.view(-1), routing.slots)
        size = len(routing.slots) if most is None else most
        return cls(routing.offs, size, by_slot, routing.tokens[:size], routing.rows)

    def gathered(self, x: Tokens) -> Tokens:
        return RoutedTokens.of(x, self.tokens, self.places)

    def combined(self, y: Tensor, dtype: torch.dtype, s: Settings) -> Tensor:
        return y.to(dtype) if self.places is None else ops.combine(y, self.places, dtype, s.backend)


class Gradients(NamedTuple):
    """None for one that is not wanted, or that went to `main_grad`."""

    x: Tensor | None
    weights: Tensor | None  # float32, like `RowWeights.values`
    up: Tensor | None
    up_bias: Tensor | None  # float32
    up_a: Tensor | None  # of the `LowRank` factors
    up_b: Tensor | None
    down: Tensor | None
    down_bias: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None


class Wanted(NamedTuple):
    """Which of the `Gradients` to compute."""

    x: bool
    weights: bool
    up: bool
    up_bias: bool
    up_factors: bool
    down: bool
    down_bias: bool
    down_factors: bool


def forward(
    x: Tokens, rows: Rows, up: Weight, down: Weight, activation: Activation, dtype: torch.dtype, s: Settings
) -> tuple[Tensor, Tensor]:
    """Returns y and h."""
    groups, x = ops.plan_groups(rows.offs, rows.size, s.backend), rows.gathered(x)
    operand, _ = ops.quantize_tokens(x, groups, s.row, None, s.rounding, s.backend)
    h, operand = products.activated(operand, up, activation, rows.weights, groups, dtype, s)
    y = products.forward(operand, down, None, groups, torch.float32 if down.low_rank else dtype, s)
    if down.low_rank:
        # Rounded here, as it is without an adapter, so that an adapter of zeros changes no bit. Sorted rows of no
        # group must stay zeros, which they do only in place.
        y = low_rank.forward(operand, down.low_rank, groups, y, y.dtype if rows.places is None else dtype, s.backend)
        y = y.to(dtype)
    del operand
    if down.bias is not None:
        ops.add_bias(y, down.bias, rows.weights, groups, s.backend)
    if observer := probe.observer:
        observer.forward(x, up, groups, s)
        observer.forward(Tokens(activation.weighted(h, rows.weights)), down, groups, s)
    return rows.combined(y, dtype, s), h


def backward(
    dy: Tokens,
    x: Tokens,
    h: Tensor,
    rows: Rows,
    up: Weight,
    down: Weight,
    activation: Activation,
    wanted: Wanted,
    dx_dtype: torch.dtype,
    s: Settings,
) -> Gradients:
    """x is needed only for up's gradients. Each operand is dropped after its last use, to keep the peak low."""
    groups, dy = ops.plan_groups(rows.offs, rows.size, s.backend), rows.gathered(dy)
    dy_rowwise, dy_colwise = ops.quantize_tokens(
        dy, groups, s.row, s.row if wanted.down else None, s.rounding, s.backend
    )
    da = products.dgrad(dy_rowwise, down, groups, h.dtype, s)
    ddown_factors = dup_factors = NO_FACTORS
    if down.low_rank:
        again = None
        if wanted.down_factors:
            again = ops.activate(h, activation, rows.weights, groups, s.row, s.rounding, s.backend)
        ddown_factors = low_rank.backward(dy_rowwise, again, down.low_rank, groups, da, s.backend)
        del again
    del dy_rowwise
    if observer := probe.observer:
        observer.backward(dy, down, groups, s, True, wanted.down)
        observer.backward(Tokens(activation.gradient(da, h, rows.weights)), up, groups, s, wanted.x, wanted.up)

    regions = (
        s.row if wanted.x or wanted.up_factors else None,
        s.row if wanted.up else None,
        s.tile if wanted.down else None,
    )
    dh_rowwise, dh_colwise, a, dweights, dup_bias = ops.activate_backward(
        da, h, activation, rows.weights, groups, regions, wanted.up_bias, s.rounding, s.backend
    )
    del da
    dweights, ddown_bias = dweights if wanted.weights else None, None
    if down.bias is not None and (wanted.down_bias or wanted.weights):
        ddown_bias, dweights = ops.bias_gradients(dy, down.bias, rows.weights, groups, dweights, s.backend)
    ddown = products.wgrad(dy_colwise, a, down, groups, s) if wanted.down else None
    del a, dy_colwise

    dx = products.dgrad(dh_rowwise, up, groups, h.dtype, s) if wanted.x else None
    if up.low_rank and (wanted.x or wanted.up_factors):
        again = None
        if wanted.up_factors:
            again, _ = ops.quantize_tokens(rows.gathered(x), groups, s.row, None, s.rounding, s.backend)
        dup_factors = low_rank.backward(dh_rowwise, again, up.low_rank, groups, dx, s.backend)
        del again
    del dh_rowwise
    dx = None if dx is None else rows.combined(dx, dx_dtype, s)
    dup = None
    if wanted.up:
        _, x_colwise = ops.quantize_tokens(rows.gathered(x), groups, None, s.tile, s.rounding, s.backend)
        dup = products.wgrad(dh_colwise, x_colwise, up, groups, s)
    ddown_bias = ddown_bias if wanted.down_bias else None
    return Gradients(dx, dweights, dup, dup_bias, *dup_factors, ddown, ddown_bias, *ddown_factors)


def pack(h: Tensor, s: Settings) -> tuple[Tensor, Tensor | None]:
    """h as it is saved for backward: itself, or codes and scales. No GEMM reads those, so they are strict."""
    if not s.saves_codes:
        return h, None
    codes, scales = ops.quantize(h[None], Region.BLOCK, "rceil", s.backend)
    return codes[0], scales[0]


def unpack(h: Tensor, scales: Tensor, dtype: torch.dtype, s: Settings) -> Tensor:
    return ops.dequantize(h[None], scales[None], h.shape[1], "e4m3", dtype, s.backend)[0]
