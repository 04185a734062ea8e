"""The products of a low-rank path."""

import torch
from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import TILE, Groups, Operand, aligned, ceil_div

TO_RANK = Entry("layer/low_rank.cu", "to_rank", 256)
FROM_RANK = Entry("layer/low_rank.cu", "from_rank", 256)
RANK_WGRAD = Entry("layer/low_rank.cu", "rank_wgrad", 256)
RANKS = 16  # of the rank that a block of `to_rank` or `rank_wgrad` takes
STRIP = 64  # columns of a block of `rank_wgrad`


def _wide(x: Operand | Tensor, dtype: torch.dtype) -> dict[str, Tensor | None]:
    values, scales = (x.to(dtype), None) if isinstance(x, Tensor) else (x.codes, x.scales)
    return {"x": aligned(values), "scales": scales}


@cuda_kernel("to_rank")
def to_rank(x: Operand | Tensor, factor: Tensor, groups: Groups) -> Tensor:
    (_, rank, width), wide = factor.shape, _wide(x, factor.dtype)
    t = factor.new_empty((groups.num_chunks, TILE, rank))
    template, blocks = (t.dtype, isinstance(x, Operand), width % 8 == 0), groups.num_chunks * ceil_div(rank, RANKS)
    launch(
        TO_RANK, template, t, blocks, **wide, factor=aligned(factor), chunks=groups.chunks, t=t, rank=rank, width=width
    )
    return t


@cuda_kernel("from_rank")
def from_rank(t: Tensor, factor: Tensor, groups: Groups, base: Tensor, out: Tensor) -> None:
    _, rank, width = factor.shape
    vectors = not (width % 8 or base.data_ptr() % 16 or out.data_ptr() % 16)
    template = t.dtype, base.dtype, out.dtype, vectors, rank % 8 == 0
    blocks = groups.num_chunks * ceil_div(width, FROM_RANK.threads)
    factors = dict(t=aligned(t), factor=aligned(factor))
    launch(FROM_RANK, template, t, blocks, **factors, chunks=groups.chunks, base=base, out=out, rank=rank, width=width)


@cuda_kernel("rank_wgrad")
def rank_wgrad(t: Tensor, x: Operand | Tensor, width: int, groups: Groups) -> Tensor:
    rank, wide = t.shape[2], _wide(x, t.dtype)
    out = t.new_empty((groups.num_groups, rank, width))
    blocks = groups.num_groups * ceil_div(rank, RANKS) * ceil_div(width, STRIP)
    template = t.dtype, isinstance(x, Operand), width % 8 == 0
    launch(RANK_WGRAD, template, t, blocks, t=t, **wide, groups=groups, out=out, rank=rank, width=width)
    return out
