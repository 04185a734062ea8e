"""The quantizers, and their inverse."""

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.cuda.common import TILE_THREADS, cuda_kernel, in_vectors
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import (
    BLOCK,
    TILE,
    Counted,
    Groups,
    Operand,
    Region,
    RoutedTokens,
    Tokens,
    ceil_div,
    round_up,
)

TOKENS = Entry("quantize/quantize.cu", "quantize_tokens", TILE_THREADS)
MATRICES = Entry("quantize/quantize.cu", "quantize_matrices", TILE_THREADS)
SCATTER_CODES = Entry("quantize/scatter.cu", "scatter_codes", 256)
GATHER_SCALES = Entry("quantize/scatter.cu", "gather_scales", TILE)
DEQUANTIZE = Entry("quantize/quantize.cu", "dequantize_rows", TILE_THREADS, sweeps=True)

GATHER_BYTES = 2 << 20  # of the tokens, in the columns that a gather works on at once; they should stay in L2
MANY_ROWS, MANY_CODES = 4, 1 << 26  # the least rows to a token, and codes in all, thought to repay a second launch


def _quantize_matrices(x: Tensor, region: Region, rounding: str, codes: Tensor, scales: Tensor, blocked: bool) -> None:
    transpose = x.stride(1) == 1 and x.stride(2) != 1
    x = x.mT if transpose else x
    batch, rows, columns = x.shape
    tiles = batch * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    template = (x.dtype, in_vectors(x), region, transpose)
    target = dict(codes=codes, pitch=codes.shape[2], scales=scales, blocked=blocked, rceil=rounding == "rceil")
    launch(MATRICES, template, x, tiles, x=x, strides=x.stride(), rows=rows, columns=columns, **target)


@cuda_kernel("quantize", formats=("e4m3",), needs=(ops.RCEIL_OR_FLOOR,))
def quantize(x: Tensor, region: Region, rounding: str) -> tuple[Tensor, Tensor]:
    batch, rows, depth = x.shape
    codes = x.new_empty((batch, rows, round_up(depth, 8)), dtype=torch.uint8)
    scales = codes.new_empty((batch, rows, round_up(depth, TILE) // BLOCK))
    _quantize_matrices(x, region, rounding, codes, scales, blocked=False)
    return codes[..., :depth].contiguous(), scales[..., : ceil_div(depth, BLOCK)].contiguous()


@cuda_kernel("dequantize", formats=("e4m3",))
def dequantize(codes: Tensor, scales: Tensor, depth: int, format: str, dtype: torch.dtype) -> Tensor:
    batch, rows, _ = codes.shape
    out = codes.new_empty((batch, rows, depth), dtype=dtype)
    template = dtype, in_vectors(codes) and not depth % 8
    blocks = ceil_div(batch * rows * ceil_div(depth, 8), TILE_THREADS)
    source = dict(codes=codes, strides=codes.stride(), scales=scales, scale_strides=scales.stride())
    launch(DEQUANTIZE, template, out, blocks, **source, out=out, lines=batch * rows, rows=rows, depth=depth)
    return out


@cuda_kernel("quantize_weights", formats=("e4m3",))
def quantize_weights(w: Tensor, region: Region, rounding: str) -> Operand:
    experts, rows, depth = w.shape
    out = Operand.empty(experts, rows, depth, region, w.device)
    _quantize_matrices(w, region, rounding, out.codes, out.scales, blocked=True)
    return out


def bands(x: Tokens, groups: Groups) -> tuple[tuple[int, int], int]:
    """The grid, and how many column tiles it takes at once: all of them, unless tokens are read more than once."""
    tokens, width = x.values.shape
    band = tiles = ceil_div(width, TILE)
    if groups.rows > tokens:
        most = max(1, GATHER_BYTES // (tokens * TILE * x.values.element_size()))
        band = ceil_div(tiles, ceil_div(tiles, most))
    return (groups.num_chunks * band, ceil_div(tiles, band)), band


def scatter(x: RoutedTokens, groups: Groups, rounding: str) -> Operand:
    """The rowwise operand under shared scales, from floats in vectors that have `places`."""
    assert x.places is not None
    values, (tokens, top_k), width = x.values, x.places.shape, x.values.shape[1]
    out, tiles = Operand.empty_rowwise(groups, width, Region.ROW), ceil_div(width, TILE)
    scales = out.scales.new_empty((tokens, tiles))
    launch(
        SCATTER_CODES, (values.dtype,), values, ceil_div(scales.numel() * TILE, SCATTER_CODES.threads * 16),
        x=values, row_stride=values.stride(0), places=x.places, codes=out.codes, token_scales=scales,
        tokens=Counted(tokens), top_k=top_k, rows=groups.rows, width=width, rceil=rounding == "rceil",
    )  # fmt: skip
    launch(
        GATHER_SCALES, (), values, groups.num_chunks,
        token_scales=scales, gather=x.gather, chunks=groups.chunks, scales=out.scales, tiles=tiles,
    )  # fmt: skip
    return out


def _gains_by_scatter(x: RoutedTokens, rows: int) -> bool:
    tokens, width = x.values.shape
    is_large = rows * width >= MANY_CODES and rows >= MANY_ROWS * tokens
    return is_large and x.places is not None and x.scales is None and in_vectors(x.values)


@cuda_kernel("quantize_tokens", formats=("e4m3",))
def quantize_tokens(
    x: Tokens, groups: Groups, rowwise: Region | None, colwise: Region | None, rounding: str
) -> tuple[Operand | None, Operand | None]:
    if rowwise is Region.ROW and not colwise and isinstance(x, RoutedTokens) and _gains_by_scatter(x, groups.rows):
        return scatter(x, groups, rounding), None
    values, width = x.values, x.values.shape[1]
    by_row = Operand.empty_rowwise(groups, width, rowwise) if rowwise else None
    by_column = Operand.empty_colwise(groups, width, colwise) if colwise else None
    if width and (rowwise or colwise):
        grid, band = bands(x, groups)
        launch(
            TOKENS, (values.dtype, in_vectors(values), rowwise, colwise), values, grid,
            x=x, strides=values.stride(), chunks=groups.chunks, rowwise=by_row, colwise=by_column, width=width,
            band=band, rceil=rounding == "rceil",
        )  # fmt: skip
    return by_row, by_column
