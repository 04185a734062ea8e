"""The bf16 expert layer that benchmarks and recipes compare against, built from stock torch alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.activations import SWIGLU
from moe_mx.nn.experts import Experts


class _RowBias(torch.autograd.Function):
    """`bias[experts]`, with a GEMM for its gradient. Autograd's own adds thousands of rows to each, one by one."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(experts)
        ctx.count = len(bias)
        return bias[experts]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (experts,) = ctx.saved_tensors
        return (experts[:, None] == torch.arange(ctx.count, device=grad.device)).to(grad.dtype).T @ grad, None


def bf16_experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: Callable[[Tensor], Tensor] = SWIGLU,
) -> Tensor:
    """Sort, gather, two grouped GEMMs and a weighted sum. Every slot must name an expert."""
    tokens, k = top_k_index.shape
    ids, weights = torch.arange(len(gate_up), device=hidden.device), top_k_weights.bfloat16()[..., None]
    experts, slots = top_k_index.flatten().sort(stable=True)
    offs = torch.searchsorted(experts, ids, right=True, out_int32=True)
    h = F.grouped_mm(hidden.bfloat16()[slots // k], gate_up.bfloat16().mT, offs=offs)
    if gate_up_bias is not None:
        h = h + _RowBias.apply(gate_up_bias.bfloat16(), experts)
    y = F.grouped_mm(activation(h), down.bfloat16().mT, offs=offs)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(tokens * k, device=hidden.device))
    out = (y[rows].view(tokens, k, hidden.shape[1]) * weights).sum(1, dtype=y.dtype)
    if down_bias is None:
        return out
    # Each token's weight on each expert, times the biases: this touches k times fewer rows than adding them to y.
    return out + ((top_k_index[..., None] == ids) * weights).sum(1, dtype=y.dtype) @ down_bias.bfloat16()


class Bf16Experts(Experts):
    """`Experts` with the same parameters and no quantization."""

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        biases = (getattr(self, f"{self.up_name}_bias"), self.down_proj_bias) if self.has_bias else (None, None)
        weights = getattr(self, self.up_name), self.down_proj
        return bf16_experts(hidden, top_k_index, top_k_weights, *weights, *biases, activation=self.activation)
