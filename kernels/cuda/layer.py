"""Sorting slots by expert, and summing rows back into tokens and slots."""

import torch
from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel, in_vectors
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import Counted, Groups, Routing, RowWeights, ceil_div, round_up

COUNT_SLOTS = Entry("layer/routing.cu", "count_slots", 256)
SUM_ROWS = Entry("layer/routing.cu", "sum_rows", 256)
PLACE_SLOTS = Entry("layer/routing.cu", "place_slots", 256)
SORT_FEW_SLOTS = Entry("layer/routing.cu", "sort_few_slots", 1024)
COMBINE = Entry("layer/routing.cu", "combine", 256)
SUM_BY_SLOT = Entry("layer/routing.cu", "sum_by_slot", 256)
CAST_WEIGHTS = Entry("layer/routing.cu", "cast_weights", 256)


@cuda_kernel("route")
def route(expert_ids: Tensor, num_experts: int) -> Routing:
    count, top_k = expert_ids.numel(), expert_ids.shape[1]
    # With no fewer slots in a segment than experts, the table is no larger than the slots.
    segment_size = max(128, round_up(num_experts, 32))
    segments = ceil_div(count, segment_size)
    table = expert_ids.new_empty((num_experts + 1, segments), dtype=torch.int32)
    first_rows = table.new_empty(num_experts + 1)
    routing = Routing(
        table.new_empty(num_experts), table.new_empty(count), table.new_empty(count), table.new_empty(expert_ids.shape)
    )
    template, blocks = (expert_ids.dtype,), max(1, ceil_div(segments, COUNT_SLOTS.threads // 32))
    sizes = dict(slots=Counted(count), experts=num_experts, segments=segments, segment_size=segment_size, top_k=top_k)
    fields = dict(ids=expert_ids, table=table, first_rows=first_rows, out=routing, **sizes)
    if segments <= SORT_FEW_SLOTS.threads // 32 and num_experts < SORT_FEW_SLOTS.threads:
        launch(SORT_FEW_SLOTS, template, table, 1, **fields)
        return routing
    launch(COUNT_SLOTS, template, table, blocks, **fields)
    launch(SUM_ROWS, (), table, num_experts + 1, table=table, totals=first_rows, length=segments)
    launch(SUM_ROWS, (), table, 1, table=first_rows, totals=None, length=num_experts + 1)
    launch(PLACE_SLOTS, template, table, blocks, **fields)
    return routing


@cuda_kernel("combine")
def combine(x: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, top_k), width = rows.shape, x.shape[1]
    out = x.new_empty((tokens, width), dtype=dtype)
    template = (x.dtype, dtype, in_vectors(x), min(top_k, 4))
    blocks = ceil_div(tokens * ceil_div(width, 8), COMBINE.threads)
    launch(COMBINE, template, x, blocks, x=x, slot_rows=rows, out=out, tokens=Counted(tokens), top_k=top_k, width=width)
    return out


@cuda_kernel("cast_weights")
def cast_weights(x: Tensor, dtype: torch.dtype) -> Tensor:
    out, count = x.new_empty(x.shape, dtype=dtype), Counted(x.numel())
    launch(CAST_WEIGHTS, (x.dtype, dtype), x, ceil_div(count, CAST_WEIGHTS.threads), x=x, out=out, count=count)
    return out


def sum_by_slot(partial: Tensor, base: Tensor | None, weights: RowWeights, groups: Groups) -> Tensor:
    """The routing weights' gradient, from `partial` [parts, rows] and, if given, an earlier gradient."""
    parts, rows = partial.shape
    count = Counted(rows if weights.slots is None else len(weights.slots))
    out, blocks = partial.new_empty(count), ceil_div(count, SUM_BY_SLOT.threads)
    launch(
        SUM_BY_SLOT, (), out, blocks,
        partial=partial, base=base, slots=weights.slots, groups=groups, out=out, parts=parts, rows=rows, count=count,
    )  # fmt: skip
    return out
