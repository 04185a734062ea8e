"""MX quantization of a tile that a program holds. `quantize_block` is public, as `moe_mx.epilogue.quantize_block`."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.triton.device.portable import INTERPRETED, widen

# Triton's compiler refuses a plain string as a default.
E4M3, RCEIL, EVEN = tl.constexpr("e4m3"), tl.constexpr("rceil"), tl.constexpr("even")


@triton.constexpr_function
def _fact(format: str, name: str) -> int:
    return getattr(FORMATS[format], name)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    """e8m0 bytes as float32. Byte 0 is 2^-127, a subnormal, and 255 is NaN."""
    bits = scales.to(tl.int32) << 23
    return tl.where((scales == 0) | (scales == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)


@triton.jit
def _scale_bytes(amax: tl.tensor, format: tl.constexpr, rounding: tl.constexpr) -> tl.tensor:
    """amax: the bits of a float32. Adding to its mantissa carries into the exponent just when the scale must step."""
    largest: tl.constexpr = _fact(format, "largest_bits")
    if rounding == "rceil":
        exponent = (amax - largest + 0x7FFFFF) >> 23
    elif rounding == "rfloor":
        exponent = (amax - largest) >> 23
    else:
        exponent = (amax >> 23) - (largest >> 23)
    return tl.where(amax >= 0x7F800000, 255, tl.maximum(exponent + 127, 0))


@triton.jit
def _encode(x: tl.tensor, format: tl.constexpr, ties: tl.constexpr) -> tl.tensor:
    """Rounds scaled float32 values to codes, saturating."""
    if not INTERPRETED and format != "e2m1" and cuda_capability_geq(9, 0):
        return x.to(tl.float8e4nv if format == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        mantissa: tl.constexpr = _fact(format, "mantissa_bits")
        least: tl.constexpr = 128 - _fact(format, "bias")  # the float32 exponent field of the least normal value
        bits = x.to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, _fact(format, "largest_bits"))
        if ties == "away":
            size |= 1  # moves a tie, and nothing else, past the midpoint
        # Next to 2^23 steps of the format, float32 addition rounds to whole steps and leaves their count in the bits.
        exponent = tl.maximum(size >> 23, least)
        offset = (exponent + (23 - mantissa)) << 23
        total = size.to(tl.float32, bitcast=True) + offset.to(tl.float32, bitcast=True)
        code = total.to(tl.int32, bitcast=True) - offset + ((exponent - least) << mantissa)
        code |= (bits >> 31) & (1 << (_fact(format, "bits") - 1))
        return tl.where(x == x, code, _fact(format, "nan_code")).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """uint8 codes, one to a byte, as float32. Every format's fields fit in float16's, with another bias."""
    sign: tl.constexpr = _fact(format, "bits") - 1
    wide = codes.to(tl.uint16)
    size = wide & ((1 << sign) - 1)
    half = (wide >> sign << 15) | (size << (10 - _fact(format, "mantissa_bits")))
    if format == "e4m3":
        half = tl.where(size == 0x7F, 0x7FFF, half)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (15 - _fact(format, "bias")))


@triton.jit
def quantize_regions(
    x: tl.tensor, region: tl.constexpr, format: tl.constexpr, rounding: tl.constexpr, ties: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`quantize_block` with the name of a `Region`. For "TILE", x is one tile."""
    rows: tl.constexpr = x.shape[0]
    cols: tl.constexpr = x.shape[1]
    width: tl.constexpr = 32 if region == "BLOCK" else 128
    blocks = widen(x).reshape(rows, cols // width, width)
    # As integers, magnitudes keep their order and NaN is the largest.
    amax = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2, keep_dims=True)
    if region == "TILE":
        amax = tl.max(amax, 0, keep_dims=True)
    scales = _scale_bytes(amax, format, rounding)
    inverse = tl.where(scales == 255, 0x7FFFFFFF, (254 - scales) << 23).to(tl.float32, bitcast=True)
    codes = _encode(blocks * inverse, format, ties).reshape(rows, cols)
    if format == "e2m1":
        first, second = codes.reshape(rows, cols // 2, 2).split()
        codes = first | second << 4
    return codes, scales.to(tl.uint8).broadcast_to(rows, cols // width, width // 32).reshape(rows, cols // 32)


@triton.jit
def quantize_block(
    x: tl.tensor, format: tl.constexpr = E4M3, rounding: tl.constexpr = RCEIL, ties: tl.constexpr = EVEN
) -> tuple[tl.tensor, tl.tensor]:
    """Quantizes x [rows, cols] in blocks of 32 columns, to the same bytes as `moe_mx.quantize`.

    Returns uint8 codes [rows, cols], or [rows, cols / 2] for e2m1, and uint8 scales [rows, cols / 32].
    Columns past the end of the data must hold zeros.
    """
    tl.static_assert(len(x.shape) == 2 and x.shape[1] % 32 == 0, "x must be [rows, a multiple of 32]")
    tl.static_assert(format == "e4m3" or (format == "e5m2" or format == "e2m1"), "format must be e4m3, e5m2 or e2m1")
    tl.static_assert(
        rounding == "rceil" or (rounding == "floor" or rounding == "rfloor"), "rounding must be rceil, floor or rfloor"
    )
    tl.static_assert(ties == "even" or (ties == "away" and format == "e2m1"), "ties must be even, or away for e2m1")
    return quantize_regions(x, "BLOCK", format, rounding, ties)
