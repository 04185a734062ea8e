"""The three products of one projection, for each expert e. `w` is `ready` for its pass."""

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.formats.weight import Weight
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Groups, Operand


def _multiply(
    a: Operand | None, w: Weight, transposed: bool, bias: Tensor | None, groups: Groups, dtype: torch.dtype, s: Settings
) -> Tensor:
    assert a is not None
    out = a.codes.new_empty((groups.rows, w.shape[2 if transposed else 1]), dtype=dtype)
    if w.operand is None:
        stored = w.widened(transposed, groups, s.backend) if w.needs_widening(s) else w.stored(transposed)
        ops.weights_gemm(a, stored, s.rounding, groups, bias, out, s.backend)
    else:
        ops.grouped_gemm(a, w.operand, groups, bias, out, s.backend)
    return out


def forward(
    x: Operand | None, w: Weight, bias: Tensor | None, groups: Groups, dtype: torch.dtype, s: Settings
) -> Tensor:
    """x_e w_e^T + bias_e, from rowwise x."""
    return _multiply(x, w, False, bias, groups, dtype, s)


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
