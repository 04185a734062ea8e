"""The optimizer's step: a program reads a tile's gradient and weights once, and writes the weights once."""

import triton
import triton.language as tl

from moe_mx.kernels import updates
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.triton.device.portable import widen
from moe_mx.kernels.triton.device.tiles import locate

LEAST_SQUARES, TINY = tl.constexpr(updates.LEAST_SQUARES), tl.constexpr(updates.TINY)
FIRST_MIX, SECOND_MIX = map(tl.constexpr, updates.MIX)
WORD_UNIT, LARGEST_BITS = tl.constexpr(updates.WORD_UNIT), tl.constexpr(FORMATS["e4m3"].largest_bits)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32) * FIRST_MIX
    x = (x ^ x >> 15) * SECOND_MIX
    return x ^ x >> 15


@triton.jit
def _noise(key: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    line = tl.arange(0, 128).to(tl.uint32)
    return (_mix(key + line) >> (32 - bits))[:, None] ^ (_mix(key + 128 + line) >> (32 - bits))[None, :]


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _share_seen(steps: tl.tensor, log2_beta: tl.tensor) -> tl.tensor:
    """1 - beta^steps, as a series where its two terms would cancel."""
    x = steps * log2_beta * 0.69314718
    return tl.where(x > -0.05, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@triton.jit
def _step_codes(
    codes: tl.tensor, low: tl.tensor, scale_place: tl.tensor, step: tl.tensor, decay: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    stored = tl.load(scale_place)
    scale = stored if stored.dtype == tl.float32 else _float(stored.to(tl.int32) << 23)
    # Extending the code's sign leaves it in bit 31, and in four more that the mask clears.
    bits = ((codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) + (low.to(tl.int32) << 12)) & -0x78000001
    w = _float(bits) * WORD_UNIT * scale
    w -= step + decay * w
    mantissa = _float(scale.to(tl.int32, bitcast=True) & 0x7FFFFF | 127 << 23)
    largest = tl.div_rn(tl.max(tl.abs(w)), mantissa).to(tl.int32, bitcast=True)
    exponent = tl.maximum(((largest - LARGEST_BITS + 0x7FFFFF) >> 23) + 127, 1)
    scale = _float(exponent << 23) * mantissa
    tl.store(scale_place, scale if stored.dtype == tl.float32 else exponent.to(tl.uint8))
    bits = (w * tl.div_rn(1.0, scale) * (1 / WORD_UNIT)).to(tl.uint32, bitcast=True) + _noise(key, 12)
    return ((bits + (128 << 12) >> 20) | bits >> 24 & 0x80).to(tl.uint8), (bits >> 12).to(tl.int8)


@triton.jit
def _to_bfloat16(x: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (x.to(tl.uint32, bitcast=True) + _noise(key, 16) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _step_floats(stored: tl.tensor, step: tl.tensor, decay: tl.tensor, key: tl.tensor) -> tl.tensor:
    w = widen(stored)
    step += decay * w
    nearest = w - step
    if stored.dtype == tl.bfloat16:
        return _to_bfloat16(nearest, key)
    else:
        bits, lost = nearest.to(tl.uint32, bitcast=True), w - nearest - step
        other = _float(tl.where((lost.to(tl.uint32, bitcast=True) ^ bits) >> 31 == 0, bits + 1, bits - 1))
        chance = (_noise(key, 16).to(tl.float32) + 0.5) * (1 / 65536)
        return tl.where(chance * tl.abs(other - nearest) < tl.abs(lost), other, nearest)


@triton.jit(do_not_specialize=["rows"])
def update_tiles(
    grad: tl.tensor,
    weights: tl.tensor,
    remainder: tl.tensor,
    scales: tl.tensor,
    velocity: tl.tensor,
    moments: tl.tensor,
    steps: tl.tensor,
    seeds: tl.tensor,
    skipped: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    momentum: tl.tensor,
    momentum_gain: tl.tensor,
    log2_momentum: tl.tensor,
    beta: tl.tensor,
    gain: tl.tensor,
    log2_beta: tl.tensor,
    whole: tl.constexpr,
) -> None:
    """whole: no tile is partial."""
    tile, line = tl.program_id(0).to(tl.int64), tl.arange(0, 128)
    matrix, down, across = locate(tl.cdiv(rows, 128), tl.cdiv(cols, 128))
    height, width = tl.minimum(rows - down * 128, 128), tl.minimum(cols - across * 128, 128)
    places = (matrix * rows + down * 128 + line)[:, None] * cols + (across * 128 + line)[None, :]
    inside = None if whole else (line < height)[:, None] & (across * 128 + line < cols)[None, :]
    outside: tl.constexpr = None if whole else 0
    g = widen(tl.load(grad + places, inside, outside))
    stored = tl.load(weights + places, inside, outside)
    if remainder is not None:
        low = tl.load(remainder + places, inside, outside)
    of_rows = moments + tile * 256 + line
    by_row, by_column = tl.load(of_rows), tl.load(of_rows + 128)
    count, seed = tl.load(steps + tile) + 1, tl.load(seeds + tile)

    row_sums = tl.sum(g * g, 1)
    total = tl.sum(row_sums)
    if not total < float("inf"):
        tl.atomic_add(skipped, 1, sem="relaxed")
    elif total > LEAST_SQUARES:
        by_row, by_column = beta * by_row + gain * row_sums, beta * by_column + gain * tl.sum(g * g, 0)
        u = g * tl.rsqrt(by_column + TINY)[None, :] * (tl.rsqrt(by_row + TINY) * tl.sqrt(tl.sum(by_row)))[:, None]
        clip = tl.minimum(tl.sqrt(_share_seen(count, log2_beta)), tl.rsqrt(tl.sum(u * u) / (height * width)))
        # These come after a sum over all threads, so that every thread has read the old values.
        tl.store(of_rows, by_row)
        tl.store(of_rows + 128, by_column)
        tl.store(steps + tile, count)
        key = _mix(_mix(seed) + count.to(tl.uint32))
        if velocity is None:
            rate = lr * clip
        else:
            u = momentum * widen(tl.load(velocity + places, inside, outside)) + momentum_gain * clip * u
            tl.store(velocity + places, _to_bfloat16(u, key) if stored.dtype == tl.bfloat16 else u, inside)
            rate = lr / _share_seen(count, log2_momentum)
        if remainder is None:
            tl.store(weights + places, _step_floats(stored, rate * u, decay, key), inside)
        else:
            codes, rest = _step_codes(stored, low, scales + tile, rate * u, decay, key)
            tl.store(weights + places, codes, inside)
            tl.store(remainder + places, rest, inside)
