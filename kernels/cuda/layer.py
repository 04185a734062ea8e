"""The steps of the expert layer around its GEMMs."""

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.cuda.common import TILE_THREADS, cuda_kernel, in_vectors, parts
from moe_mx.kernels.cuda.driver import Entry, launch
from moe_mx.kernels.operands import TILE, Groups, Operand, Region, Routing, SwigluGradients, aligned, ceil_div, round_up

COUNT_SLOTS = Entry("routing.cu", "count_slots", 256)
PLACE_SLOTS = Entry("routing.cu", "place_slots", 256)
COMBINE = Entry("routing.cu", "combine", 256)
SWIGLU = Entry("swiglu.cu", "swiglu", TILE_THREADS)
SWIGLU_BACKWARD = Entry("swiglu.cu", "swiglu_backward", TILE_THREADS)


@cuda_kernel("route")
def route(expert_ids: Tensor, num_experts: int) -> Routing:
    count, top_k = expert_ids.numel(), expert_ids.shape[1]
    # With no fewer slots in a segment than experts, the table is no larger than the slots.
    segment_size = max(128, round_up(num_experts, 32))
    segments = ceil_div(count, segment_size)
    table = expert_ids.new_zeros((num_experts + 1) * segments + 1, dtype=torch.int32)
    offs = table.new_empty(num_experts) if count else table.new_zeros(num_experts)
    routing = Routing(offs, table.new_empty(count), table.new_empty(count), table.new_empty(expert_ids.shape))
    template, blocks = (expert_ids.dtype,), ceil_div(segments, COUNT_SLOTS.threads // 32)
    launch(COUNT_SLOTS, template, table, blocks, expert_ids, table, count, num_experts, segment_size)
    table = table.cumsum(0, dtype=torch.int32)
    launch(PLACE_SLOTS, template, table, blocks, expert_ids, table, count, num_experts, segment_size, top_k, *routing)
    return routing


@cuda_kernel("combine")
def combine(x: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, top_k), width = rows.shape, x.shape[1]
    out = x.new_empty((tokens, width), dtype=dtype)
    template = (x.dtype, dtype, in_vectors(x), min(top_k, 4))
    launch(
        COMBINE, template, x, ceil_div(tokens * ceil_div(width, 8), COMBINE.threads), x, rows, out, tokens, top_k, width
    )
    return out


@cuda_kernel("swiglu", needs=(ops.WIDTH_OF_8,))
def swiglu(
    h: Tensor, weights: Tensor, slots: Tensor, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand:
    width = h.shape[1] // 2
    out = Operand.empty_rowwise(groups, width, region)
    blocks = groups.num_chunks * ceil_div(width, TILE)
    inputs = (aligned(h), weights, slots, groups.chunks)
    launch(SWIGLU, (h.dtype, region), h, blocks, *inputs, *parts(out), width, int(rounding == "rceil"))
    return out


@cuda_kernel("swiglu_backward", needs=(ops.WIDTH_OF_8,))
def swiglu_backward(
    grad: Tensor,
    h: Tensor,
    weights: Tensor,
    slots: Tensor,
    groups: Groups,
    regions: tuple[Region | None, Region | None, Region | None],
    rounding: str,
    backend: str,
) -> SwigluGradients:
    rows, width = grad.shape
    rowwise = Operand.empty_rowwise(groups, 2 * width, regions[0]) if regions[0] else None
    colwise = Operand.empty_colwise(groups, 2 * width, regions[1]) if regions[1] else None
    activation = Operand.empty_colwise(groups, width, regions[2]) if regions[2] else None
    partial_dweights = weights.new_zeros((ceil_div(width, TILE), rows))
    paired = width % TILE == 0
    launch(
        SWIGLU_BACKWARD,
        (h.dtype, paired, *regions),
        h,
        groups.num_chunks * ceil_div(width if paired else 2 * width, TILE),
        *(aligned(grad), aligned(h), weights, slots, groups.chunks),
        *(*parts(rowwise), *parts(colwise), *parts(activation), partial_dweights),
        *(rows, width, int(rounding == "rceil")),
    )
    return SwigluGradients(rowwise, colwise, activation, partial_dweights.sum(0))
