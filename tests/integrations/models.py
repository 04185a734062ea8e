"""Tiny transformers models, and ways to tell how they ran."""

import torch

import moe_mx
from tests.integrations.families import VOCABULARY, tiny_model

EXPERTS = ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


def model_of(family="mixtral", **overrides):
    return tiny_model(family, num_hidden_layers=2, **overrides)


def batch(device="cpu"):
    return torch.randint(1, VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits(model):
    return model(batch(model.device), use_cache=False).logits


def gradients(model):
    model.zero_grad()
    tokens = batch(model.device)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def ops_run(work):
    """The names of the kernel operations that `work()` runs."""
    moe_mx.kernels_used(reset=True)
    work()
    return {choice.request.op for choice in moe_mx.kernels_used()}


def quantized_layers(model):
    """For each decoder layer, whether a forward pass runs an MXFP8 GEMM in it."""
    seen = []

    def record(*_):
        seen.append(
            any(choice.request.op in ("grouped_gemm", "weights_gemm") for choice in moe_mx.kernels_used(reset=True))
        )

    hooks = [layer.register_forward_hook(record) for layer in model.model.layers]
    moe_mx.kernels_used(reset=True)
    logits(model)
    for hook in hooks:
        hook.remove()
    return seen
