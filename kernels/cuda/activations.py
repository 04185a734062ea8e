"""The activation between the expert layer's GEMMs, its derivative, and the second projection's bias."""

from enum import Enum

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.activations import FUNCTIONS, Activation
from moe_mx.kernels.cuda.common import TILE_THREADS, cuda_kernel, in_vectors
from moe_mx.kernels.cuda.groups import group_sums
from moe_mx.kernels.cuda.layer import sum_by_slot
from moe_mx.kernels.cuda.quantize import bands
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import (
    TILE,
    ActivationGradients,
    Groups,
    Operand,
    Region,
    RowWeights,
    Tokens,
    aligned,
    ceil_div,
)

ACTIVATE = Entry("layer/activate.cu", "activate", TILE_THREADS)
ACTIVATE_BACKWARD = Entry("layer/activate.cu", "activate_backward", TILE_THREADS)
ADD_BIAS = Entry("layer/bias.cu", "add_bias", TILE_THREADS)
BIAS_GRADIENTS = Entry("layer/bias.cu", "bias_gradients", TILE_THREADS)

# As in csrc/common/activation.cuh.
Function = Enum("Function", [name.upper() for name in FUNCTIONS])  # type: ignore[misc]
Gating = Enum("Gating", "NONE HALVES INTERLEAVED")


def _template(activation: Activation) -> tuple[Enum, Enum, bool]:
    return Function[activation.function.upper()], Gating[activation.gating.upper()], not activation.plain


def _sum_chunks(partial_sums: Tensor, groups: Groups) -> Tensor:
    return group_sums(partial_sums, groups._replace(starts=groups.chunk_starts))


@cuda_kernel("activate", needs=(ops.WIDTH_OF_8,))
def activate(
    h: Tensor, activation: Activation, weights: RowWeights, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand:
    width = h.shape[1] // activation.parts
    out = Operand.empty_rowwise(groups, width, region)
    launch(
        ACTIVATE, (h.dtype, *_template(activation), region), h, groups.num_chunks * ceil_div(width, TILE),
        h=aligned(h), weights=weights, chunks=groups.chunks, out=out, shape=activation.shape, width=width,
        rceil=rounding == "rceil",
    )  # fmt: skip
    return out


@cuda_kernel("activate_backward", needs=(ops.WIDTH_OF_8,))
def activate_backward(
    grad: Tensor,
    h: Tensor,
    activation: Activation,
    weights: RowWeights,
    groups: Groups,
    regions: tuple[Region | None, Region | None, Region | None],
    sums: bool,
    rounding: str,
    backend: str,
) -> ActivationGradients:
    (rows, width), h_width = grad.shape, h.shape[1]
    rowwise = Operand.empty_rowwise(groups, h_width, regions[0]) if regions[0] else None
    colwise = Operand.empty_colwise(groups, h_width, regions[1]) if regions[1] else None
    activated = Operand.empty_colwise(groups, width, regions[2]) if regions[2] else None
    partial_dweights = None if weights.values is None else weights.values.new_empty((ceil_div(width, TILE), rows))
    partial_sums = h.new_empty((groups.num_chunks, h_width), dtype=torch.float32) if sums else None
    whole_tiles = activation.gating != "halves" or width % TILE == 0
    launch(
        ACTIVATE_BACKWARD, (h.dtype, *_template(activation), whole_tiles, *regions, sums), h,
        groups.num_chunks * ceil_div(width if whole_tiles else h_width, TILE),
        grad=aligned(grad), h=aligned(h), weights=weights, chunks=groups.chunks, rowwise=rowwise, colwise=colwise,
        activated=activated, partial_dweights=partial_dweights, partial_sums=partial_sums, shape=activation.shape,
        rows=rows, width=width, rceil=rounding == "rceil",
    )  # fmt: skip
    dweights = None if partial_dweights is None else sum_by_slot(partial_dweights, None, weights, groups)
    dh_sums = None if partial_sums is None else _sum_chunks(partial_sums, groups)
    return ActivationGradients(rowwise, colwise, activated, dweights, dh_sums)


@cuda_kernel("add_bias")
def add_bias(out: Tensor, bias: Tensor, weights: RowWeights, groups: Groups) -> None:
    width = out.shape[1]
    template, blocks = (out.dtype, in_vectors(out) and in_vectors(bias)), groups.num_chunks * ceil_div(width, TILE)
    launch(ADD_BIAS, template, out, blocks, out=out, bias=bias, weights=weights, chunks=groups.chunks, width=width)


@cuda_kernel("bias_gradients")
def bias_gradients(
    dy: Tokens, bias: Tensor, weights: RowWeights, groups: Groups, dweights: Tensor | None, backend: str
) -> tuple[Tensor, Tensor | None]:
    values, width = dy.values, bias.shape[1]
    partial_dweights = None if dweights is None else bias.new_empty((ceil_div(width, TILE), groups.rows))
    partial_sums = bias.new_empty((groups.num_chunks, width))
    grid, band = bands(dy, groups)
    launch(
        BIAS_GRADIENTS, (values.dtype, in_vectors(values) and in_vectors(bias)), values, grid,
        dy=dy, strides=values.stride(), bias=bias, weights=weights, chunks=groups.chunks,
        partial_dweights=partial_dweights, partial_sums=partial_sums, rows=groups.rows, width=width, band=band,
    )  # fmt: skip
    total = None if partial_dweights is None else sum_by_slot(partial_dweights, dweights, weights, groups)
    return _sum_chunks(partial_sums, groups), total
