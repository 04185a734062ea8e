"""Products with weights as they are stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, Region, RowWeights, StoredWeights, ceil_div
from moe_mx.kernels.reference.gemm import multiply_chunks
from moe_mx.kernels.registry import GLUE, MXFP4, register


@register("weights_gemm", "torch", 0, needs=(ops.POWERS_OF_TWO,), tags=("deterministic", GLUE), replayable=True)
def weights_gemm(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """Writes the weights out as an operand, and multiplies that."""
    region = Region.BLOCK if a.region is Region.BLOCK else Region.TILE
    if w.scales is None:
        b = ops.quantize_weights(w.values, region, rounding, backend)
    else:
        # Every row and block of a tile has the tile's scale, in the blocked layout as in any other.
        b = Operand.of_codes(w.values, w.scales[..., None].expand(-1, -1, -1, TILE_SCALES).contiguous(), region)
    ops.grouped_gemm(a, b, groups, bias, out, backend)


@register("weights_gemm", "torch", 0, needs=(ops.FLOAT_SCALES,))
def weights_gemm_float_scales(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    assert w.scales is not None
    _, rows, depth = w.values.shape
    scales = w.scales.repeat_interleave(TILE, 1).repeat_interleave(TILE, 2)[:, :rows, :depth]
    values = w.values.view(torch.float8_e4m3fn).float() * scales
    multiply_chunks(a, F.pad(values, (0, -depth % TILE)), groups, bias, out)


@register("weights_gemm", "torch", 0, needs=(MXFP4,), tags=("deterministic", GLUE), replayable=True)
def weights_gemm_widened(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """Writes the experts that have rows out as e4m3, and multiplies that."""
    codes, scales, _ = w.transposed() if w.packed == 1 else w
    assert scales is not None
    experts, rows, size = codes.shape
    tiles = experts, ceil_div(rows, TILE), ceil_div(2 * size, TILE)
    wide = StoredWeights(codes.new_empty((experts, rows, 2 * size)), codes.new_empty(tiles))
    ops.widen(codes.contiguous(), scales.contiguous(), groups, wide, backend)
    if w.packed == 1:  # the last byte of an odd width holds one code
        wide = wide._replace(values=wide.values[..., : out.shape[1]]).transposed()
    ops.weights_gemm(a, wide, rounding, groups, bias, out, backend)


@register("activated_gemm", "torch", 0, tags=("deterministic", GLUE), replayable=True)
def activated_gemm(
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
    ops.weights_gemm(a, w, rounding, groups, bias, out, backend)
    return ops.activate(out, activation, weights, groups, a.region, rounding, backend)
