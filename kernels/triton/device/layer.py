"""Summing each token's rows."""

import triton
import triton.language as tl

from moe_mx.kernels import operands
from moe_mx.kernels.triton.device.portable import bound, narrow, widen
from moe_mx.kernels.triton.device.tiles import locate, span

BAD_SLOT = tl.constexpr(operands.BAD_SLOT)


@triton.jit(do_not_specialize=["k"])
def combine(x: tl.tensor, rows: tl.tensor, out: tl.tensor, k: tl.tensor, width: tl.tensor, size: tl.constexpr) -> None:
    token, _, across = locate(1, tl.cdiv(width, size))
    col = span(across, size)
    total = tl.zeros((size,), tl.float32)
    for choice in range(bound(k)):
        row = tl.load(rows + token * k + choice).to(tl.int64)
        total += widen(tl.load(x + row * width + col, (col < width) & (row >= 0), 0.0))
        total = tl.where(row == BAD_SLOT, float("nan"), total)
    tl.store(out + token * width + col, narrow(total, out.dtype.element_ty), col < width)
