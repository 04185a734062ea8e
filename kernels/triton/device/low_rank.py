"""The products of a low-rank path. Memory bounds all three, so each reads or writes its wide side once.

A factor is [E, rank, width], and `t` is [chunks, 128, rank]. A program takes half a chunk, and `ranks` of the rank.
"""

import triton
import triton.language as tl

from moe_mx.kernels.triton.device.portable import bound, dot, narrow, widen
from moe_mx.kernels.triton.device.rows import load_rows
from moe_mx.kernels.triton.device.tiles import locate, read_chunk, span


@triton.jit
def _load_factor(
    factor: tl.tensor, group: tl.tensor, index: tl.tensor, col: tl.tensor, rank: tl.tensor, width: tl.tensor
) -> tl.tensor:
    places = (group.to(tl.int64) * rank + index)[:, None] * width + col[None, :]
    return tl.load(factor + places, (index < rank)[:, None] & (col < width)[None, :], 0.0)


@triton.jit
def _t_places(t: tl.tensor, chunk: tl.tensor, row: tl.tensor, index: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return t + (chunk.to(tl.int64) * 128 + row)[:, None] * rank + index[None, :]


@triton.jit
def to_rank(
    x: tl.tensor,
    x_scales: tl.tensor,
    factor: tl.tensor,
    chunks: tl.tensor,
    t: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    region: tl.constexpr,
    ranks: tl.constexpr,
) -> None:
    dtype: tl.constexpr = t.dtype.element_ty
    chunk, half, part = locate(2, tl.cdiv(rank, ranks))
    group, first, count = read_chunk(chunks, chunk, True)
    row, index = half * 64 + tl.arange(0, 64), part * ranks + tl.arange(0, ranks)
    total = tl.zeros((64, ranks), tl.float32)
    for step in range(bound(tl.where(half * 64 < count, tl.cdiv(width, 128), 0))):
        tile = narrow(load_rows(x, x_scales, chunk, first, count, row, step, width, region), dtype)
        total = dot(tile, _load_factor(factor, group, index, step * 128 + tl.arange(0, 128), rank, width).T, total)
    total = tl.where((row < count)[:, None], total, 0.0)
    tl.store(_t_places(t, chunk, row, index, rank), narrow(total, dtype), (index < rank)[None, :])


@triton.jit
def from_rank(
    t: tl.tensor,
    factor: tl.tensor,
    chunks: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    ranks: tl.constexpr,
) -> None:
    chunk, half, across = locate(2, tl.cdiv(width, 128))
    group, first, count = read_chunk(chunks, chunk, True)
    if half * 64 < count:
        row, col = half * 64 + tl.arange(0, 64), across * 128 + tl.arange(0, 128)
        places = (first + row).to(tl.int64)[:, None] * width + col[None, :]
        valid = (row < count)[:, None] & (col < width)[None, :]
        before, total = tl.load(base + places, valid, 0.0), tl.zeros((64, 128), tl.float32)
        for part in range(bound(tl.cdiv(rank, ranks))):
            index = part * ranks + tl.arange(0, ranks)
            thin = tl.load(_t_places(t, chunk, row, index, rank), (index < rank)[None, :], 0.0)
            total = dot(thin, _load_factor(factor, group, index, col, rank, width), total)
        tl.store(out + places, narrow(widen(before) + total, out.dtype.element_ty), valid)


@triton.jit
def rank_wgrad(
    t: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    starts: tl.tensor,
    chunk_starts: tl.tensor,
    fill: tl.tensor,
    out: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    region: tl.constexpr,
    ranks: tl.constexpr,
) -> None:
    dtype: tl.constexpr = t.dtype.element_ty
    group, step, part = locate(tl.cdiv(width, 128), tl.cdiv(rank, ranks))
    start, end, first_chunk = tl.load(starts + group), tl.load(starts + group + 1), tl.load(chunk_starts + group)
    index, col = part * ranks + tl.arange(0, ranks), span(step, 128)
    total = tl.zeros((ranks, 128), tl.float32)
    for half in range(bound(tl.cdiv(end - start, 64))):
        chunk, first, row = first_chunk + half // 2, start + half // 2 * 128, half % 2 * 64 + tl.arange(0, 64)
        thin = tl.load(_t_places(t, chunk, row, index, rank), (index < rank)[None, :], 0.0)
        tile = load_rows(x, x_scales, chunk, first, end - first, row, step, width, region)
        total = dot(thin.T, narrow(tile, dtype), total)
    places = out + (group * rank + index)[:, None] * width + col[None, :]
    tl.store(places, narrow(total + tl.load(fill), dtype), (index < rank)[:, None] & (col < width)[None, :])
