"""The grouped GEMMs on weights as they are stored. docs/gemms.md says which suits what."""

import torch
from torch import Tensor

from moe_mx.kernels import costs, ops
from moe_mx.kernels.cuda import gemm, tiling
from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.driver import Entry, TensorMap, launch
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, Region, StoredWeights, ceil_div
from moe_mx.kernels.registry import SHARED

CONVERTING_GEMM = Entry("converting.cu", "converting_gemm", gemm.GEMM.threads, gemm.GEMM.shared_bytes)
QUANTIZING_GEMM = Entry("quantizing.cu", "quantizing_gemm", gemm.GEMM.threads, gemm.GEMM.shared_bytes)
CLEAR = Entry("gemm_setup.cu", "clear", 256)
PLACE_SCALES = Entry("gemm_setup.cu", "place_scales", 256)

NEEDS = (SHARED, costs.ADDRESSABLE)


def _source(w: StoredWeights) -> tuple[bool, TensorMap, tuple[int, ...]]:
    """Whether the weights are transposed, their map, and the strides of their scales."""
    transposed = costs.is_transposed(w.values)
    values = gemm.Factor(w.values.mT if transposed else w.values)
    return transposed, values.tensor_map(TILE), (0, 0, 0) if w.scales is None else w.scales.stride()


def _placed(scales: Tensor) -> Tensor:
    """Tile scales in the layout of an operand, of which the GEMM reads one byte a tile."""
    out, count = scales.new_empty((*scales.shape, TILE_SCALES)), scales.numel()
    blocks = ceil_div(count, PLACE_SCALES.threads)
    launch(PLACE_SCALES, (), out, blocks, scales, *scales.stride(), out, count, *scales.shape[1:])
    return out


@cuda_kernel("weights_gemm", name="cuda.weights_gemm_float_scales", needs=(*NEEDS, ops.FLOAT_SCALES))
@cuda_kernel("weights_gemm", priority=21, needs=(*NEEDS, ops.POWERS_OF_TWO, costs.FEW_ROWS))
def weights_gemm(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """Converts the weights on their way to the tensor cores, once for each pass over an expert's rows."""
    if not out.numel():
        return
    (m, n), count, x = out.shape, groups.num_groups, gemm.scaled(a)
    transposed, weights, scale_strides = _source(w)
    in_floats = w.scales is not None and w.scales.dtype == torch.float32
    slabs, blocks = tiling.choose_passes(count, m, n, tiling.usable_multiprocessors(out.device))
    launch(
        CONVERTING_GEMM,
        (w.values.dtype, transposed, out.dtype),
        out,
        blocks,
        *(x.tensor_map(tiling.SLAB), weights, gemm.map_of_rows(out, 32), x.scales),
        *((None, w.scales) if in_floats else (w.scales, None)),
        *scale_strides,
        *(groups.starts, groups.chunk_starts, groups.fill, groups.tickets, bias, out),
        *(count, m, n, a.codes.shape[1] // TILE, slabs, int(rounding == "rceil")),
    )


@cuda_kernel("weights_gemm", needs=(*NEEDS, ops.POWERS_OF_TWO))
def weights_gemm_once(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """Converts each weight once, into a temporary operand, while it multiplies the ones before."""
    if not out.numel():
        return
    if w.scales is not None and costs.is_ready(w):
        gemm.multiply(gemm.scaled(a), gemm.Factor(w.values, _placed(w.scales)), groups, bias, out, False)
        return
    (m, n), count, x = out.shape, groups.num_groups, gemm.scaled(a)
    transposed, weights, scale_strides = _source(w)
    b = Operand.empty(count, n, w.values.shape[2], Region.TILE, out.device)
    halves, steps = 2 * count * ceil_div(n, 2 * TILE), a.codes.shape[1] // TILE
    flags, blocks = groups.tickets.new_empty(halves), tiling.usable_multiprocessors(out.device) // 2 * 2
    band = tiling.band_of(n, 2)
    launch(CLEAR, (), out, ceil_div(halves, CLEAR.threads), flags, halves)
    launch(
        QUANTIZING_GEMM,
        (w.values.dtype, transposed, out.dtype),
        out,
        blocks,
        *(x.tensor_map(TILE), weights, gemm.Factor(b.codes).tensor_map(TILE), gemm.map_of_rows(out, 16)),
        *(x.scales, b.scales, flags, w.scales, *scale_strides),
        *(groups.starts, groups.chunk_starts, groups.chunks, groups.fill, groups.tickets, bias, out),
        *(count, m, n, steps, band, tiling.lead_of(steps, blocks, band), int(rounding == "rceil")),
    )
