"""The steps of the expert layer between and after its GEMMs."""

import triton
import triton.language as tl

from moe_mx.kernels import operands
from moe_mx.kernels.triton.device.portable import bound, narrow, widen
from moe_mx.kernels.triton.device.quantize import store_chunk
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, span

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


@triton.jit
def swiglu(
    h: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    chunks: tl.tensor,
    operand: tl.tuple,
    width: tl.tensor,
    region: tl.constexpr,
    rounding: tl.constexpr,
) -> None:
    chunk, _, step = locate(1, tl.cdiv(width, 128))
    _, first, count = read_chunk(chunks, chunk, True)
    row, used, col = first + tl.arange(0, 128), tl.arange(0, 128) < count, span(step, 128)[None, :]
    weight = tl.load(weights + tl.load(slots + row, used, 0), used, 0.0)
    gates, valid = h + row.to(tl.int64)[:, None] * 2 * width + col, used[:, None] & (col < width)
    gate, up = widen(tl.load(gates, valid, 0.0)), widen(tl.load(gates + width, valid, 0.0))
    tile = narrow(tl.where(valid, gate * tl.sigmoid(gate) * up * weight[:, None], 0.0), h.dtype.element_ty)
    store_chunk(tile, operand, None, chunk, first, count, step, width, region, None, rounding)


@triton.jit(do_not_specialize=["rows_in_use", "rows"])
def swiglu_backward(
    grad: tl.tensor,
    h: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    rows_in_use: tl.tensor,
    dh: tl.tensor,
    activation: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.constexpr,
) -> None:
    """A program takes `height` whole rows. `activation` may be None."""
    dtype: tl.constexpr = h.dtype.element_ty
    row = span(tl.program_id(0), height)[:, None]
    slot, used = tl.load(slots + row, row < rows, 0), row < tl.load(rows_in_use)
    weight, total = tl.load(weights + slot), tl.zeros((height, 256), tl.float32)
    for part in range(bound(tl.cdiv(width, 256))):
        col = part * 256 + tl.arange(0, 256)[None, :]
        place, valid = row * 2 * width + col, used & (col < width)
        gate, up = widen(tl.load(h + place, valid, 0.0)), widen(tl.load(h + place + width, valid, 0.0))
        dy, sigmoid = widen(tl.load(grad + row * width + col, valid, 0.0)), tl.sigmoid(gate)
        silu = gate * sigmoid
        tl.store(dh + place, narrow(dy * weight * up * (sigmoid + silu * (1 - sigmoid)), dtype), valid)
        tl.store(dh + place + width, narrow(dy * weight * silu, dtype), valid)
        if activation is not None:
            tl.store(activation + row * width + col, narrow(silu * up * weight, dtype), valid)
        total += silu * up * dy
    tl.store(dweights + slot, tl.sum(total, 1, keep_dims=True), row < rows)
