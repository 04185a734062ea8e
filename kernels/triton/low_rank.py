"""Launches the products of a low-rank path."""

import torch
from torch import Tensor

from moe_mx.kernels.operands import TILE, Groups, Operand, ceil_div
from moe_mx.kernels.triton.runtime import launch, register


def _ranks(rank: int, dtype: torch.dtype) -> int:
    """How much of the rank a program takes. Tensor cores take at least 16, and in float32 no more fits."""
    return 16 if rank <= 16 or dtype == torch.float32 else 32 if rank <= 32 else 64


def _wide(x: Operand | Tensor) -> tuple[Tensor, Tensor | None, str | None]:
    return (x.contiguous(), None, None) if isinstance(x, Tensor) else (x.codes, x.scales, x.region.name)


@register("to_rank")
def to_rank(x: Operand | Tensor, factor: Tensor, groups: Groups) -> Tensor:
    (_, rank, width), (values, scales, region) = factor.shape, _wide(x)
    t, ranks = factor.new_empty((groups.num_chunks, TILE, rank)), _ranks(rank, factor.dtype)
    args = values, scales, factor.contiguous(), groups.chunks, t, rank, width, region, ranks
    launch("low_rank.to_rank", groups.num_chunks * 2 * ceil_div(rank, ranks), t.device, *args, num_stages=2)
    return t


@register("from_rank")
def from_rank(t: Tensor, factor: Tensor, groups: Groups, base: Tensor, out: Tensor) -> None:
    _, rank, width = factor.shape
    args = t, factor.contiguous(), groups.chunks, base, out, rank, width, _ranks(rank, t.dtype)
    launch("low_rank.from_rank", groups.num_chunks * 2 * ceil_div(width, TILE), t.device, *args, num_stages=1)


@register("rank_wgrad")
def rank_wgrad(t: Tensor, x: Operand | Tensor, width: int, groups: Groups) -> Tensor:
    rank, (values, scales, region) = t.shape[2], _wide(x)
    out, ranks = t.new_empty((groups.num_groups, rank, width)), _ranks(rank, t.dtype)
    count = groups.num_groups * ceil_div(width, TILE) * ceil_div(rank, ranks)
    args = t, values, scales, groups.starts, groups.chunk_starts, groups.fill, out, rank, width, region, ranks
    launch("low_rank.rank_wgrad", count, t.device, *args, num_stages=2)
    return out
