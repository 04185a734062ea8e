"""torch's own fast kernels. `backend="auto"` takes them where they fit."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx import torch_internals
from moe_mx.kernels import archs, ops, problems, registry
from moe_mx.kernels.matrices import NO_SCALES, SIZES_OF_16, SOME_E4M3, TENSOR_SCALES, Matrix, finish
from moe_mx.kernels.operands import Groups, Operand, aligned
from moe_mx.kernels.triton import runtime
from moe_mx.kernels.triton.gemm import fill_tail

register = partial(registry.register, backend="aten", priority=15, proven=archs.PROVEN)


@register("scaled_mm", archs=archs.BF16, needs=(NO_SCALES,))
def mm(a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast(a.data.device.type, enabled=False):
        if alpha is None and a.data.dtype == dtype and (bias is None or bias.dtype == dtype):
            return F.linear(a.data, b.data, bias)
        if a.data.dtype == torch.float32 or not a.depth:
            return finish(a.data.float() @ b.data.float().T, alpha, bias, dtype)
        return finish(torch.mm(a.data, b.data.T, torch.float32), alpha, bias, dtype)


@register("scaled_mm", archs=archs.FP8, needs=(TENSOR_SCALES, SIZES_OF_16, SOME_E4M3))
def scaled_mm(a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert a.scales is not None and b.scales is not None
    scale_a = aligned(a.scales) if alpha is None else a.scales * alpha
    multiply = partial(torch_internals.scaled_mm, aligned(a.data), aligned(b.data).T, scale_a, aligned(b.scales))
    if bias is None or bias.dtype == dtype != torch.float32:
        return multiply(bias=None if bias is None else aligned(bias), out_dtype=dtype)
    return finish(multiply(out_dtype=torch.float32), None, bias, dtype)


def _large_ragged_sample() -> problems.Arguments:
    """torch picks its kernel by the sizes, and this gets the one that training does."""
    return problems.grouped_gemm(problems.STRICT, (1531, 0, 2904, 777), depth=1152, cols=1040)


@register(
    "grouped_gemm",
    archs=("sm_100", "sm_103"),
    formats=("e4m3",),
    needs=(ops.PLAIN_BF16,),
    missing=runtime.missing,
    samples=(_large_ragged_sample,),
)
def scaled_grouped_mm(a: Operand, b: Operand, groups: Groups, bias: Tensor | None, out: Tensor) -> None:
    """It has not been run on its cards. A group's chunks are the padded rows that torch lays its scales out in."""
    x, w = (operand.codes.view(torch.float8_e4m3fn) for operand in (a, b))
    x_scales = a.scales.view(-1, x.shape[1] // 32).view(torch.float8_e8m0fnu)
    w_scales = b.scales.flatten(1).view(torch.float8_e8m0fnu)
    y = torch_internals.scaled_grouped_mm(x, w.mT, x_scales, w_scales, groups.starts[1:], out_dtype=out.dtype)
    fill_tail(y, groups)
    # torch cannot write into a given tensor, and a copy would be a pass over the whole result.
    out.set_(y.untyped_storage(), y.storage_offset(), y.shape, y.stride())
