"""The 128x4 blocked layout of scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, ceil_div, round_up
from moe_mx.kernels.reference.groups import to_chunks
from moe_mx.kernels.registry import register


def to_tiles(scales: Tensor) -> Tensor:
    """[batch, rows, cols] -> [batch, row tiles, column tiles, 512], padded with zeros."""
    batch, rows, cols = scales.shape
    down, across = ceil_div(rows, TILE), ceil_div(cols, 4)
    padded = scales.new_zeros(batch, down * TILE, across * 4)
    padded[:, :rows, :cols] = scales
    tiles = padded.view(batch, down, 4, 32, across, 4).permute(0, 1, 4, 3, 2, 5)
    return tiles.contiguous().view(batch, down, across, TILE_SCALES)


def from_tiles(tiles: Tensor) -> Tensor:
    """The inverse of `to_tiles`, padding included."""
    batch, down, across, _ = tiles.shape
    return tiles.view(batch, down, across, 32, 4, 4).permute(0, 1, 4, 3, 2, 5).reshape(batch, down * TILE, across * 4)


@register("to_blocked", "torch", 0)
def to_blocked(scales: Tensor) -> Tensor:
    batch, rows, cols = scales.shape
    return to_tiles(scales).view(batch, round_up(rows, TILE), round_up(cols, 4))


@register("to_blocked_groups", "torch", 0)
def to_blocked_groups(scales: Tensor, groups: Groups, dim: int) -> Tensor:
    if dim == 0:
        blocked = to_blocked(to_chunks(scales, groups)).flatten(0, 1)
        out = blocked.new_zeros(len(scales) + TILE * groups.num_groups, blocked.shape[1])
        out[: len(blocked)] = blocked
    else:
        out = _column_groups(scales, groups)
    return out.masked_fill_(groups.fill.isnan(), 255)


def _column_groups(scales: Tensor, groups: Groups) -> Tensor:
    rows, cols = scales.shape
    height, width = round_up(rows, TILE), cols + 4 * groups.num_groups
    starts = groups.starts.long()
    across = (starts.diff() + 3) // 4
    first_tile = F.pad(across.cumsum(0), (1, 0)) * (height // TILE)
    row, col = torch.arange(rows, device=scales.device)[:, None], torch.arange(cols, device=scales.device)
    group = torch.searchsorted(starts[1:], col, right=True).clamp(max=groups.num_groups - 1)
    local = col - starts[group]
    tile = first_tile[group] + row // TILE * across[group] + local // 4
    place = tile * TILE_SCALES + row % 32 * 16 + row % TILE // 32 * 4 + local % 4
    place = torch.where(col < starts[-1], place, height * width)
    out = scales.new_zeros(height * width + 1).index_copy_(0, place.flatten(), scales.flatten())
    return out[:-1].view(height, width)
