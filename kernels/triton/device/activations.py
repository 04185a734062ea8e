"""The activation between the expert layer's GEMMs, and its derivative.

`shape` is (alpha, limit, offset) or None, and `gating` is "none", "halves" or "interleaved".
"""

import triton
import triton.language as tl

from moe_mx.kernels.triton.device.portable import bound, narrow, widen
from moe_mx.kernels.triton.device.quantize import store_chunk
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, span


@triton.jit
def curve(x: tl.tensor, function: tl.constexpr, alpha: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The function's value and slope. Both are NaN where x is."""
    if function == "silu":
        sigmoid = tl.sigmoid(alpha * x)
        value = x * sigmoid
        slope = sigmoid + alpha * value * (1 - sigmoid)
    elif function == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value = x * below
        slope = below + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif function == "gelu_tanh":
        sigmoid = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif function == "relu":
        value = tl.where(x < 0, 0.0, x)
        slope = tl.where(x > 0, 1.0, value)
    else:
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        slope = 2 * positive
    return value, slope


@triton.jit
def places(row: tl.tensor, col: tl.tensor, width: tl.tensor, gating: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where gate and up lie in h."""
    if gating == "none":
        return row * width + col, row * width + col
    elif gating == "interleaved":
        return 2 * (row * width + col), 2 * (row * width + col) + 1
    else:
        return 2 * row * width + col, 2 * row * width + col + width


@triton.jit
def terms(
    gates: tl.tensor, ups: tl.tensor, valid: tl.tensor, shape: tl.tuple, function: tl.constexpr, gating: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The two factors of the result, and its slopes along gate and up."""
    gate = widen(tl.load(gates, valid, 0.0))
    up = tl.full(gate.shape, 1.0, tl.float32) if gating == "none" else widen(tl.load(ups, valid, 0.0))
    if shape is None:
        value, slope = curve(gate, function, 1.0)
        up_slope = value
    else:
        limit = shape[1]
        value, slope = curve(tl.where(gate > limit, limit, gate), function, shape[0])
        slope = tl.where(gate > limit, 0.0, slope)
        up_slope = tl.where(tl.abs(up) > limit, 0.0, value)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shape[2]
    return value, up, slope * up, up_slope


@triton.jit
def row_weights(weights: tl.tensor, slots: tl.tensor, row: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's slot and weight. `weights` and `slots` may be None."""
    slot = row if slots is None else tl.load(slots + row, valid, 0)
    return slot, tl.full(row.shape, 1.0, tl.float32) if weights is None else tl.load(weights + slot, valid, 0.0)


@triton.jit
def activate(
    h: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    chunks: tl.tensor,
    operand: tl.tuple,
    width: tl.tensor,
    shape: tl.tuple,
    function: tl.constexpr,
    gating: tl.constexpr,
    region: tl.constexpr,
    rounding: tl.constexpr,
) -> None:
    chunk, _, step = locate(1, tl.cdiv(width, 128))
    _, first, count = read_chunk(chunks, chunk, True)
    row, used = (first + tl.arange(0, 128)).to(tl.int64)[:, None], tl.arange(0, 128)[:, None] < count
    col = span(step, 128)[None, :]
    weight, valid = row_weights(weights, slots, row, used)[1], used & (col < width)
    gates, ups = places(row, col, width, gating)
    value, up, _gate_slope, _up_slope = terms(h + gates, h + ups, valid, shape, function, gating)
    tile = narrow(tl.where(valid, value * up * weight, 0.0), h.dtype.element_ty)
    store_chunk(tile, operand, None, chunk, first, count, step, width, region, None, rounding)


@triton.jit(do_not_specialize=["rows_in_use", "rows"])
def activate_backward(
    grad: tl.tensor,
    h: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    rows_in_use: tl.tensor,
    dh: tl.tensor,
    activated: tl.tensor,
    dweights: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    shape: tl.tuple,
    function: tl.constexpr,
    gating: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """A program takes `height` whole rows. `activated` and `dweights` may be None."""
    dtype: tl.constexpr = h.dtype.element_ty
    row = span(tl.program_id(0), height)[:, None]
    slot, weight = row_weights(weights, slots, row, row < rows)
    used, total = row < tl.load(rows_in_use), tl.zeros((height, 256), tl.float32)
    for part in range(bound(tl.cdiv(width, 256))):
        col = part * 256 + tl.arange(0, 256)[None, :]
        gates, ups = places(row, col, width, gating)
        valid = used & (col < width)
        value, up, gate_slope, up_slope = terms(h + gates, h + ups, valid, shape, function, gating)
        dy = widen(tl.load(grad + row * width + col, valid, 0.0))
        tl.store(dh + gates, narrow(dy * weight * gate_slope, dtype), valid)
        if gating != "none":
            tl.store(dh + ups, narrow(dy * weight * up_slope, dtype), valid)
        if activated is not None:
            tl.store(activated + row * width + col, narrow(value * up * weight, dtype), valid)
        total += value * up * dy
    if dweights is not None:
        tl.store(dweights + slot, tl.sum(total, 1, keep_dims=True), row < rows)
