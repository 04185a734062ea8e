"""The dense product, with float32 scales or none."""

import triton
import triton.language as tl

from moe_mx.kernels.triton.device.gemm import banded
from moe_mx.kernels.triton.device.portable import bound, dot, narrow, widen
from moe_mx.kernels.triton.device.tiles import span


@triton.jit(do_not_specialize=["rows"])
def scaled_mm(
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    block_cols: tl.tensor,
    block_depth: tl.tensor,
    per_row: tl.constexpr,
    one_block_wide: tl.constexpr,
    shape: tl.constexpr,
) -> None:
    """a: [rows, depth] and b: [cols, depth], contiguous like their scales. No step straddles two blocks."""
    height: tl.constexpr = shape[0]
    width: tl.constexpr = shape[1]
    step_depth: tl.constexpr = shape[2]
    down, across = banded(tl.program_id(0), tl.cdiv(rows, height), tl.cdiv(cols, width))
    row, col, place = span(down, height), span(across, width), tl.arange(0, step_depth)
    # Lanes past an edge read the last row or column again, and are not stored.
    a_row, b_row, blocks = tl.minimum(row, rows - 1), tl.minimum(col, cols - 1), tl.cdiv(depth, block_depth)
    total = tl.zeros((height, width), tl.float32)
    for step in range(bound(tl.cdiv(depth, step_depth))):
        k = step * step_depth + place
        a_tile = tl.load(a + a_row[:, None] * depth + k[None, :], (k < depth)[None, :], 0.0)
        b_tile = tl.load(b + b_row[None, :] * depth + k[:, None], (k < depth)[:, None], 0.0)
        if a_scales is None:
            total = dot(a_tile, b_tile, total)
        else:
            block = step * step_depth // block_depth
            scale = tl.load(a_scales + a_row * (blocks * per_row) + block)[:, None]
            if one_block_wide:
                scale *= tl.load(b_scales + across.to(tl.int64) * width // block_cols * blocks + block)
            else:
                scale *= tl.load(b_scales + b_row // block_cols * blocks + block)[None, :]
            total += dot(a_tile, b_tile, tl.zeros_like(total)) * scale
    if alpha is not None:
        total *= tl.load(alpha)
    if bias is not None:
        total += widen(tl.load(bias + b_row))[None, :]
    valid = (row < rows)[:, None] & (col < cols)[None, :]
    tl.store(out + row[:, None] * cols + col[None, :], narrow(total, out.dtype.element_ty), valid)
