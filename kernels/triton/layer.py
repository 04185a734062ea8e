"""Launches the steps of the expert layer around its GEMMs."""

import torch
from torch import Tensor

from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import TILE, ActivationGradients, Groups, Operand, Region, RowWeights, Tokens, ceil_div
from moe_mx.kernels.triton.gemm import group_sums
from moe_mx.kernels.triton.quantize import quantize_tokens
from moe_mx.kernels.triton.runtime import launch, register

SIZE = 1024  # columns at a time: 16 bytes of bfloat16 for each thread of four warps
HEIGHT = 8  # rows that a program differentiates


@register("combine")
def combine(x: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, k), width = rows.shape, x.shape[1]
    out = x.new_empty((tokens, width), dtype=dtype)
    launch("layer.combine", tokens * ceil_div(width, SIZE), x.device, x, rows, out, k, width, SIZE)
    return out


def _constants(activation: Activation) -> tuple[object, ...]:
    return None if activation.plain else activation.shape, activation.function, activation.gating


@register("activate")
def activate(
    h: Tensor, activation: Activation, weights: RowWeights, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand:
    width = h.shape[1] // activation.parts
    out = Operand.empty_rowwise(groups, width, region)
    args = h, *weights, groups.chunks, out[:2], width, *_constants(activation), region.name, rounding
    launch("activations.activate", groups.num_chunks * ceil_div(width, TILE), h.device, *args, num_warps=8)
    return out


@register("activate_backward")
def activate_backward(
    grad: Tensor,
    h: Tensor,
    activation: Activation,
    weights: RowWeights,
    groups: Groups,
    regions: tuple[Region | None, Region | None, Region | None],
    sums: bool,
    rounding: str,
    backend: str,
) -> ActivationGradients:
    """Three tiles in and three out are more than a program's registers hold, so this quantizes in passes of its own."""
    dh, dweights = torch.empty_like(h), None if weights.values is None else torch.zeros_like(weights.values)
    activated = torch.empty_like(grad) if regions[2] else None
    args = grad, h, *weights, groups.starts[-1:], dh, activated, dweights, *grad.shape, *_constants(activation), HEIGHT
    launch("activations.activate_backward", ceil_div(len(h), HEIGHT), h.device, *args)
    rowwise, colwise = quantize_tokens(Tokens(dh), groups, regions[0], regions[1], rounding)
    again = None if activated is None else quantize_tokens(Tokens(activated), groups, None, regions[2], rounding)[1]
    return ActivationGradients(rowwise, colwise, again, dweights, group_sums(dh, groups) if sums else None)
