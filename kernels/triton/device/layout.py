"""Cutting groups into chunks, and laying scales out in blocks."""

import triton
import triton.language as tl

from moe_mx.kernels.triton.device.portable import bound
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, scale_places


@triton.jit
def _bounds(offs: tl.tensor, group: tl.tensor, num_groups: tl.tensor) -> tl.tuple:
    exists = group < num_groups
    return tl.load(offs + group - 1, exists & (group > 0), 0), tl.load(offs + group, exists, 0)


@triton.jit(do_not_specialize=["offs", "num_groups", "rows", "unit"])
def count_chunks(
    offs: tl.tensor,
    starts: tl.tensor,
    chunk_starts: tl.tensor,
    fill: tl.tensor,
    num_groups: tl.tensor,
    rows: tl.tensor,
    unit: tl.tensor,
    size: tl.constexpr,
) -> None:
    """One program checks the offsets, then sums each group's chunks of `unit` rows."""
    faults = tl.zeros((size,), tl.int32)
    for part in range(bound(tl.cdiv(num_groups, size))):
        start, end = _bounds(offs, part * size + tl.arange(0, size), num_groups)
        faults |= ((end < start) | (end > rows)).to(tl.int32)
    valid = tl.max(faults) == 0
    tl.store(fill, tl.where(valid, 0.0, float("nan")))
    tl.store(starts, 0)
    tl.store(chunk_starts, 0)
    before = 0
    for part in range(bound(tl.cdiv(num_groups, size))):
        group = part * size + tl.arange(0, size)
        start, end = _bounds(offs, group, tl.where(valid, num_groups, 0))
        counts = tl.cdiv(end - start, unit)
        tl.store(starts + 1 + group, end, group < num_groups)
        tl.store(chunk_starts + 1 + group, before + tl.cumsum(counts, 0), group < num_groups)
        before += tl.sum(counts)


@triton.jit(do_not_specialize=["num_groups", "num_chunks", "unit", "halvings"])
def list_chunks(
    starts: tl.tensor,
    chunk_starts: tl.tensor,
    chunks: tl.tensor,
    num_groups: tl.tensor,
    num_chunks: tl.tensor,
    unit: tl.tensor,
    halvings: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Finds each chunk's group by bisection: the last one that starts at or before it."""
    chunk = tl.program_id(0) * size + tl.arange(0, size)
    group = tl.zeros((size,), tl.int32)
    for halving in range(bound(halvings)):
        further = tl.minimum(group + (1 << (halvings - 1 - halving)), num_groups - 1)
        group = tl.where(tl.load(chunk_starts + further) <= chunk, further, group)
    first = tl.load(starts + group) + (chunk - tl.load(chunk_starts + group)) * unit
    count = tl.minimum(tl.load(starts + group + 1) - first, unit)
    entries = tl.join(tl.join(group, count), tl.join(first, tl.zeros_like(first))).reshape(size, 4)
    places = chunk.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(chunks + places, tl.where((count > 0)[:, None], entries, 0), (chunk < num_chunks)[:, None])


@triton.jit
def _load_scales(
    scales: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_col: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    """[128, 4] from (first_row, first_col) on, of which `rows` x `cols` exist."""
    row, col = tl.arange(0, 128)[:, None], tl.arange(0, 4)[None, :]
    places = (first_row + row.to(tl.int64)) * row_stride + (first_col + col.to(tl.int64)) * col_stride
    return tl.load(scales + places, (row < rows) & (col < cols), 0)


@triton.jit
def _store_scales(tile: tl.tensor, fill: tl.tensor, out: tl.tensor, size: tl.tensor) -> None:
    places, good = scale_places(tl.program_id(0)), tl.load(fill) == 0
    tl.store(out + places, tl.where(good, tile, 255), places < size)


@triton.jit(do_not_specialize=["scales", "batch_stride", "row_stride", "col_stride", "rows", "cols"])
def to_blocked(
    scales: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    batch, down, across = locate(tl.cdiv(rows, 128), tl.cdiv(cols, 4))
    row, col = down * 128, across * 4
    tile = _load_scales(scales + batch * batch_stride, row_stride, col_stride, row, rows - row, col, cols - col)
    tl.store(out + scale_places(tl.program_id(0)), tile)


@triton.jit(do_not_specialize=["scales", "row_stride", "col_stride", "num_chunks", "size", "cols"])
def block_row_groups(
    scales: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    chunks: tl.tensor,
    num_chunks: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    cols: tl.tensor,
) -> None:
    chunk, _, across = locate(1, tl.cdiv(cols, 4))
    _, first, count = read_chunk(chunks, chunk, chunk < num_chunks)
    tile = _load_scales(scales, row_stride, col_stride, first, count, across * 4, cols - across * 4)
    _store_scales(tile, fill, out, size)


@triton.jit(do_not_specialize=["scales", "row_stride", "col_stride", "num_chunks", "size", "rows"])
def block_column_groups(
    scales: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    chunks: tl.tensor,
    num_chunks: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    chunk_starts: tl.tensor,
) -> None:
    """Here a chunk is up to four columns. A group's tiles run along its chunks first, then down."""
    down = tl.cdiv(rows, 128)
    place = tl.program_id(0) // down
    group, _, count = read_chunk(chunks, place, place < num_chunks)
    start = tl.load(chunk_starts + group)
    across = tl.maximum(tl.load(chunk_starts + group + 1) - start, 1)
    local = tl.program_id(0) - start * down
    _, first, count = read_chunk(chunks, start + local % across, count > 0)
    row = local // across * 128
    _store_scales(_load_scales(scales, row_stride, col_stride, row, rows - row, first, count), fill, out, size)
