"""The bf16 expert layer that benchmarks and recipes compare against, built from stock torch alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.activations import SWIGLU
from moe_mx.nn.experts import Experts


def bf16_experts(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Sort, gather, two grouped GEMMs and a weighted sum. Every slot must name an expert."""
    tokens, k = top_k_index.shape
    experts, slots = top_k_index.flatten().sort(stable=True)
    offs = torch.searchsorted(experts, torch.arange(len(gate_up), device=hidden.device), right=True, out_int32=True)
    h = F.grouped_mm(hidden.bfloat16()[slots // k], gate_up.bfloat16().mT, offs=offs)
    y = F.grouped_mm(SWIGLU(h), down.bfloat16().mT, offs=offs)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(tokens * k, device=hidden.device))
    return (y[rows].view(tokens, k, hidden.shape[1]) * top_k_weights.bfloat16()[..., None]).sum(1, dtype=y.dtype)


class Bf16Experts(Experts):
    """`Experts` with the same parameters and no quantization."""

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return bf16_experts(hidden, top_k_index, top_k_weights, self.gate_up_proj, self.down_proj)
