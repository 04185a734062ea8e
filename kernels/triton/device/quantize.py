"""Quantizers and their inverses. Each program takes one 128 x 128 tile."""

import triton
import triton.language as tl

from moe_mx.kernels.triton.device.mx import decode, quantize_regions, scale_values
from moe_mx.kernels.triton.device.portable import narrow
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, scale_places, span


@triton.jit
def _load_tile(
    x: tl.tensor, strides: tl.tuple, batch: tl.tensor, row: tl.tensor, col: tl.tensor, rows: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    places = batch * strides[0] + row[:, None] * strides[1] + col[None, :] * strides[2]
    return tl.load(x + places, (row < rows)[:, None] & (col < depth)[None, :], 0.0)


@triton.jit
def _store_operand(
    tile: tl.tensor,
    operand: tl.tuple,
    starts: tl.tensor,
    valid: tl.tensor,
    index: tl.tensor,
    region: tl.constexpr,
    rounding: tl.constexpr,
) -> None:
    """Quantizes a tile into tile `index` of an operand's (codes, scales). `starts` places each row's codes."""
    codes, scales = quantize_regions(tile, region, "e4m3", rounding, "even")
    tl.store(operand[0] + starts[:, None] + tl.arange(0, 128)[None, :], codes, valid[:, None])
    tl.store(operand[1] + scale_places(index), scales)


@triton.jit
def store_chunk(
    tile: tl.tensor,
    by_row: tl.tuple,
    by_col: tl.tuple,
    chunk: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    rowwise: tl.constexpr,
    colwise: tl.constexpr,
    rounding: tl.constexpr,
) -> None:
    """Quantizes columns 128 `step` onward of a chunk into the token operands whose region is not None."""
    steps = tl.cdiv(width, 128)
    index = chunk * steps + step
    if rowwise is not None:
        place = tl.arange(0, 128)
        starts = ((first + place).to(tl.int64) * steps + step) * 128
        _store_operand(tile, by_row, starts, place < count, index, rowwise, rounding)
    if colwise is not None:
        col = span(step, 128)
        _store_operand(tile.T, by_col, (chunk * width + col) * 128, col < width, index, colwise, rounding)


@triton.jit
def quantize(
    x: tl.tensor,
    strides: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_bytes: tl.tensor,
    region: tl.constexpr,
    format: tl.constexpr,
    rounding: tl.constexpr,
    ties: tl.constexpr,
) -> None:
    batch, down, step = locate(tl.cdiv(rows, 128), tl.cdiv(depth, 128))
    row = span(down, 128)
    tile = _load_tile(x, strides, batch, row, span(step, 128), rows, depth)
    tile_codes, tile_scales = quantize_regions(tile, region, format, rounding, ties)
    line, valid = (batch * rows + row)[:, None], (row < rows)[:, None]
    byte, block = span(step, tile_codes.shape[1])[None, :], span(step, 4)[None, :]
    tl.store(codes + line * row_bytes + byte, tile_codes, valid & (byte < row_bytes))
    tl.store(scales + line * tl.cdiv(depth, 32) + block, tile_scales, valid & (block * 32 < depth))


@triton.jit
def quantize_weights(
    w: tl.tensor,
    strides: tl.tuple,
    operand: tl.tuple,
    rows: tl.tensor,
    depth: tl.tensor,
    region: tl.constexpr,
    rounding: tl.constexpr,
) -> None:
    steps = tl.cdiv(depth, 128)
    batch, down, step = locate(tl.cdiv(rows, 128), steps)
    row = span(down, 128)
    tile = _load_tile(w, strides, batch, row, span(step, 128), rows, depth)
    starts = ((batch * rows + row) * steps + step) * 128
    _store_operand(tile, operand, starts, row < rows, tl.program_id(0), region, rounding)


@triton.jit
def _apply_scales(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """values: float32 [128, 128]; scales: uint8 [128, 4]."""
    return (values.reshape(128, 4, 32) * scale_values(scales)[:, :, None]).reshape(128, 128)


@triton.jit
def quantize_tokens(
    x: tl.tensor,
    strides: tl.tuple,
    x_scales: tl.tensor,
    gather: tl.tensor,
    chunks: tl.tensor,
    by_row: tl.tuple,
    by_col: tl.tuple,
    width: tl.tensor,
    rowwise: tl.constexpr,
    colwise: tl.constexpr,
    rounding: tl.constexpr,
) -> None:
    chunk, _, step = locate(1, tl.cdiv(width, 128))
    _, first, count = read_chunk(chunks, chunk, True)
    token, valid = first + tl.arange(0, 128), tl.arange(0, 128) < count
    if gather is not None:
        token = tl.load(gather + token, valid, 0)
    token, col = token.to(tl.int64)[:, None], span(step, 128)[None, :]
    tile = tl.load(x + token * strides[0] + col * strides[1], valid[:, None] & (col < width), 0)
    if x_scales is not None:
        block = span(step, 4)[None, :]
        scales = tl.load(x_scales + token * tl.cdiv(width, 32) + block, valid[:, None] & (block * 32 < width), 0)
        tile = tl.where(col < width, _apply_scales(decode(tile, "e4m3"), scales), 0.0)
    store_chunk(tile, by_row, by_col, chunk, first, count, step, width, rowwise, colwise, rounding)


@triton.jit
def dequantize(
    codes: tl.tensor,
    code_strides: tl.tuple,
    scales: tl.tensor,
    scale_strides: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    row_bytes: tl.tensor,
    format: tl.constexpr,
) -> None:
    batch, down, step = locate(tl.cdiv(rows, 128), tl.cdiv(depth, 128))
    row, col = span(down, 128), span(step, 128)
    if format == "e2m1":
        pairs = _load_tile(codes, code_strides, batch, row, span(step, 64), rows, row_bytes)
        tile = tl.interleave(pairs & 15, pairs >> 4)
    else:
        tile = _load_tile(codes, code_strides, batch, row, col, rows, depth)
    tile_scales = _load_tile(scales, scale_strides, batch, row, span(step, 4), rows, tl.cdiv(depth, 32))
    values = narrow(_apply_scales(decode(tile, format), tile_scales), out.dtype.element_ty)
    places = (batch * rows + row)[:, None] * depth + col[None, :]
    tl.store(out + places, values, (row < rows)[:, None] & (col < depth)[None, :])


@triton.jit(do_not_specialize=["rows", "steps"])
def expand(
    codes: tl.tensor, scales: tl.tensor, chunks: tl.tensor, out: tl.tensor, rows: tl.tensor, steps: tl.tensor
) -> None:
    """An operand's values, in the layout of its codes. `chunks` is given for rowwise tokens."""
    if chunks is not None:
        chunk, _, step = locate(1, steps)
        _, first, count = read_chunk(chunks, chunk, True)
    else:
        batch, down, step = locate(tl.cdiv(rows, 128), steps)
        first, count = batch * rows + down * 128, rows - down * 128
    place = tl.arange(0, 128)
    places = (((first + place).to(tl.int64) * steps + step) * 128)[:, None] + place[None, :]
    valid = (place < count)[:, None]
    tile = decode(tl.load(codes + places, valid, 0), "e4m3")
    values = _apply_scales(tile, tl.load(scales + scale_places(tl.program_id(0))))
    tl.store(out + places, narrow(values, out.dtype.element_ty), valid)
