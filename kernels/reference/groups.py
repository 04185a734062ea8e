"""Cutting groups into chunks, and moving rows in and out of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.operands import TILE, Groups, max_chunks
from moe_mx.kernels.registry import register


@register("plan_groups", "torch", 0)
def plan_groups(offs: Tensor, rows: int) -> Groups:
    starts = F.pad(offs.long(), (1, 0))
    valid = (starts.diff() >= 0).all() & (starts[-1] <= rows)
    starts = starts * valid
    chunk_starts = F.pad(((starts.diff() + TILE - 1) // TILE).cumsum(0), (1, 0))
    chunk = torch.arange(max_chunks(rows, len(offs)), device=offs.device)
    group = torch.searchsorted(chunk_starts[1:], chunk, right=True).clamp(max=len(offs) - 1)
    first = starts[group] + (chunk - chunk_starts[group]) * TILE
    count = (starts[group + 1] - first).clamp(max=TILE)
    chunks = torch.stack([group, first, count, torch.zeros_like(count)], 1) * (count > 0)[:, None]
    fill = torch.where(valid, 0.0, torch.nan).float().reshape(1)
    return Groups(starts.int(), chunk_starts.int(), chunks.int(), fill, offs.new_zeros(1), rows)


def _chunk_rows(groups: Groups) -> Tensor:
    """[chunks, 128]: the row at each place of each chunk. Padding points one past the last row."""
    place = torch.arange(TILE, device=groups.chunks.device)
    return torch.where(place < groups.chunks[:, 2:3], groups.chunks[:, 1:2] + place, groups.rows)


def to_chunks(x: Tensor, groups: Groups) -> Tensor:
    """[rows, width] -> [chunks, 128, width], padded with zeros."""
    return F.pad(x, (0, 0, 0, 1))[_chunk_rows(groups)]


def from_chunks(x: Tensor, groups: Groups) -> Tensor:
    """[chunks, 128, width] -> [rows, width]; rows of no group are zero."""
    out = x.new_zeros(groups.rows + 1, x.shape[2])
    return out.index_copy_(0, _chunk_rows(groups).flatten(), x.flatten(0, 1))[:-1]


def in_use(groups: Groups) -> Tensor:
    """[rows, 1]: whether each row belongs to a group."""
    return torch.arange(groups.rows, device=groups.starts.device)[:, None] < groups.starts[-1]
