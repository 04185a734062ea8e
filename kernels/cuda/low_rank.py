"""The products of a low-rank path."""

import torch
from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.driver import Entry, launch
from moe_mx.kernels.operands import TILE, Groups, Operand, aligned, ceil_div

TO_RANK = Entry("low_rank.cu", "to_rank", 256)
FROM_RANK = Entry("low_rank.cu", "from_rank", 256)
RANK_WGRAD = Entry("low_rank.cu", "rank_wgrad", 64)
RANKS = 16  # of the rank that a block of `to_rank` or `rank_wgrad` takes


def _wide(x: Operand | Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return (aligned(x.to(dtype)), None) if isinstance(x, Tensor) else (aligned(x.codes), x.scales)


@cuda_kernel("to_rank")
def to_rank(x: Operand | Tensor, factor: Tensor, groups: Groups) -> Tensor:
    (_, rank, width), (values, scales) = factor.shape, _wide(x, factor.dtype)
    t = factor.new_empty((groups.num_chunks, TILE, rank))
    template, blocks = (t.dtype, scales is not None, width % 8 == 0), groups.num_chunks * ceil_div(rank, RANKS)
    launch(TO_RANK, template, t, blocks, values, scales, aligned(factor), groups.chunks, t, rank, width)
    return t


@cuda_kernel("from_rank")
def from_rank(t: Tensor, factor: Tensor, groups: Groups, base: Tensor, out: Tensor) -> None:
    _, rank, width = factor.shape
    vectors = not (width % 8 or base.data_ptr() % 16 or out.data_ptr() % 16)
    template = t.dtype, base.dtype, out.dtype, vectors, rank % 8 == 0
    blocks = groups.num_chunks * ceil_div(width, FROM_RANK.threads)
    launch(FROM_RANK, template, t, blocks, aligned(t), aligned(factor), groups.chunks, base, out, rank, width)


@cuda_kernel("rank_wgrad")
def rank_wgrad(t: Tensor, x: Operand | Tensor, width: int, groups: Groups) -> Tensor:
    rank, (values, scales) = t.shape[2], _wide(x, t.dtype)
    out = t.new_empty((groups.num_groups, rank, width))
    blocks = groups.num_groups * ceil_div(rank, RANKS) * ceil_div(width, TILE)
    tables = groups.starts, groups.chunk_starts, groups.fill
    template = t.dtype, scales is not None, width % 8 == 0
    launch(RANK_WGRAD, template, t, blocks, t, values, scales, *tables, out, rank, width)
    return out
