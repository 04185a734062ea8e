"""Launches the programs that plan groups and rearrange scales."""

import torch
from torch import Tensor

from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, ceil_div, round_up
from moe_mx.kernels.triton.runtime import launch, register

BATCH = 256  # groups or chunks that a program takes at a time


def _cut(offs: Tensor, rows: int, unit: int) -> Groups:
    """`Groups` whose chunks have up to `unit` rows."""
    groups, device = len(offs), offs.device
    count = (rows + (unit - 1) * groups) // unit
    starts, chunk_starts, chunks = offs.new_empty(groups + 1), offs.new_empty(groups + 1), offs.new_empty((count, 4))
    fill = offs.new_empty(1, dtype=torch.float32)
    launch("layout.count_chunks", 1, device, offs, starts, chunk_starts, fill, groups, rows, unit, BATCH)
    sizes = groups, count, unit, (groups - 1).bit_length(), BATCH
    launch("layout.list_chunks", ceil_div(count, BATCH), device, starts, chunk_starts, chunks, *sizes)
    return Groups(starts, chunk_starts, chunks, fill, offs.new_zeros(1), rows)


@register("plan_groups")
def plan_groups(offs: Tensor, rows: int) -> Groups:
    return _cut(offs, rows, TILE)


@register("to_blocked")
def to_blocked(scales: Tensor) -> Tensor:
    batch, rows, cols = scales.shape
    out = scales.new_empty((batch, round_up(rows, TILE), round_up(cols, 4)))
    launch("layout.to_blocked", out.numel() // TILE_SCALES, out.device, scales, *scales.stride(), out, rows, cols)
    return out


@register("to_blocked_groups")
def to_blocked_groups(scales: Tensor, groups: Groups, dim: int) -> Tensor:
    rows, cols = scales.shape
    rest: tuple[object, ...]
    if dim == 0:
        out = scales.new_empty((rows + TILE * groups.num_groups, round_up(cols, 4)))
        program, cut, rest = "layout.block_row_groups", groups, (cols,)
    else:
        out = scales.new_empty((round_up(rows, TILE), cols + 4 * groups.num_groups))
        cut = _cut(groups.starts[1:], cols, 4)
        program, rest = "layout.block_column_groups", (rows, cut.chunk_starts)
    args = scales, *scales.stride(), cut.chunks, cut.num_chunks, groups.fill, out, out.numel(), *rest
    launch(program, ceil_div(out.numel(), TILE_SCALES), out.device, *args)
    return out
