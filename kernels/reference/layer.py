"""Sorting slots by expert, summing them back, and the weighted bias. As glue, they serve any back end."""

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.operands import BAD_SLOT, UNUSED_SLOT, Groups, Routing, RowWeights, Tokens
from moe_mx.kernels.reference.groups import in_use
from moe_mx.kernels.reference.quantize import rows_of
from moe_mx.kernels.registry import GLUE, register

TAGS = ("deterministic", GLUE)


@register("route", "torch", 0, tags=TAGS)
def route(expert_ids: Tensor, num_experts: int) -> Routing:
    ids = expert_ids.flatten().long()
    bad = (ids < 0) | (ids > num_experts)
    experts, slots = ids.masked_fill(bad, num_experts).sort(stable=True)
    offs = torch.searchsorted(experts, torch.arange(num_experts, device=ids.device), right=True, out_int32=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(ids), device=ids.device))
    rows = rows.masked_fill(ids == num_experts, UNUSED_SLOT).masked_fill(bad, BAD_SLOT)
    return Routing(offs, slots.int(), (slots // expert_ids.shape[1]).int(), rows.int().view(expert_ids.shape))


@register("combine", "torch", 0, tags=TAGS)
def combine(x: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    total = x.new_zeros((len(rows), x.shape[1]), dtype=torch.float32)
    for row in rows.T:
        total += x[row.clamp(min=0)].masked_fill_((row < 0)[:, None], 0)
    return total.masked_fill_((rows == BAD_SLOT).any(1, keepdim=True), torch.nan).to(dtype)


@register("cast_weights", "torch", 0, tags=TAGS)
def cast_weights(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def by_slot(terms: Tensor, weights: RowWeights, groups: Groups) -> Tensor:
    """Each row's sum of `terms` [rows, width] in the place of its weight, and 0 for a row of no group."""
    sums = torch.where(in_use(groups)[:, 0], terms.sum(1), 0)
    if weights.slots is None:
        return sums
    return sums.new_zeros(len(weights.slots)).scatter_(0, weights.slots[: len(sums)].long(), sums)


def _of_each_row(bias: Tensor, groups: Groups) -> Tensor:
    rows = torch.arange(groups.rows, device=bias.device, dtype=torch.int32)
    return bias[torch.searchsorted(groups.starts[1:-1], rows, right=True)]


@register("add_bias", "torch", 0, tags=TAGS)
def add_bias(out: Tensor, bias: Tensor, weights: RowWeights, groups: Groups) -> None:
    out += _of_each_row(bias, groups).mul_(weights.by_row(out)).masked_fill_(~in_use(groups), 0)


@register("bias_gradients", "torch", 0, tags=TAGS)
def bias_gradients(
    dy: Tokens, bias: Tensor, weights: RowWeights, groups: Groups, dweights: Tensor | None, backend: str
) -> tuple[Tensor, Tensor | None]:
    rows = rows_of(dy)
    dbias = ops.group_sums(rows * weights.by_row(rows), groups, backend)
    return dbias, None if dweights is None else dweights + by_slot(
        _of_each_row(bias, groups).mul_(rows), weights, groups
    )
