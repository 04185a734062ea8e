"""The 128x4 blocked layout of scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, ceil_div, round_up

TO_BLOCKED = Entry("quantize/blocked.cu", "to_blocked", TILE)
ROW_GROUPS = Entry("quantize/blocked.cu", "to_blocked_row_groups", TILE)
COLUMN_GROUPS = Entry("quantize/blocked.cu", "to_blocked_column_groups", TILE)


@cuda_kernel("to_blocked")
def to_blocked(scales: Tensor) -> Tensor:
    batch, rows, cols = scales.shape
    out = scales.new_empty((batch, round_up(rows, TILE), round_up(cols, 4)))
    tiles = out.numel() // TILE_SCALES
    launch(TO_BLOCKED, (), out, tiles, scales=scales, strides=scales.stride(), rows=rows, columns=cols, out=out)
    return out


@cuda_kernel("to_blocked_groups")
def to_blocked_groups(scales: Tensor, groups: Groups, dim: int) -> Tensor:
    (rows, cols), count = scales.shape, groups.num_groups
    if dim == 0:
        out = scales.new_empty((rows + TILE * count, round_up(cols, 4)))
        starts = None
    else:
        out = scales.new_empty((round_up(rows, TILE), cols + 4 * count))
        starts = F.pad(((groups.starts.diff() + 3) // 4).cumsum(0, dtype=torch.int32), (1, 0))
    entry, tiles = COLUMN_GROUPS if dim else ROW_GROUPS, ceil_div(out.numel(), TILE_SCALES)
    sizes = dict(rows=rows, columns=cols, words=out.numel() // 4, max_chunks=groups.num_chunks)
    launch(
        entry, (), out, tiles,
        scales=scales, strides=scales.stride(), groups=groups, tile_starts=starts, out=out, **sizes,
    )  # fmt: skip
    return out
