"""Launches the dense product."""

import math

import torch
from torch import Tensor

from moe_mx.kernels import archs
from moe_mx.kernels.matrices import BLOCK_SCALES, BLOCKS_OF_32, MX_SCALES, NO_SCALES, TENSOR_SCALES, Matrix
from moe_mx.kernels.operands import TILE, ceil_div, round_up
from moe_mx.kernels.registry import arch_of
from moe_mx.kernels.triton.quantize import dequantize
from moe_mx.kernels.triton.runtime import launch, register


@register("scaled_mm", name="triton.scaled_mm_blocks", needs=(BLOCK_SCALES, BLOCKS_OF_32))
@register("scaled_mm", name="triton.scaled_mm_tensors", needs=(TENSOR_SCALES,))
@register("scaled_mm", name="triton.scaled_mm_plain", needs=(NO_SCALES,))
def scaled_mm(a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x, w, rows, cols = a.data, b.data, len(a.data), len(b.data)
    if x.itemsize == 1 and arch_of(x.device) not in archs.FP8:
        x, w = x.bfloat16(), w.bfloat16()
    block_cols, block_depth = b.block or (round_up(cols + 1, TILE), round_up(b.depth + 1, TILE))
    # Scaling doubles the accumulators, so it takes half the tile on half the warps.
    height, warps = (128, 8) if a.scales is None else (64, 4)
    shape = height, TILE, math.gcd(block_depth, TILE // x.itemsize)
    out = x.new_empty((rows, cols), dtype=dtype)
    tensors = (None if t is None else t.contiguous() for t in (x, w, a.scales, b.scales, alpha, bias, out))
    sizes = rows, cols, a.depth, block_cols, block_depth, a.block is not None, block_cols % TILE == 0, shape
    count = ceil_div(rows, height) * ceil_div(cols, TILE)
    launch("dense.scaled_mm", count, out.device, *tensors, *sizes, num_warps=warps)
    return out


@register("scaled_mm", needs=(MX_SCALES,))
def scaled_mm_bf16(a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Any two MX formats, expanded to bfloat16."""

    def expanded(x: Matrix) -> Matrix:
        assert x.scales is not None
        values = dequantize(x.data.view(torch.uint8)[None], x.scales[None], x.depth, x.format, torch.bfloat16)
        return Matrix(values[0], "bf16", x.depth)

    return scaled_mm(expanded(a), expanded(b), alpha, bias, dtype)
