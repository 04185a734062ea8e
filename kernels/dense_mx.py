"""A dense product of e4m3 MX matrices is a grouped one with one group, so each back end's grouped GEMM serves it."""

from functools import partial

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.matrices import MX_SCALES, Matrix, finish
from moe_mx.kernels.operands import TILE, TILE_SCALES, Operand, Region, ceil_div
from moe_mx.kernels.registry import register
from moe_mx.kernels.triton import runtime


def as_operand(codes: Tensor, scales: Tensor, region: Region, backend: str) -> Operand:
    """uint8 codes [E, rows, depth] and their scales, as weights."""
    experts, rows, depth = codes.shape
    tiles = ops.to_blocked(scales, backend).view(experts, ceil_div(rows, TILE), ceil_div(depth, TILE), TILE_SCALES)
    return Operand.of_codes(codes, tiles, region)


def _multiply(
    backend: str, a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    assert a.scales is not None and b.scales is not None
    rows = len(a.data)
    groups = ops.plan_groups(a.data.new_full((1,), rows, dtype=torch.int32), rows, backend)
    codes, scales, _ = as_operand(a.data.view(torch.uint8)[None], a.scales[None], a.region, backend)
    x = Operand(codes[0], scales[0], Region.BLOCK if a.region is Region.BLOCK else Region.ROW)
    w = as_operand(b.data.view(torch.uint8)[None], b.scales[None], b.region, backend)
    out = a.data.new_empty((rows, len(b.data)), dtype=dtype if alpha is None else torch.float32)
    if alpha is None:
        ops.grouped_gemm(x, w, groups, None if bias is None else bias.float().contiguous()[None], out, backend)
        return out
    ops.grouped_gemm(x, w, groups, None, out, backend)
    return finish(out, alpha, bias, dtype)


_FITS = {"formats": ("e4m3",), "needs": (MX_SCALES,)}
runtime.register("scaled_mm", 11, name="triton.scaled_mm_as_group", **_FITS)(partial(_multiply, "triton"))
register("scaled_mm", "cuda", 20, name="cuda.scaled_mm_as_group", archs=("sm_90",), **_FITS)(partial(_multiply, "cuda"))
