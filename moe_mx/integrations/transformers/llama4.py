"""Llama 4 in transformers, which never calls the experts interface.

Its own block sends every token to every expert, scaled by a score that is zero for all but the chosen ones. A gated
expert without biases maps zero to zero, so the converted block sends each token to its chosen experts only.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from moe_mx.config import Config
from moe_mx.integrations.converter import Converter, class_obstacle, dtype_obstacle, set_class
from moe_mx.integrations.transformers.experts import describe_experts, experts_forward
from moe_mx.integrations.watching import note_call


class ConvertedLlama4Experts(Llama4TextExperts):
    has_gate, has_bias = True, False
    moe_mx_transposed = True  # `is_transposed` would make PEFT shape its adapters unlike the unconverted model's
    _apply_gate = _default_apply_gate
    forward = experts_forward


class ConvertedLlama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        note_call(self)
        hidden = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(hidden)
        scores, index = scores.topk(self.top_k, dim=1)
        # The score scales an expert's input, not its output, so each slot is a token of its own with weight 1.
        slots = (hidden[:, None] * scores[..., None]).flatten(0, 1)
        index = index.reshape(-1, 1)
        routed = self.experts(slots, index, torch.ones_like(index, dtype=torch.float32))
        if self.top_k > 1:
            routed = routed.unflatten(0, (-1, self.top_k)).sum(1)
        shared = self.shared_expert(hidden)
        return shared + routed.to(shared.dtype), logits


def _experts(block: Any) -> Any:
    """The module with the weights, under whatever wraps it (PEFT does, once for each adapted parameter)."""
    return next((module for module in block.experts.modules() if isinstance(module, Llama4TextExperts)), block.experts)


def _class_obstacle(block: nn.Module) -> str | None:
    experts = _experts(block)
    if not isinstance(experts, Llama4TextExperts):
        return f"its experts have been replaced by {type(experts).__name__}"
    of_experts = class_obstacle(experts, Llama4TextExperts, ConvertedLlama4Experts)
    return of_experts or class_obstacle(block, Llama4TextMoe, ConvertedLlama4Moe)


class Llama4Converter(Converter):
    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, Llama4TextMoe)

    def obstacle(self, module: nn.Module) -> str | None:
        return _class_obstacle(module) or dtype_obstacle(_experts(module))

    def revert_obstacle(self, module: nn.Module) -> str | None:
        return _class_obstacle(module) if isinstance(module, ConvertedLlama4Moe) else None

    def describe(self, module: nn.Module) -> str:
        return describe_experts(_experts(module))

    def apply(self, module: nn.Module, config: Config) -> None:
        set_class(module, ConvertedLlama4Moe)
        set_class(_experts(module), ConvertedLlama4Experts)
        _experts(module).moe_mx_config = config

    def revert(self, module: nn.Module) -> bool:
        if not isinstance(module, ConvertedLlama4Moe):
            return False
        set_class(module, Llama4TextMoe)
        set_class(_experts(module), Llama4TextExperts)
        del _experts(module).moe_mx_config
        return True
