"""The steps of the expert layer around its GEMMs. They quantize through the registry, so they serve any back end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.operands import BAD_SLOT, UNUSED_SLOT, Groups, Operand, Region, Routing, SwigluGradients, Tokens
from moe_mx.kernels.reference.groups import in_use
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


def activation(h: Tensor, row_weights: Tensor) -> Tensor:
    gate, up = h.float().chunk(2, 1)
    return (F.silu(gate) * up * row_weights[:, None]).to(h.dtype)


def h_gradient(grad: Tensor, h: Tensor, row_weights: Tensor) -> Tensor:
    gate, up = h.float().chunk(2, 1)
    weighted, sigmoid, silu = grad * row_weights[:, None], gate.sigmoid(), F.silu(gate)
    return torch.cat([weighted * up * (sigmoid + silu * (1 - sigmoid)), weighted * silu], 1).to(h.dtype)


@register("swiglu", "torch", 0, tags=TAGS)
def swiglu(
    h: Tensor, weights: Tensor, slots: Tensor, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand | None:
    return ops.quantize_tokens(Tokens(activation(h, weights[slots])), groups, region, None, rounding, backend)[0]


@register("swiglu_backward", "torch", 0, tags=TAGS)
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
    gate, up = h.float().chunk(2, 1)
    by_row = torch.where(in_use(groups), F.silu(gate) * up * grad, 0).sum(1)
    row_weights, again = weights[slots], None
    dh = Tokens(h_gradient(grad, h, row_weights))
    rowwise, colwise = ops.quantize_tokens(dh, groups, regions[0], regions[1], rounding, backend)
    if regions[2]:
        _, again = ops.quantize_tokens(Tokens(activation(h, row_weights)), groups, None, regions[2], rounding, backend)
    return SwigluGradients(rowwise, colwise, again, torch.empty_like(by_row).scatter_(0, slots.long(), by_row))
