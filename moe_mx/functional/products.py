"""The three products of one projection, for each expert e. `w` is `prepared`."""

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.formats.weight import Weight
from moe_mx.functional import low_rank
from moe_mx.kernels import ops
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import Groups, Operand, RowWeights


def _multiply(
    a: Operand | None, w: Weight, transposed: bool, bias: Tensor | None, groups: Groups, dtype: torch.dtype, s: Settings
) -> Tensor:
    assert a is not None
    out = a.codes.new_empty((groups.rows, w.shape[2 if transposed else 1]), dtype=dtype)
    if (operand := w.operand(transposed, s)) is None:
        ops.weights_gemm(a, w.stored(transposed, s), s.rounding, groups, bias, out, s.backend)
    else:
        ops.grouped_gemm(a, operand, groups, bias, out, s.backend)
    return out


def forward(
    x: Operand | None, w: Weight, bias: Tensor | None, groups: Groups, dtype: torch.dtype, s: Settings
) -> Tensor:
    """x_e w_e^T + bias_e, from rowwise x."""
    return _multiply(x, w, False, bias, groups, dtype, s)


def activated(
    x: Operand | None,
    w: Weight,
    activation: Activation,
    weights: RowWeights,
    groups: Groups,
    dtype: torch.dtype,
    s: Settings,
) -> tuple[Tensor, Operand]:
    """h, which is `forward` with w's bias and low-rank update, and the rowwise operand of its weighted activation."""
    assert x is not None
    if not w.low_rank and (w.codes is None or w.reads_codes(s)):
        h = x.codes.new_empty((groups.rows, w.shape[1]), dtype=dtype)
        stored = w.stored(False, s)
        return h, ops.activated_gemm(x, stored, s.rounding, groups, w.bias, h, activation, weights, s.backend)
    h = forward(x, w, w.bias, groups, torch.float32 if w.low_rank else dtype, s)
    if w.low_rank:
        h = low_rank.forward(x, w.low_rank, groups, h, dtype, s.backend)
    return h, ops.activate(h, activation, weights, groups, s.row, s.rounding, s.backend)


def dgrad(dy: Operand | None, w: Weight, groups: Groups, dtype: torch.dtype, s: Settings) -> Tensor:
    """dy_e w_e, from rowwise dy."""
    return _multiply(dy, w, True, None, groups, dtype, s)


def wgrad(
    dy: Operand | Tensor | None, x: Operand | Tensor | None, w: Weight, groups: Groups, s: Settings
) -> Tensor | None:
    """dy_e^T x_e, from colwise operands or from floats. If there is a `main_grad`, adds it there instead."""
    accumulate = w.main_grad is not None
    out = w.empty_gradient() if w.main_grad is None else w.main_grad
    if isinstance(x, Operand) and isinstance(dy, Operand):
        ops.grouped_wgrad(dy, x, groups, out, accumulate, s.backend)
    else:
        assert isinstance(x, Tensor) and isinstance(dy, Tensor)
        ops.unquantized_wgrad(dy, x, groups, out, accumulate, s.backend)
    return None if accumulate else out
