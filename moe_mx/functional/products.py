"""The products of one grouped projection, on operands that are already quantized. `w` is [E, K, N] throughout."""

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.formats.reuse import reused
from moe_mx.kernels import ops
from moe_mx.kernels.dense_mx import as_operand
from moe_mx.kernels.operands import Groups, Operand


def quantized_weights(w: Tensor, s: Settings) -> Operand:
    how = s.tile, s.rounding, s.backend
    return reused(w, how, lambda: ops.quantize_weights(w, *how)) or ops.quantize_weights(w, *how)


def project(
    x: Operand | None,
    w: Tensor,
    groups: Groups,
    dtype: torch.dtype,
    s: Settings,
    bias: Tensor | None = None,
    w_scales: Tensor | None = None,
) -> Tensor:
    """x_e w_e + bias_e for each expert. Given dy and `w.mT`, this is dgrad. With `w_scales`, w holds codes."""
    assert x is not None
    out = w.new_empty((groups.rows, w.shape[2]), dtype=dtype)
    weights = quantized_weights(w.mT, s) if w_scales is None else as_operand(w.mT, w_scales.mT, s.tile, s.backend)
    ops.grouped_gemm(x, weights, groups, bias, out, s.backend)
    return out


def empty_gradient(w: Tensor) -> Tensor:
    """Room for dw in w's own layout, which autograd then keeps without a copy."""
    experts, k, n = w.shape
    return w.new_empty((experts, n, k)).mT if w.stride(1) < w.stride(2) else w.new_empty((experts, k, n))


def weight_gradient(
    x: Operand | Tensor | None,
    dy: Operand | Tensor | None,
    w: Tensor,
    main_grad: Tensor | None,
    groups: Groups,
    settings: Settings,
) -> Tensor:
    """x_e^T dy_e for each expert, from colwise operands or from floats. With `main_grad`, adds it there instead."""
    accumulate = main_grad is not None
    out = empty_gradient(w) if main_grad is None else main_grad
    if isinstance(x, Operand) and isinstance(dy, Operand):
        ops.grouped_wgrad(dy, x, groups, out.mT, accumulate, settings.backend)
    else:
        assert isinstance(x, Tensor) and isinstance(dy, Tensor)
        ops.unquantized_wgrad(dy, x, groups, out.mT, accumulate, settings.backend)
    return w.new_empty(0) if accumulate else out
