# mypy: disable-error-code="assignment"
"""Grouped products. Forward, dgrad and wgrad share one main loop, which multiplies by one of three methods:

"fp8"           FP8 tensor cores over 128 of depth, then one scale a row applied in float32. For shared scales.
"block_scaled"  tensor cores that read MX scales themselves.
"bf16"          operands that were expanded to bfloat16 beforehand.

A program computes 128 rows, in one part or two, by 128 or 256 columns. "fp8" is always 128 wide.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from moe_mx.kernels.triton.device.mx import scale_values
from moe_mx.kernels.triton.device.portable import INTERPRETED, bound, dot, narrow, widen
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, span


@triton.jit
def banded(program: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """A program's row and column. Programs walk bands of rows column by column, so that neighbours share the L2."""
    band: tl.constexpr = 16
    top = program // (band * across) * band
    height = tl.minimum(down - top, band)
    local = program - top * across
    return top + local % height, local // height


@triton.jit
def _load_tile(
    matrix: tl.tensor_descriptor, row: tl.tensor, col: tl.tensor, height: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    """`matrix` is a `runtime.Tiles`: a TMA descriptor, or on cards without TMA its start, rows and row length."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, col])
    else:
        start, rows, length = matrix
        lines = tl.minimum(row + tl.arange(0, height), rows - 1).to(tl.int64) * length
        return tl.load(start + lines[:, None] + (tl.multiple_of(col, depth) + tl.arange(0, depth))[None, :])


@triton.jit
def _tile_scales(walk: tl.tuple, step: tl.tensor, col: tl.tensor, tiles: tl.constexpr) -> tl.tensor:
    """[128 tiles, 4]: the scales of one step, from the blocked layout.

    Triton moves them from shared to tensor memory with `tcgen05.cp` only if it finds just this chain of shapes.
    Otherwise they pass through registers, and each MMA is waited for.
    """
    scales, tile, tile_step = walk[2:]
    if isinstance(scales, tl.tensor_descriptor):
        stored = scales.load([tile + step * tile_step, col // 64, 0])
    else:
        stored = _load_tile(scales, tile + step * tile_step, col * 4, tiles, 512)
    return stored.reshape(tiles, 1, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(tiles * 128, 4)


@triton.jit
def _shared_scales(
    a_scales: tl.tensor, b_scales: tl.tensor, exists: tl.tensor, height: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The scale bytes of one step: one a row for each part of A, and one for B."""
    of_a = ()
    for part in tl.static_range(128 // height):
        row = tl.arange(0, height)
        of_a += (tl.load(a_scales + (row % 32 * 16 + row // 32 * 4) + part * height // 32 * 4, exists),)
    return of_a, tl.load(b_scales, exists)


@triton.jit
def _add_scaled(total: tl.tensor, product: tl.tensor, scale: tl.tensor, another_follows: tl.constexpr) -> tl.tensor:
    """Left alone, LLVM and ptxas start the next part's product before this sum, and two live products spill."""
    if not INTERPRETED and is_cuda():
        fma: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(fma, "=f,f,f,f", [product, scale, total], tl.float32, is_pure=False, pack=1)
        if another_follows:
            # ptxas moves nothing across a profiler event, which otherwise has no effect.
            tl.inline_asm_elementwise("pmevent 0; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
        return total
    else:
        return total + product * scale


@triton.jit
def _main_loop(
    a: tl.tensor_descriptor,
    a_walk: tl.tuple,
    b: tl.tensor_descriptor,
    b_walk: tl.tuple,
    steps: tl.tensor,
    length: tl.tensor,
    col_step: tl.constexpr,
    method: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tuple:
    """Sums `steps` tiles of depth, and returns each part's sum.

    A walk is an operand's first row, its rows a step, its scales, its first tile of rows and its tiles a step.
    Each step moves `col_step` along the `length` tiles of a row.
    """
    height: tl.constexpr = shape[0]
    width: tl.constexpr = shape[1]
    depth: tl.constexpr = shape[2]
    parts: tl.constexpr = 128 // height
    slices: tl.constexpr = 128 // depth
    a_row, a_step, a_scales, a_first, a_tile_step = a_walk
    b_row, b_step, b_scales, b_first, b_tile_step = b_walk
    sums = (tl.zeros((height, width), tl.float32),) * parts
    if method == "fp8":
        a_scales += a_first.to(tl.int64) * length * 512
        b_scales += b_first.to(tl.int64) * length * 512
        a_scale_step, b_scale_step = a_tile_step * 512 + col_step * 4, b_tile_step * 512 + col_step * 4
        ahead = _shared_scales(a_scales, b_scales, steps > 0, height)
    for turn in range(bound(steps * slices)):
        step = turn // slices
        col = step * col_step + turn % slices * depth
        if method == "fp8":
            # Triton does not pipeline loads this small, so they are issued a step early.
            a_bytes, b_byte = ahead
            ahead = _shared_scales(a_scales + a_scale_step, b_scales + b_scale_step, step + 1 < steps, height)
        a_tiles, added = (), ()
        for part in tl.static_range(parts):
            a_tiles += (_load_tile(a, a_row + step * a_step + part * height, col, height, depth),)
        b_tile = _load_tile(b, b_row + step * b_step, col, width, depth).T
        for part in tl.static_range(parts):
            if method == "fp8":
                scale = scale_values(a_bytes[part]) * scale_values(b_byte)
                total = _add_scaled(sums[part], tl.dot(a_tiles[part], b_tile), scale[:, None], part + 1 < parts)
            elif method == "block_scaled":
                a_scale, b_scale = _tile_scales(a_walk, step, col, 1), _tile_scales(b_walk, step, col, width // 128)
                total = tl.dot_scaled(a_tiles[part], a_scale, "e4m3", b_tile, b_scale, "e4m3", sums[part])
            else:
                total = dot(a_tiles[part], b_tile, sums[part])
            added += (total,)
        sums = added
        if method == "fp8":
            a_scales += a_scale_step
            b_scales += b_scale_step
    return sums


@triton.jit(do_not_specialize=["num_groups", "num_chunks", "rows", "steps"])
def grouped_gemm(
    a: tl.tensor_descriptor,
    a_scales: tl.tensor,
    b: tl.tensor_descriptor,
    b_scales: tl.tensor,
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
    steps: tl.tensor,
    method: tl.constexpr,
    shape: tl.constexpr,
) -> None:
    """Programs past the chunks in use write `fill` to the rows of no group. `num_chunks` + 1 always cover those."""
    height: tl.constexpr = shape[0]
    width: tl.constexpr = shape[1]
    chunk, across = banded(tl.program_id(0), num_chunks + 1, tl.cdiv(cols, width))
    spare = chunk - tl.load(chunk_starts + num_groups)
    group, first, count = read_chunk(chunks, chunk, spare < 0)
    if spare >= 0:
        first = tl.load(starts + num_groups) + spare * 128
        count = rows - first
    if count > 0:
        a_walk = first, 0, a_scales, chunk, 0
        b_walk = group * cols + across * width, 0, b_scales, group * tl.cdiv(cols, 128) + across * (width // 128), 0
        sums = _main_loop(a, a_walk, b, b_walk, tl.where(spare < 0, steps, 0), steps, 128, method, shape)
        for part in tl.static_range(len(sums)):
            row, col = part * height + tl.arange(0, height), across * width + tl.arange(0, width)
            total = sums[part] + tl.load(fill)
            if bias is not None:
                total += tl.load(bias + group.to(tl.int64) * cols + col, (col < cols) & (spare < 0), 0.0)[None, :]
            places = (first + row).to(tl.int64)[:, None] * cols + col[None, :]
            tl.store(out + places, narrow(total, out.dtype.element_ty), (row < count)[:, None] & (col < cols)[None, :])


@triton.jit(do_not_specialize=["first_row", "rows"])
def fill_tail(
    first_row: tl.tensor, fill: tl.tensor, out: tl.tensor, rows: tl.tensor, cols: tl.tensor, size: tl.constexpr
) -> None:
    start, end = tl.load(first_row).to(tl.int64) * cols + tl.program_id(0) * size, rows.to(tl.int64) * cols
    stride = tl.num_programs(0) * size
    value = narrow(tl.zeros((size,), tl.float32) + tl.load(fill), out.dtype.element_ty)
    for step in range(bound(tl.cdiv(tl.maximum(end - start, 0), stride))):
        places = start + step * stride.to(tl.int64) + tl.arange(0, size)
        tl.store(out + places, value, places < end)


@triton.jit
def _store_gradient(
    total: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    group: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    accumulate: tl.constexpr,
) -> None:
    places = out + group.to(tl.int64) * strides[0] + row.to(tl.int64)[:, None] * strides[1]
    places += col.to(tl.int64)[None, :] * strides[2]
    valid = (row < rows)[:, None] & (col < cols)[None, :]
    if accumulate:
        total += widen(tl.load(places, valid))
    tl.store(places, narrow(total, out.dtype.element_ty), valid)


@triton.jit
def grouped_wgrad(
    a: tl.tensor_descriptor,
    a_scales: tl.tensor,
    b: tl.tensor_descriptor,
    b_scales: tl.tensor,
    chunk_starts: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    accumulate: tl.constexpr,
    method: tl.constexpr,
    shape: tl.constexpr,
) -> None:
    height: tl.constexpr = shape[0]
    width: tl.constexpr = shape[1]
    a_tiles, b_tiles = tl.cdiv(rows, 128), tl.cdiv(cols, width)
    group = tl.program_id(0) // (a_tiles * b_tiles)
    down, across = banded(tl.program_id(0) % (a_tiles * b_tiles), a_tiles, b_tiles)
    chunk = tl.load(chunk_starts + group)
    a_walk = chunk * rows + down * 128, rows, a_scales, chunk * a_tiles + down, a_tiles
    b_step = tl.cdiv(cols, 128)
    b_walk = chunk * cols + across * width, cols, b_scales, chunk * b_step + across * (width // 128), b_step
    sums = _main_loop(a, a_walk, b, b_walk, tl.load(chunk_starts + group + 1) - chunk, 1, 0, method, shape)
    for part in tl.static_range(len(sums)):
        row, col = down * 128 + part * height + tl.arange(0, height), across * width + tl.arange(0, width)
        _store_gradient(sums[part] + tl.load(fill), out, strides, group, row, col, rows, cols, accumulate)


@triton.jit
def _load_rows(
    x: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    col: tl.tensor,
    cols: tl.tensor,
    depth: tl.constexpr,
) -> tl.tensor:
    row = first.to(tl.int64) + tl.arange(0, depth)
    return tl.load(
        x + row[:, None] * strides[0] + col[None, :] * strides[1], (row < end)[:, None] & (col < cols)[None, :], 0.0
    )


@triton.jit
def unquantized_wgrad(
    a: tl.tensor,
    a_strides: tl.tuple,
    b: tl.tensor,
    b_strides: tl.tuple,
    starts: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    accumulate: tl.constexpr,
    side: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    group, down, across = locate(tl.cdiv(rows, side), tl.cdiv(cols, side))
    row, col = span(down, side), span(across, side)
    start, end = tl.load(starts + group), tl.load(starts + group + 1)
    total = tl.zeros((side, side), tl.float32)
    for step in range(bound(tl.cdiv(end - start, depth))):
        a_tile = _load_rows(a, a_strides, start + step * depth, end, row, rows, depth)
        total = dot(a_tile.T, _load_rows(b, b_strides, start + step * depth, end, col, cols, depth), total)
    _store_gradient(total + tl.load(fill), out, strides, group, row, col, rows, cols, accumulate)


@triton.jit
def group_sums(
    x: tl.tensor,
    strides: tl.tuple,
    starts: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    cols: tl.tensor,
    width: tl.constexpr,
) -> None:
    group, _, across = locate(1, tl.cdiv(cols, width))
    col = span(across, width)
    start, end = tl.load(starts + group), tl.load(starts + group + 1)
    total = tl.zeros((128, width), tl.float32)
    for step in range(bound(tl.cdiv(end - start, 128))):
        total += widen(_load_rows(x, strides, start + step * 128, end, col, cols, 128))
    tl.store(out + group * cols + col, tl.sum(total, 0) + tl.load(fill), col < cols)
