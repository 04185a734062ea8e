"""Launches the quantizers."""

import torch
from torch import Tensor

from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import BLOCK, TILE, Groups, Operand, Region, Tokens, ceil_div
from moe_mx.kernels.triton.runtime import launch, register


def _launch_tiles(program: str, shape: tuple[int, ...], first: Tensor, *args: object) -> None:
    batch, rows, depth = shape
    count = batch * ceil_div(rows, TILE) * ceil_div(depth, TILE)
    # Two programs must fit a multiprocessor's registers to fill the memory bus. Transposing is faster on fewer warps.
    options = {"num_warps": 8, "maxnreg": 128}
    if program == "quantize_weights" and first.stride(2) != 1:
        options = {"num_warps": 4}
    launch(f"quantize.{program}", count, first.device, first, *args, **options)


@register("quantize")
def quantize(
    x: Tensor, region: Region, rounding: str, format: str = "e4m3", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    batch, rows, depth = x.shape
    codes = x.new_empty((batch, rows, FORMATS[format].bytes_for(depth)), dtype=torch.uint8)
    scales = codes.new_empty((batch, rows, ceil_div(depth, BLOCK)))
    how = region.name, format, rounding, ties
    _launch_tiles("quantize", x.shape, x, x.stride(), codes, scales, rows, depth, codes.shape[2], *how)
    return codes, scales


@register("dequantize")
def dequantize(codes: Tensor, scales: Tensor, depth: int, format: str, dtype: torch.dtype) -> Tensor:
    batch, rows, row_bytes = codes.shape
    out = codes.new_empty((batch, rows, depth), dtype=dtype)
    source = codes, codes.stride(), scales, scales.stride()
    _launch_tiles("dequantize", out.shape, *source, out, rows, depth, row_bytes, format)
    return out


@register("quantize_weights")
def quantize_weights(w: Tensor, region: Region, rounding: str) -> Operand:
    experts, rows, depth = w.shape
    out = Operand.empty(experts, rows, depth, region, w.device)
    _launch_tiles("quantize_weights", w.shape, w, w.stride(), out[:2], rows, depth, region.name, rounding)
    return out


@register("quantize_tokens")
def quantize_tokens(
    x: Tokens, groups: Groups, rowwise: Region | None, colwise: Region | None, rounding: str
) -> tuple[Operand | None, Operand | None]:
    width = x.values.shape[1]
    by_row = Operand.empty_rowwise(groups, width, rowwise) if rowwise else None
    by_col = Operand.empty_colwise(groups, width, colwise) if colwise else None
    if rowwise or colwise:
        source = x.values, x.values.stride(), x.scales, x.gather, groups.chunks
        outputs = by_row and by_row[:2], by_col and by_col[:2]
        how = rowwise and rowwise.name, colwise and colwise.name, rounding
        _launch_tiles("quantize_tokens", (groups.num_chunks, TILE, width), *source, *outputs, width, *how)
    return by_row, by_col


def expand(operand: Operand, groups: Groups) -> Tensor:
    """An operand's values in bfloat16, which holds them exactly down to 2^-133."""
    codes, scales, _ = operand
    out = torch.empty_like(codes, dtype=torch.bfloat16)
    chunks = groups.chunks if codes.ndim == 2 else None
    sizes = codes.shape[-2], codes.shape[-1] // TILE
    launch("quantize.expand", scales.shape[:-1].numel(), out.device, codes, scales, chunks, out, *sizes, num_warps=8)
    return out
