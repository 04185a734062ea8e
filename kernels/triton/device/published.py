"""Weights as they are published: a product with block FP8 under any scales, and MXFP4 widened to e4m3."""

import triton
import triton.language as tl

from moe_mx.kernels import formats
from moe_mx.kernels.triton.device.gemm import banded
from moe_mx.kernels.triton.device.mx import _encode, decode, scale_values
from moe_mx.kernels.triton.device.portable import bound, dot, narrow
from moe_mx.kernels.triton.device.rows import e4m3_values, load_codes, load_rows, scale_places
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, span

WIDENED_SHIFT = tl.constexpr(formats.WIDENED_SHIFT)


@triton.jit(do_not_specialize=["num_groups", "num_chunks", "rows"])
def weights_gemm(
    a: tl.tensor,
    a_scales: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    w_scales: tl.tensor,
    scale_strides: tl.tuple,
    starts: tl.tensor,
    chunk_starts: tl.tensor,
    chunks: tl.tensor,
    fill: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_groups: tl.tensor,
    num_chunks: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    method: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """Tensor cores multiply the weights' codes, and each step's product is scaled in float32.

    "fp8" takes the rows' codes too, under shared scales. "bf16" takes their values. Programs past the chunks in use
    write `fill` to the rows of no group.
    """
    parts: tl.constexpr = 128 // height
    down, across = banded(tl.program_id(0), (num_chunks + 1) * parts, tl.cdiv(cols, 128))
    chunk, top = down // parts, down % parts * height
    spare = chunk - tl.load(chunk_starts + num_groups)
    group, first, count = read_chunk(chunks, chunk, spare < 0)
    if spare >= 0:
        first = tl.load(starts + num_groups) + spare * 128
        count = rows - first
    if top < count:
        row, col, expert = top + tl.arange(0, height), span(across, 128), group.to(tl.int64)
        lines = w + expert * w_strides[0] + col[None, :] * w_strides[1]
        tile_scales = w_scales + expert * scale_strides[0] + across * scale_strides[1]
        total = tl.zeros((height, 128), tl.float32)
        for step in range(bound(tl.where(spare < 0, tl.cdiv(depth, 128), 0))):
            k = (step * 128 + tl.arange(0, 128)).to(tl.int64)[:, None]
            codes = tl.load(lines + k * w_strides[2], (k < depth) & (col < cols)[None, :], 0)
            scale = tl.load(tile_scales + step * scale_strides[2])
            if method == "fp8":
                x = load_codes(a, first, count, row, step, depth).to(tl.float8e4nv, bitcast=True)
                of_rows = scale_values(tl.load(scale_places(a_scales, chunk, row, step, depth)))
                total += tl.dot(x, codes.to(tl.float8e4nv, bitcast=True)) * (of_rows * scale)[:, None]
            else:
                x = narrow(load_rows(a, a_scales, chunk, first, count, row, step, depth, "BLOCK"), tl.bfloat16)
                total += dot(x, narrow(e4m3_values(codes), tl.bfloat16), tl.zeros((height, 128), tl.float32)) * scale
        total += tl.load(fill)
        if bias is not None:
            total += tl.load(bias + expert * cols + col, (col < cols) & (spare < 0), 0.0)[None, :]
        places = (first + row).to(tl.int64)[:, None] * cols + col[None, :]
        tl.store(out + places, narrow(total, out.dtype.element_ty), (row < count)[:, None] & (col < cols)[None, :])


@triton.jit
def widen(
    codes: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    tile_scales: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
) -> None:
    """A program takes a tile. A row has `size` bytes of e2m1."""
    expert, down, across = locate(tl.cdiv(rows, 128), tl.cdiv(size, 64))
    if tl.load(starts + expert) < tl.load(starts + expert + 1):
        row, block, byte = span(down, 128)[:, None], span(across, 4)[None, :], span(across, 64)[None, :]
        line, blocks = expert * rows + row, tl.cdiv(size, 16)
        own = tl.load(scales + line * blocks + block, (row < rows) & (block < blocks), 0).to(tl.int32)
        largest = tl.max(own)
        shared = tl.where(largest == 255, 255, tl.maximum(largest - WIDENED_SHIFT, 0))
        factor = (tl.maximum(own - shared + 127, 1) << 23).to(tl.float32, bitcast=True)[:, :, None]
        pairs = tl.load(codes + line * size + byte, (row < rows) & (byte < size), 0)
        values = decode(tl.interleave(pairs & 15, pairs >> 4), "e2m1")
        values = tl.where(largest == 255, float("nan"), (values.reshape(128, 4, 32) * factor).reshape(128, 128))
        col = span(across, 128)[None, :]
        tl.store(out + line * 2 * size + col, _encode(values, "e4m3", "even"), (row < rows) & (col < 2 * size))
        tl.store(tile_scales + tl.program_id(0), shared.to(tl.uint8))


@triton.jit
def lay_out(
    w: tl.tensor,
    w_strides: tl.tuple,
    w_scales: tl.tensor,
    scale_strides: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
) -> None:
    """Writes a tile of stored codes as an operand's, unless `codes` is None, and its one scale for all its blocks."""
    steps = tl.cdiv(depth, 128)
    expert, down, step = locate(tl.cdiv(rows, 128), steps)
    if codes is not None:
        row, col = span(down, 128)[:, None], span(step, 128)[None, :]
        places = w + expert * w_strides[0] + row * w_strides[1] + col * w_strides[2]
        tile = tl.load(places, (row < rows) & (col < depth), 0)
        tl.store(codes + (expert * rows + row) * steps * 128 + col, tile, row < rows)
    scale = tl.load(w_scales + expert * scale_strides[0] + down * scale_strides[1] + step * scale_strides[2])
    tl.store(scales + span(tl.program_id(0), 512), scale)
