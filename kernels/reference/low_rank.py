"""The products of a low-rank path, in float32."""

import torch
from torch import Tensor

from moe_mx.kernels.operands import Groups, Operand
from moe_mx.kernels.reference.gemm import matmul, sum_by_group
from moe_mx.kernels.reference.groups import from_chunks, in_use, to_chunks
from moe_mx.kernels.reference.layout import from_tiles
from moe_mx.kernels.reference.quantize import dequantize
from moe_mx.kernels.registry import register


def _chunks(x: Operand | Tensor, groups: Groups, width: int, dtype: torch.dtype) -> Tensor:
    """[chunks, 128, width], with zeros where a chunk has no rows."""
    if isinstance(x, Tensor):
        return to_chunks(x, groups).to(dtype).float()
    values = dequantize(to_chunks(x.codes, groups), from_tiles(x.scales[:, None]))[..., :width]
    return values.masked_fill(_padding(groups, values), 0).to(dtype).float()


def _padding(groups: Groups, chunks: Tensor) -> Tensor:
    return torch.arange(chunks.shape[1], device=chunks.device)[:, None] >= groups.chunks[:, 2, None, None]


@register("to_rank", "torch", 0)
def to_rank(x: Operand | Tensor, factor: Tensor, groups: Groups) -> Tensor:
    t = matmul(_chunks(x, groups, factor.shape[2], factor.dtype), factor[groups.chunks[:, 0]].mT)
    return t.masked_fill(_padding(groups, t), 0).to(factor.dtype)


@register("from_rank", "torch", 0)
def from_rank(t: Tensor, factor: Tensor, groups: Groups, base: Tensor, out: Tensor) -> None:
    total = base + from_chunks(matmul(t, factor[groups.chunks[:, 0]]), groups)
    out.copy_(torch.where(in_use(groups), total, out))


@register("rank_wgrad", "torch", 0)
def rank_wgrad(t: Tensor, x: Operand | Tensor, width: int, groups: Groups) -> Tensor:
    terms = matmul(t.mT, _chunks(x, groups, width, t.dtype))
    return sum_by_group(terms, groups, (t.shape[2], width)).to(t.dtype)
