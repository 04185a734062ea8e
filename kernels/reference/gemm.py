"""Grouped products in float32, a chunk at a time, so that the host never needs the group sizes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from moe_mx.kernels.operands import Groups, Operand
from moe_mx.kernels.reference.groups import from_chunks, in_use, to_chunks
from moe_mx.kernels.reference.layout import from_tiles
from moe_mx.kernels.reference.quantize import dequantize
from moe_mx.kernels.registry import register


def values_of(operand: Operand) -> Tensor:
    """Weights or colwise tokens in float32."""
    return dequantize(operand.codes, from_tiles(operand.scales)[:, : operand.codes.shape[1]])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def sum_by_group(terms: Iterable[Tensor], groups: Groups, shape: tuple[int, ...]) -> Tensor:
    """Adds one term for each chunk into its group. One at a time, since a batched `index_add_` has no fixed order."""
    sums = groups.fill.expand(groups.num_groups, *shape).clone(memory_format=torch.contiguous_format)
    for group, term in zip(groups.chunks[:, :1].long(), terms, strict=True):
        sums.index_add_(0, group, term[None])
    return sums


def _wgrad(a: Tensor, b: Tensor, groups: Groups, out: Tensor, accumulate: bool) -> None:
    """a, b: [chunks, width, 128]."""
    sums = sum_by_group(map(matmul, a, b.mT), groups, out.shape[1:])
    out.copy_(out + sums if accumulate else sums)


def multiply_chunks(a: Operand, w: Tensor, groups: Groups, bias: Tensor | None, out: Tensor) -> None:
    """`grouped_gemm` with the weights' values, float32 [E, rows, padded depth]."""
    x = dequantize(to_chunks(a.codes, groups), from_tiles(a.scales[:, None]))
    y = x.new_empty((*x.shape[:2], out.shape[1]))
    for chunk, group in enumerate(groups.chunks[:, :1]):
        y[chunk] = matmul(x[chunk], w.index_select(0, group)[0].T)
    if bias is not None:
        y += bias[groups.chunks[:, :1]]
    out.copy_(torch.where(in_use(groups), from_chunks(y, groups), groups.fill))


@register("grouped_gemm", "torch", 0)
def grouped_gemm(a: Operand, b: Operand, groups: Groups, bias: Tensor | None, out: Tensor) -> None:
    multiply_chunks(a, values_of(b), groups, bias, out)


@register("grouped_wgrad", "torch", 0)
def grouped_wgrad(a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: bool) -> None:
    _wgrad(values_of(a), values_of(b), groups, out, accumulate)


@register("unquantized_wgrad", "torch", 0)
def unquantized_wgrad(a: Tensor, b: Tensor, groups: Groups, out: Tensor, accumulate: bool) -> None:
    _wgrad(to_chunks(a, groups).float().mT, to_chunks(b, groups).float().mT, groups, out, accumulate)


@register("group_sums", "torch", 0)
def group_sums(x: Tensor, groups: Groups) -> Tensor:
    return sum_by_group(to_chunks(x, groups).sum(1, dtype=torch.float32), groups, x.shape[1:])
