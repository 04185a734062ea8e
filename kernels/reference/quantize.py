"""MX quantization: choosing scales, and rounding elements under them."""

import torch
from torch import Tensor

from moe_mx.kernels.operands import BLOCK, TILE, Groups, Operand, Region, Tokens, ceil_div, round_up
from moe_mx.kernels.reference.groups import from_chunks, to_chunks
from moe_mx.kernels.reference.layout import to_tiles
from moe_mx.kernels.registry import register

E4M3_MAX = 448.0
E4M3_NAN = 0x7F
SCALE_NAN = 255


def _pad(x: Tensor, rows: int, depth: int) -> Tensor:
    """x [batch, rows, depth] in float32, contiguous, padded with zeros to multiples of `rows` and `depth`."""
    padded = x.new_zeros((x.shape[0], round_up(x.shape[1], rows), round_up(x.shape[2], depth)), dtype=torch.float32)
    padded[:, : x.shape[1], : x.shape[2]] = x
    return padded


def _scale_bytes(amax: Tensor, rounding: str) -> Tensor:
    bits = amax.view(torch.int32)
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    # 448 is 1.75 * 2^8, and 0x600000 is the mantissa of 1.75.
    scale = exponent - 8 + (mantissa > 0x600000 if rounding == "rceil" else 0)
    return scale.clamp(min=0).masked_fill(exponent == 0xFF, SCALE_NAN).to(torch.uint8)


def scale_values(scales: Tensor) -> Tensor:
    """e8m0 bytes as float32. Byte 0 is 2^-127, a subnormal."""
    bits = (scales.int() << 23).clamp(min=1 << 22)
    return bits.view(torch.float32).masked_fill(scales == SCALE_NAN, torch.nan)


def _quantize_padded(x: Tensor, region: Region, rounding: str) -> tuple[Tensor, Tensor]:
    (batch, rows, depth), (height, width) = x.shape, region.value
    regions = x.view(batch, rows // height, height, depth // width, width)
    scales = _scale_bytes(regions.abs().amax((2, 4), keepdim=True), rounding)
    inverse = scale_values(254 - scales)
    # torch's cast does not saturate.
    codes = (regions * inverse).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    codes.masked_fill_(scales == SCALE_NAN, E4M3_NAN)
    return codes.view(x.shape), scales.expand(-1, -1, height, -1, width // BLOCK).reshape(batch, rows, depth // BLOCK)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """uint8 codes [..., depth] and scales [..., at least depth / 32] -> float32."""
    spread = scale_values(scales).repeat_interleave(BLOCK, -1)
    return codes.view(torch.float8_e4m3fn).float() * spread[..., : codes.shape[-1]]


@register("quantize", "torch", 0)
def quantize(x: Tensor, region: Region, rounding: str) -> tuple[Tensor, Tensor]:
    _, rows, depth = x.shape
    codes, scales = _quantize_padded(_pad(x, *region.value), region, rounding)
    return codes[:, :rows, :depth].contiguous(), scales[:, :rows, : ceil_div(depth, BLOCK)].contiguous()


@register("quantize_weights", "torch", 0)
def quantize_weights(w: Tensor, region: Region, rounding: str) -> Operand:
    codes, scales = _quantize_padded(_pad(w, TILE, TILE), region, rounding)
    return Operand(codes[:, : w.shape[1]].contiguous(), to_tiles(scales), region)


@register("quantize_tokens", "torch", 0)
def quantize_tokens(
    x: Tokens, groups: Groups, rowwise: Region | None, colwise: Region | None, rounding: str
) -> tuple[Operand | None, Operand | None]:
    values = x.values if x.scales is None else dequantize(x.values, x.scales)
    chunks = to_chunks(values if x.gather is None else values[x.gather], groups)
    by_row = None
    if rowwise:
        codes, scales, _ = quantize_weights(chunks, rowwise, rounding)
        by_row = Operand(from_chunks(codes, groups), scales[:, 0], rowwise)
    return by_row, quantize_weights(chunks.mT, colwise, rounding) if colwise else None
