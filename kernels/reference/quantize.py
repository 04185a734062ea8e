"""MX quantization: choosing scales, and rounding elements under them."""

from itertools import pairwise

import torch
from torch import Tensor

from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import BLOCK, TILE, Groups, Operand, Region, Tokens, ceil_div, round_up
from moe_mx.kernels.reference.groups import from_chunks, to_chunks
from moe_mx.kernels.reference.layout import to_tiles
from moe_mx.kernels.registry import register

SCALE_NAN = 255
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _pad(x: Tensor, rows: int, depth: int) -> Tensor:
    """x [batch, rows, depth] in float32, contiguous, padded with zeros to multiples of `rows` and `depth`."""
    padded = x.new_zeros((x.shape[0], round_up(x.shape[1], rows), round_up(x.shape[2], depth)), dtype=torch.float32)
    padded[:, : x.shape[1], : x.shape[2]] = x
    return padded


def _scale_bytes(amax: Tensor, format: str, rounding: str) -> Tensor:
    """Compares the float32 fields of amax with those of the format's largest value, so no logarithm is rounded."""
    bits = amax.view(torch.int32)
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    top_exponent, top_mantissa = divmod(FORMATS[format].largest_bits, 1 << 23)
    scale = exponent - top_exponent + 127
    if rounding == "rceil":
        scale += (mantissa > top_mantissa).int()
    elif rounding == "rfloor":
        scale -= (mantissa < top_mantissa).int()
    return scale.clamp(min=0).masked_fill(exponent == 0xFF, SCALE_NAN).to(torch.uint8)


def _encode(x: Tensor, format: str, ties: str) -> Tensor:
    """float32 -> uint8 codes, one to a byte."""
    if format != "e2m1":
        largest = FORMATS[format].largest  # torch's casts do not saturate
        return x.clamp_(-largest, largest).to(FORMATS[format].dtype).view(torch.uint8)
    codes, size = x.signbit().to(torch.uint8) * 8, x.abs()
    for below, (low, high) in enumerate(pairwise(E2M1_VALUES)):
        codes += size >= (low + high) / 2 if ties == "away" or below % 2 else size > (low + high) / 2
    return codes


def _decode(codes: Tensor, format: str) -> Tensor:
    if format != "e2m1":
        return codes.view(FORMATS[format].dtype).float()
    codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    size = sum((codes & 7 == code) * value for code, value in enumerate(E2M1_VALUES))
    return (torch.where(codes < 8, 1, -1) * size).float()


def scale_values(scales: Tensor) -> Tensor:
    """e8m0 bytes as float32. Byte 0 is 2^-127, a subnormal."""
    bits = (scales.int() << 23).clamp(min=1 << 22)
    return bits.view(torch.float32).masked_fill(scales == SCALE_NAN, torch.nan)


def _quantize_padded(
    x: Tensor, region: Region, rounding: str, format: str = "e4m3", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    (batch, rows, depth), (height, width) = x.shape, region.value
    regions = x.view(batch, rows // height, height, depth // width, width)
    scales = _scale_bytes(regions.abs().amax((2, 4), keepdim=True), format, rounding)
    codes = _encode(regions * scale_values(254 - scales), format, ties)
    codes.masked_fill_(scales == SCALE_NAN, FORMATS[format].nan_code)
    return codes.view(x.shape), scales.expand(-1, -1, height, -1, width // BLOCK).reshape(batch, rows, depth // BLOCK)


def dequantize(codes: Tensor, scales: Tensor, format: str = "e4m3") -> Tensor:
    """uint8 codes [..., depth], or half as many for e2m1, and scales [..., at least depth / 32] -> float32."""
    values = _decode(codes, format)
    return values * scale_values(scales).repeat_interleave(BLOCK, -1)[..., : values.shape[-1]]


@register("dequantize", "torch", 0, name="torch.dequantize")
def dequantize_as(codes: Tensor, scales: Tensor, depth: int, format: str, dtype: torch.dtype) -> Tensor:
    return dequantize(codes, scales, format)[..., :depth].to(dtype).contiguous()


@register("quantize", "torch", 0)
def quantize(
    x: Tensor, region: Region, rounding: str, format: str = "e4m3", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    _, rows, depth = x.shape
    codes, scales = _quantize_padded(_pad(x, *region.value), region, rounding, format, ties)
    if format == "e2m1":
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    codes = codes[:, :rows, : FORMATS[format].bytes_for(depth)]
    return codes.contiguous(), scales[:, :rows, : ceil_div(depth, BLOCK)].contiguous()


@register("quantize_weights", "torch", 0)
def quantize_weights(w: Tensor, region: Region, rounding: str) -> Operand:
    codes, scales = _quantize_padded(_pad(w, TILE, TILE), region, rounding)
    return Operand(codes[:, : w.shape[1]].contiguous(), to_tiles(scales), region)


def rows_of(x: Tokens) -> Tensor:
    """The values that a quantizer reads, [rows, width]."""
    values = x.values if x.scales is None else dequantize(x.values, x.scales)
    return values if x.gather is None else values[x.gather]


@register("quantize_tokens", "torch", 0)
def quantize_tokens(
    x: Tokens, groups: Groups, rowwise: Region | None, colwise: Region | None, rounding: str
) -> tuple[Operand | None, Operand | None]:
    chunks = to_chunks(rows_of(x), groups)
    by_row = None
    if rowwise:
        codes, scales, _ = quantize_weights(chunks, rowwise, rounding)
        by_row = Operand(from_chunks(codes, groups), scales[:, 0], rowwise)
    return by_row, quantize_weights(chunks.mT, colwise, rounding) if colwise else None
