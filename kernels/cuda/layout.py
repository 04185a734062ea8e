"""The 128x4 blocked layout of scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.driver import Entry, launch
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, ceil_div, round_up

TO_BLOCKED = Entry("blocked.cu", "to_blocked", TILE)
ROW_GROUPS = Entry("blocked.cu", "to_blocked_row_groups", TILE)
COLUMN_GROUPS = Entry("blocked.cu", "to_blocked_column_groups", TILE)


@cuda_kernel("to_blocked")
def to_blocked(scales: Tensor) -> Tensor:
    batch, rows, cols = scales.shape
    out = scales.new_empty((batch, round_up(rows, TILE), round_up(cols, 4)))
    launch(TO_BLOCKED, (), out, out.numel() // TILE_SCALES, scales, *scales.stride(), rows, cols, out)
    return out


@cuda_kernel("to_blocked_groups")
def to_blocked_groups(scales: Tensor, groups: Groups, dim: int) -> Tensor:
    (rows, cols), count = scales.shape, groups.num_groups
    tables: list[Tensor | int]
    if dim == 0:
        out = scales.new_empty((rows + TILE * count, round_up(cols, 4)))
        entry, tables = ROW_GROUPS, [cols, groups.chunks, groups.num_chunks]
    else:
        out = scales.new_empty((round_up(rows, TILE), cols + 4 * count))
        tile_starts = F.pad(((groups.starts.diff() + 3) // 4).cumsum(0, dtype=torch.int32), (1, 0))
        entry, tables = COLUMN_GROUPS, [rows, groups.starts, tile_starts, count]
    tiles = ceil_div(out.numel(), TILE_SCALES)
    launch(entry, (), out, tiles, scales, *scales.stride(), *tables, groups.fill, out, out.numel() // 4)
    return out
