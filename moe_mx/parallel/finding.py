"""Finds the routed experts of a model."""

import torch
from torch import nn

from moe_mx.functional.mlp import MLP
from moe_mx.nn.experts import Experts
from moe_mx.nn.moe import MoE
from moe_mx.nn.reading import mlp_of


@torch.no_grad()
def described_mlp(module: nn.Module) -> MLP | None:
    """`mlp_of` for a look at shapes and settings. It needs no `main_grad`."""
    return mlp_of(module)


def routed_experts(model: nn.Module) -> dict[str, nn.Module]:
    """By name: ours, those that an integration can read, and those of transformers, converted or not."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"module is a {type(model).__name__}, but must be a torch.nn.Module")
    shared = {
        inner for m in model.modules() if isinstance(m, MoE) and m.shared_expert for inner in m.shared_expert.modules()
    }
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Experts) or "has_gate" in vars(module) or described_mlp(module) is not None
        if module not in shared
    }
