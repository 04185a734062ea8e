"""Picks a GEMM's tile width and the order of its tiles, from what the host knows. Neither changes the result."""

import functools
from typing import NamedTuple

from moe_mx.kernels.operands import TILE, ceil_div

# Costs, in the time of one step of depth on a 128 x 128 half of a wide tile.
NARROW_STEP = 1.2  # a narrow tile loads more for each product
HALF_STORE = 1.0
TILE_START = 0.5

BAND_COLUMNS = 2048


class Tiling(NamedTuple):
    halves: int  # of 128 columns, in a tile
    band: int  # tile columns that are swept together
    blocks: int


@functools.lru_cache(maxsize=4096)
def choose(batches: int, row_tiles: int, columns: int, steps: int, multiprocessors: int) -> Tiling:
    """For `batches` results of `row_tiles` by `columns`, each tile taking about `steps` steps of depth."""
    clusters = multiprocessors // 2

    def pairs(halves: int) -> int:
        return batches * ceil_div(row_tiles, 2) * ceil_div(columns, halves * TILE)

    def cost(halves: int) -> float:
        step = NARROW_STEP if halves == 1 else 2
        return ceil_div(pairs(halves), clusters) * (steps * step + halves * HALF_STORE + TILE_START)

    halves = min((2, 1), key=cost)
    across = ceil_div(columns, halves * TILE)
    band = ceil_div(across, ceil_div(across * halves * TILE, BAND_COLUMNS))
    return Tiling(halves, band, 2 * min(clusters, pairs(halves)))
