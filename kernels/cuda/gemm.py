"""The grouped GEMMs. Shared scales run on the FP8 tensor cores; strict ones are first expanded to bf16."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from moe_mx.kernels.cuda import tiling
from moe_mx.kernels.cuda.common import TILE_THREADS, cuda_kernel, in_vectors
from moe_mx.kernels.cuda.runtime.driver import Entry, TensorMap, launch
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, aligned, ceil_div, round_up
from moe_mx.kernels.registry import SHARED

GEMM = Entry("gemm/gemm.cu", "gemm", 384, 227 * 1024)
EXPAND = Entry("gemm/bf16_operands.cu", "expand", TILE_THREADS, sweeps=True)
TRANSPOSE_CHUNKS = Entry("gemm/bf16_operands.cu", "transpose_chunks", TILE_THREADS)

PIECE_ROWS = 64  # as in csrc/gemm/store.cuh


class Store(Enum):
    """As in csrc/gemm/store.cuh."""

    ROWS = auto()
    COLUMNS = auto()
    STRIDED = auto()


class Factor(NamedTuple):
    """One side of a product: codes with their scales, or floats without. Its rows are contiguous and aligned."""

    values: Tensor
    scales: Tensor | None = None

    def tensor_map(self, box_rows: int) -> TensorMap:
        """In bytes. The stride of a dimension of one may be anything, so it is not used."""
        *batches, rows, depth = self.values.shape
        size, batch = self.values.element_size(), batches[0] if batches else 1
        pitch = self.values.stride(-2) * size if rows > 1 else round_up(depth * size, 16)
        strides = (pitch, self.values.stride(0) * size if batch > 1 else pitch * rows)
        return TensorMap(self.values.data_ptr(), torch.uint8, (depth * size, rows, batch), strides, (128, box_rows))

    def map_of_windows(self) -> TensorMap:
        """Of one matrix, as every run of 128 of its rows. A shorter matrix is its only window."""
        whole = self.tensor_map(TILE)
        (depth, rows, _), (pitch, _) = whole.sizes, whole.byte_strides
        height = min(rows, TILE)
        return whole._replace(sizes=(depth, height, rows - height + 1), byte_strides=(pitch, pitch))


def map_of_rows(out: Tensor, box_rows: int) -> TensorMap:
    """Of a contiguous matrix, in boxes 128 bytes wide."""
    (m, n), size = out.shape, out.element_size()
    return TensorMap(out.data_ptr(), out.dtype, (n, m, 1), (n * size, m * n * size), (128 // size, box_rows))


def _in_sixteens(first: int, second: int) -> bool:
    return first > 0 and second > 0 and first % 16 == second % 16 == 0


def _result_map(out: Tensor, strides: tuple[int, ...], accumulate: bool) -> tuple[Store, TensorMap]:
    *batches, m, n = out.shape
    batch, size, address = batches[0] if batches else 1, out.element_size(), out.data_ptr()
    batch_bytes, row_bytes, column_bytes = (stride * size for stride in strides)
    if _in_sixteens(address, batch_bytes) and (size == 4 or not accumulate):
        if column_bytes == size and _in_sixteens(row_bytes, n * size):
            return Store.ROWS, TensorMap(
                address, out.dtype, (n, m, batch), (row_bytes, batch_bytes), (128 // size, PIECE_ROWS)
            )
        if batches and row_bytes == size == 2 and _in_sixteens(column_bytes, m * size):
            return Store.COLUMNS, TensorMap(
                address, out.dtype, (m, n, batch), (column_bytes, batch_bytes), (PIECE_ROWS, 64)
            )
    return Store.STRIDED, TensorMap(0, out.dtype, (0, 0, 0), (0, 0), (0, 0))


def multiply(a: Factor, b: Factor, groups: Groups, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    """A 3D `out` makes it wgrad."""
    if not out.numel():
        return
    wgrad, (m, n), count = out.ndim == 3, out.shape[-2:], groups.num_groups
    steps = a.values.shape[-1] * a.values.element_size() // 128
    chunks = tiling.likely_chunks(groups)
    work = (count, ceil_div(m, TILE), n, ceil_div(chunks * steps, count)) if wgrad else (1, chunks, n, steps)
    halves, band, blocks = tiling.choose(*work, tiling.usable_multiprocessors(out.device))
    strides = out.stride() if wgrad else (m * n, n, 1)
    store, result = _result_map(out, strides, accumulate)
    launch(
        GEMM, (wgrad, a.scales is not None, halves, out.dtype, store, accumulate), out, blocks,
        a=a.tensor_map(TILE) if wgrad else a.map_of_windows(), b=b.tensor_map(halves * TILE // 2), out_map=result,
        a_scales=a.scales, b_scales=b.scales, groups=groups, bias=bias, out=out, strides=strides, m=m, n=n, steps=steps,
        band=band,
    )  # fmt: skip


def scaled(operand: Operand) -> Factor:
    return Factor(aligned(operand.codes), aligned(operand.scales))


def _expanded(operand: Operand, chunks: Tensor | None = None) -> Factor:
    """`chunks` goes with rowwise tokens."""
    codes, scales = aligned(operand.codes), aligned(operand.scales)
    out = torch.empty_like(codes, dtype=torch.bfloat16)
    if out.numel():
        (rows, depth), tiles = codes.shape[-2:], scales.numel() // TILE_SCALES
        launch(
            EXPAND, (), out, tiles, codes=codes, scales=scales, chunks=chunks, out=out, rows=rows, steps=depth // TILE
        )
    return Factor(out)


def _transposed(x: Tensor, groups: Groups, terms: int, low_terms: int) -> Factor:
    width = x.shape[1]
    out = x.new_empty((groups.num_chunks, width, terms * TILE), dtype=torch.bfloat16)
    template, blocks = (x.dtype, in_vectors(x)), groups.num_chunks * ceil_div(width, TILE)
    launch(
        TRANSPOSE_CHUNKS, template, x, blocks,
        x=x, strides=x.stride(), chunks=groups.chunks, out=out, width=width, terms=terms, low_terms=low_terms,
    )  # fmt: skip
    return Factor(out)


@cuda_kernel("grouped_gemm", priority=21, formats=("e4m3",), needs=(SHARED,))
def grouped_gemm(a: Operand, b: Operand, groups: Groups, bias: Tensor | None, out: Tensor) -> None:
    multiply(scaled(a), scaled(b), groups, bias, out, False)


@cuda_kernel("grouped_gemm", formats=("e4m3",))
def grouped_gemm_via_bf16(a: Operand, b: Operand, groups: Groups, bias: Tensor | None, out: Tensor) -> None:
    multiply(_expanded(a, groups.chunks), _expanded(b), groups, bias, out, False)


@cuda_kernel("grouped_wgrad", priority=21, formats=("e4m3",), needs=(SHARED,))
def grouped_wgrad(a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: bool) -> None:
    multiply(scaled(a), scaled(b), groups, None, out, accumulate)


@cuda_kernel("grouped_wgrad", formats=("e4m3",))
def grouped_wgrad_via_bf16(a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: bool) -> None:
    multiply(_expanded(a), _expanded(b), groups, None, out, accumulate)


@cuda_kernel("unquantized_wgrad")
def unquantized_wgrad(a: Tensor, b: Tensor, groups: Groups, out: Tensor, accumulate: bool) -> None:
    """fp16 and fp32 values are split in two bf16 parts, which keep 16 bits of them."""
    terms = 1 if a.dtype == b.dtype == torch.bfloat16 else 3
    multiply(_transposed(a, groups, terms, 0b100), _transposed(b, groups, terms, 0b010), groups, None, out, accumulate)
