"""The grouped GEMMs on weights as they are stored. docs/internals.md says which suits what."""

import torch
from torch import Tensor

from moe_mx.kernels import costs, ops
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.cuda import gemm, tiling
from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.runtime.driver import Entry, TensorMap, launch
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, Region, RowWeights, StoredWeights, ceil_div
from moe_mx.kernels.reference.weights import activated_gemm, weights_gemm_widened
from moe_mx.kernels.registry import GLUE, MXFP4, SHARED

CONVERTING_GEMM = Entry("gemm/converting.cu", "converting_gemm", gemm.GEMM.threads, gemm.GEMM.shared_bytes)
PANEL_GEMM = Entry("gemm/panel.cu", "panel_gemm", gemm.GEMM.threads, gemm.GEMM.shared_bytes)
SWIGLU_GEMM = PANEL_GEMM._replace(threads=gemm.GEMM.threads + 128)
CLEAR = Entry("gemm/setup.cu", "clear", 256)
DISCARD = Entry("gemm/setup.cu", "discard", 256)
PLACE_SCALES = Entry("gemm/setup.cu", "place_scales", 256)
FIND_DROPS = Entry("gemm/setup.cu", "find_drops", 256)

NEEDS = (SHARED, costs.ADDRESSABLE)
FLAGS = 3  # of a panel, as in csrc/gemm/panel.cu


def _source(w: StoredWeights) -> tuple[bool, TensorMap]:
    """Whether the weights are transposed, and their map."""
    transposed = costs.is_transposed(w.values)
    whole = gemm.Factor(w.values.mT if transposed else w.values).tensor_map(TILE)
    return transposed, whole._replace(box=(TILE // 2, TILE)) if w.packed else whole


def _tile_scales(scales: Tensor | None) -> tuple[Tensor | int | None, ...] | None:
    """`TileScales` of csrc/gemm/weights.cuh."""
    if scales is None:
        return None
    return *((None, scales) if scales.dtype == torch.float32 else (scales, None)), *scales.stride()


def _placed(scales: Tensor) -> Tensor:
    """Tile scales in the layout of an operand, of which the GEMM reads one byte a tile."""
    out, count = scales.new_empty((*scales.shape, TILE_SCALES)), scales.numel()
    blocks, (_, tiles, steps) = ceil_div(count, PLACE_SCALES.threads), scales.shape
    launch(PLACE_SCALES, (), out, blocks, stored=_tile_scales(scales), out=out, count=count, tiles=tiles, steps=steps)
    return out


def _with_drops(w: StoredWeights, groups: Groups) -> tuple[Tensor, Tensor]:
    """The scale of each tile of MXFP4, and beside it what the GEMM needs to know of the tile's blocks."""
    assert w.scales is not None
    scales = w.scales.mT if w.packed == 1 else w.scales
    experts, rows, blocks = scales.shape
    tiles = scales.new_empty((experts, ceil_div(rows, TILE), ceil_div(blocks, 4)))
    drops = scales.new_empty((*tiles.shape, TILE_SCALES))
    launch(
        FIND_DROPS, (), scales, experts * tiles.shape[1] * ceil_div(blocks, 32),
        scales=scales, strides=scales.stride(), starts=groups.starts, drops=drops, tile_scales=tiles, rows=rows,
        blocks=blocks,
    )  # fmt: skip
    return tiles.mT if w.packed == 1 else tiles, drops


@cuda_kernel(
    "weights_gemm",
    name="cuda.weights_gemm_decoding",
    priority=21,
    needs=(*NEEDS, MXFP4, costs.FEW_ROWS),
    fuses=("widen", "weights_gemm"),
)
@cuda_kernel("weights_gemm", name="cuda.weights_gemm_float_scales", needs=(*NEEDS, ops.FLOAT_SCALES))
@cuda_kernel("weights_gemm", priority=21, needs=(*NEEDS, ops.POWERS_OF_TWO, costs.FEW_ROWS))
def weights_gemm(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """Converts the weights on their way to the tensor cores, once for each pass over an expert's rows."""
    if not out.numel():
        return
    (m, n), count, x = out.shape, groups.num_groups, gemm.scaled(a)
    transposed, source = _source(w)
    scales, drops = _with_drops(w, groups) if w.packed else (w.scales, None)
    slabs, blocks = tiling.choose_passes(count, m, n, tiling.usable_multiprocessors(out.device))
    launch(
        CONVERTING_GEMM, ("e2m1" if w.packed else w.values.dtype, transposed, out.dtype), out, blocks,
        x=x.tensor_map(tiling.SLAB), w=source, out_map=gemm.map_of_rows(out, 32), x_scales=x.scales, drops=drops,
        stored=_tile_scales(scales), groups=groups, bias=bias, out=out, m=m, n=n, steps=a.codes.shape[1] // TILE,
        most_slabs=slabs, rceil=rounding == "rceil",
    )  # fmt: skip


def _multiply_once(
    a: Operand,
    w: StoredWeights,
    rounding: str,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    weights: RowWeights,
    activated: Operand | None,
) -> None:
    (m, n), count, x = out.shape, groups.num_groups, gemm.scaled(a)
    transposed, source = _source(w)
    b = Operand.empty(count, n, w.values.shape[2], Region.TILE, out.device)
    flags, steps = groups.tickets.new_empty(count * ceil_div(n, 2 * TILE) * FLAGS), a.codes.shape[1] // TILE
    blocks, band = tiling.usable_multiprocessors(out.device) // 2 * 2, tiling.band_of(n, 2)
    lead = tiling.lead_of(steps, blocks, band)
    slots, gap = tiling.slots_of(groups, n, blocks, band, lead)
    kept = tiling.kept_slots(slots, count, n * steps * TILE)
    template = w.values.dtype, transposed, out.dtype, activated is not None
    launch(CLEAR, (), out, ceil_div(len(flags), CLEAR.threads), counters=flags, count=len(flags))
    launch(
        SWIGLU_GEMM if activated else PANEL_GEMM, template, out, blocks,
        a=x.map_of_windows(), w=source, b=gemm.Factor(b.codes).tensor_map(TILE),
        out_map=gemm.map_of_rows(out, gemm.PIECE_ROWS), a_scales=x.scales, b_scales=b.scales, flags=flags,
        stored=_tile_scales(w.scales), groups=groups, bias=bias, out=out, weights=weights, activated=activated, m=m,
        n=n, steps=steps, band=band, lead=lead, shared_slots=slots, gap=gap, kept_slots=kept, rceil=rounding == "rceil",
    )  # fmt: skip
    lines = kept * n * steps  # a row has one of 128 bytes for each step
    launch(DISCARD, (), out, ceil_div(lines, DISCARD.threads), codes=b.codes, lines=lines)


@cuda_kernel("weights_gemm", needs=(*NEEDS, ops.POWERS_OF_TWO))
def weights_gemm_once(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """Converts each weight once, into a temporary operand, while it multiplies the ones before."""
    if not out.numel():
        return
    if w.scales is not None and costs.is_ready(w):
        gemm.multiply(gemm.scaled(a), gemm.Factor(w.values, _placed(w.scales)), groups, bias, out, False)
    else:
        _multiply_once(a, w, rounding, groups, bias, out, RowWeights(), None)


# Two kernels in turn are no fallback, so they are not reported as the reference.
cuda_kernel("weights_gemm", needs=(MXFP4,), tags=("deterministic", GLUE))(weights_gemm_widened)
cuda_kernel("activated_gemm", tags=("deterministic", GLUE))(activated_gemm)


@cuda_kernel(
    "activated_gemm",
    priority=21,
    needs=(*NEEDS, ops.POWERS_OF_TWO, ops.SWIGLU_IN_TILES, costs.LONG_TILES),
    fuses=("weights_gemm", "activate"),
)
def swiglu_gemm(
    a: Operand,
    w: StoredWeights,
    rounding: str,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation,
    weights: RowWeights,
    backend: str,
) -> Operand:
    """`weights_gemm_once`, with four more warps that activate each tile while the next is multiplied."""
    activated = Operand.empty_rowwise(groups, out.shape[1] // 2, a.region)
    _multiply_once(a, w, rounding, groups, bias, out, weights, activated)
    return activated
