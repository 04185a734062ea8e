"""Launches the kernels for weights as they are published."""

import functools

from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, Region, StoredWeights, ceil_div
from moe_mx.kernels.ops import FLOAT_SCALES, POWERS_OF_TWO
from moe_mx.kernels.registry import SHARED
from moe_mx.kernels.triton.runtime import ARCHS, FP8_ARCHS, launch, register


def weights_gemm(
    method: str,
    a: Operand,
    w: StoredWeights,
    rounding: str,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    backend: str,
) -> None:
    assert w.scales is not None
    (rows, cols), height = out.shape, 128 if method == "fp8" else 64
    count = (groups.num_chunks + 1) * (TILE // height) * ceil_div(cols, TILE)
    operands = a.codes, a.scales, w.values, w.values.stride(), w.scales, w.scales.stride()
    sizes = groups.num_groups, groups.num_chunks, rows, cols, w.values.shape[2]
    args = *operands, *groups[:4], bias, out, *sizes, method, height
    launch("published.weights_gemm", count, out.device, *args, num_warps=8, num_stages=2)


for _method, _priority, _archs, _needs in (("fp8", 11, FP8_ARCHS, (SHARED,)), ("bf16", 10, ARCHS, ())):
    register("weights_gemm", _priority, _archs, name=f"triton.weights_gemm_{_method}", needs=(FLOAT_SCALES, *_needs))(
        functools.partial(weights_gemm, _method)
    )


@register("weights_gemm", 9, formats=("e4m3",), needs=(POWERS_OF_TWO,))
def weights_gemm_on_an_operand(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """torch would transpose the codes for dgrad one byte at a time."""
    assert w.scales is not None
    (experts, rows, depth), codes = w.values.shape, None
    if depth % TILE or not w.values.is_contiguous() or w.values.data_ptr() % 16:
        codes = w.values.new_empty((experts, rows, w.scales.shape[2] * TILE))
    scales = w.scales.new_empty((*w.scales.shape, TILE_SCALES))
    args = w.values, w.values.stride(), w.scales, w.scales.stride(), codes, scales, rows, depth
    launch("published.lay_out", w.scales.numel(), out.device, *args)
    b = Operand(w.values if codes is None else codes, scales, Region.BLOCK if a.region is Region.BLOCK else Region.TILE)
    ops.grouped_gemm(a, b, groups, bias, out, "auto" if backend == "auto" else "triton")


@register("widen")
def widen(codes: Tensor, scales: Tensor, groups: Groups, out: StoredWeights) -> None:
    assert out.scales is not None
    args = codes, scales, groups.starts, out.values, out.scales, *codes.shape[1:]
    launch("published.widen", out.scales.numel(), codes.device, *args, num_warps=8)
