"""Reading some rows of one tile of a rowwise operand."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moe_mx.kernels.triton.device.mx import decode, scale_values
from moe_mx.kernels.triton.device.portable import INTERPRETED, widen


@triton.jit
def e4m3_values(codes: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        return decode(codes, "e4m3")


@triton.jit
def load_codes(
    codes: tl.tensor, first: tl.tensor, count: tl.tensor, row: tl.tensor, step: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """`row` counts from the chunk's first, and those from `count` on are zero."""
    lines = (first + row).to(tl.int64) * tl.cdiv(width, 128) + step
    return tl.load(codes + lines[:, None] * 128 + tl.arange(0, 128)[None, :], (row < count)[:, None], 0)


@triton.jit
def scale_places(scales: tl.tensor, chunk: tl.tensor, row: tl.tensor, step: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Of each row's first block."""
    return scales + (chunk.to(tl.int64) * tl.cdiv(width, 128) + step) * 512 + (row % 32 * 16 + row // 32 * 4)


@triton.jit
def load_rows(
    x: tl.tensor,
    scales: tl.tensor,
    chunk: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    region: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, 128], zero outside the chunk and the width. Without scales, x holds contiguous floats."""
    if scales is None:
        col = step * 128 + tl.arange(0, 128)
        places = x + (first + row).to(tl.int64)[:, None] * width + col[None, :]
        return widen(tl.load(places, (row < count)[:, None] & (col < width)[None, :], 0.0))
    else:
        values = e4m3_values(load_codes(x, first, count, row, step, width))
        own = scale_places(scales, chunk, row, step, width)
        if region == "BLOCK":
            blocks = scale_values(tl.load(own[:, None] + tl.arange(0, 4)[None, :], (row < count)[:, None], 0))
            return (values.reshape(row.shape[0], 4, 32) * blocks[:, :, None]).reshape(row.shape[0], 128)
        else:
            return values * scale_values(tl.load(own, row < count, 0))[:, None]
