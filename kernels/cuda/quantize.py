"""The quantizers."""

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.cuda.common import TILE_THREADS, cuda_kernel, in_vectors, parts
from moe_mx.kernels.cuda.driver import Entry, launch
from moe_mx.kernels.operands import BLOCK, TILE, Groups, Operand, Region, Tokens, ceil_div, round_up

TOKENS = Entry("quantize.cu", "quantize_tokens", TILE_THREADS)
MATRICES = Entry("quantize.cu", "quantize_matrices", TILE_THREADS)

GATHER_BYTES = 6 << 20  # of the tokens, in the columns that a gather works on at once; they should stay in L2


def _quantize_matrices(x: Tensor, region: Region, rounding: str, codes: Tensor, scales: Tensor, blocked: bool) -> None:
    transpose = x.stride(1) == 1 and x.stride(2) != 1
    x = x.mT if transpose else x
    batch, rows, columns = x.shape
    tiles = batch * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    template = (x.dtype, in_vectors(x), region, transpose)
    target = (codes, codes.shape[2], scales, int(blocked))
    launch(MATRICES, template, x, tiles, x, *x.stride(), rows, columns, *target, int(rounding == "rceil"))


@cuda_kernel("quantize", formats=("e4m3",), needs=(ops.RCEIL_OR_FLOOR,))
def quantize(x: Tensor, region: Region, rounding: str) -> tuple[Tensor, Tensor]:
    batch, rows, depth = x.shape
    codes = x.new_empty((batch, rows, round_up(depth, 8)), dtype=torch.uint8)
    scales = codes.new_empty((batch, rows, round_up(depth, TILE) // BLOCK))
    _quantize_matrices(x, region, rounding, codes, scales, blocked=False)
    return codes[..., :depth].contiguous(), scales[..., : ceil_div(depth, BLOCK)].contiguous()


@cuda_kernel("quantize_weights", formats=("e4m3",))
def quantize_weights(w: Tensor, region: Region, rounding: str) -> Operand:
    experts, rows, depth = w.shape
    out = Operand.empty(experts, rows, depth, region, w.device)
    _quantize_matrices(w, region, rounding, out.codes, out.scales, blocked=True)
    return out


def _band(x: Tokens, rows: int, tiles: int) -> int:
    """How many column tiles to take at once: all of them, unless tokens are read more than once."""
    if rows <= x.values.shape[0]:
        return tiles
    most = max(2, GATHER_BYTES // (x.values.shape[0] * TILE * x.values.element_size()))
    return ceil_div(tiles, ceil_div(tiles, most))


@cuda_kernel("quantize_tokens", formats=("e4m3",))
def quantize_tokens(
    x: Tokens, groups: Groups, rowwise: Region | None, colwise: Region | None, rounding: str
) -> tuple[Operand | None, Operand | None]:
    values, width = x.values, x.values.shape[1]
    by_row = Operand.empty_rowwise(groups, width, rowwise) if rowwise else None
    by_column = Operand.empty_colwise(groups, width, colwise) if colwise else None
    if width and (rowwise or colwise):
        tiles = ceil_div(width, TILE)
        band = _band(x, groups.rows, tiles)
        launch(
            TOKENS,
            (values.dtype, in_vectors(values), rowwise, colwise),
            values,
            (groups.num_chunks * band, ceil_div(tiles, band)),
            *(values, *values.stride(), x.scales, x.gather, groups.chunks),
            *(*parts(by_row), *parts(by_column), width, band, int(rounding == "rceil")),
        )
    return by_row, by_column
