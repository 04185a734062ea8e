"""Sorting tokens by expert and summing them back, with gradients that have a fixed order of summation."""

from typing import Any

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Routing
from moe_mx.library import define


def _route(top_k_index: Tensor, num_experts: int, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    checks.check_expert_ids(top_k_index, num_experts)
    offs, slots, tokens, rows = ops.route(top_k_index.contiguous(), num_experts, backend)
    return offs, slots, tokens, rows


def _route_fake(top_k_index: Tensor, num_experts: int, backend: str) -> tuple[Tensor, ...]:
    shapes = (num_experts,), (top_k_index.numel(),), (top_k_index.numel(),), top_k_index.shape
    return tuple(top_k_index.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _combine(x: Tensor, rows: Tensor, backend: str) -> Tensor:
    return ops.combine(x.contiguous(), rows.contiguous(), x.dtype, backend)


def _combine_fake(x: Tensor, rows: Tensor, backend: str) -> Tensor:
    return x.new_empty((rows.shape[0], x.shape[1]))


route_op = define("_route", _route, _route_fake)
combine_op = define("_combine", _combine, _combine_fake)


def route(top_k_index: Tensor, num_experts: int, backend: str) -> Routing:
    return Routing(*route_op(top_k_index, num_experts, backend))


class Gather(torch.autograd.Function):
    """[tokens, width] -> [rows, width], by `Routing.tokens`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.backend = backend
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return combine_op(grad, ctx.saved_tensors[0], ctx.backend), None, None, None


class Combine(torch.autograd.Function):
    """[rows, width] -> [tokens, width]. Rows of no expert get their token's gradient, for the caller to ignore."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(tokens)
        return combine_op(x, rows, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.saved_tensors[0]), None, None, None
