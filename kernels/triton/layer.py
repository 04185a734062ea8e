"""Launches the steps of the expert layer around its GEMMs."""

import torch
from torch import Tensor

from moe_mx.kernels.operands import TILE, Groups, Operand, Region, SwigluGradients, Tokens, ceil_div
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


@register("swiglu")
def swiglu(
    h: Tensor, weights: Tensor, slots: Tensor, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand:
    width = h.shape[1] // 2
    out = Operand.empty_rowwise(groups, width, region)
    args = h, weights, slots, groups.chunks, out[:2], width, region.name, rounding
    launch("layer.swiglu", groups.num_chunks * ceil_div(width, TILE), h.device, *args, num_warps=8)
    return out


@register("swiglu_backward")
def swiglu_backward(
    grad: Tensor,
    h: Tensor,
    weights: Tensor,
    slots: Tensor,
    groups: Groups,
    regions: tuple[Region | None, Region | None, Region | None],
    rounding: str,
    backend: str,
) -> SwigluGradients:
    """Three tiles in and three out are more than a program's registers hold, so this quantizes in passes of its own."""
    dh, dweights = torch.empty_like(h), torch.empty_like(weights)
    activation = torch.empty_like(grad) if regions[2] else None
    args = grad, h, weights, slots, groups.starts[-1:], dh, activation, dweights, *grad.shape, HEIGHT
    launch("layer.swiglu_backward", ceil_div(len(h), HEIGHT), h.device, *args)
    rowwise, colwise = quantize_tokens(Tokens(dh), groups, regions[0], regions[1], rounding)
    again = None if activation is None else quantize_tokens(Tokens(activation), groups, None, regions[2], rounding)[1]
    return SwigluGradients(rowwise, colwise, again, dweights)
