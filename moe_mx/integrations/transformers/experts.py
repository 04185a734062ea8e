"""Experts that ask the experts interface of transformers for their forward."""

import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from moe_mx.checks import autocast_dtype
from moe_mx.config import DEFAULT, Config
from moe_mx.functional.mlp import MLP, expert_mlp, why_unfused
from moe_mx.integrations.converter import Converter, dtype_obstacle, is_transposed, runs_in_mxfp8
from moe_mx.integrations.transformers.recognition import NO_MATCH, recognise
from moe_mx.integrations.watching import note_call, wraps_ours
from moe_mx.kernels.activations import SWIGLU
from moe_mx.nn.frozen import plain_attribute
from moe_mx.nn.reading import register_reader
from moe_mx.nn.stored import config_for, weight_of

NAME = "moe_mx"
FEATURES = ("has_gate", "has_bias", "has_post_expert_norm")


def read_mlp(module: Any) -> MLP:
    note_call(module)
    # Read on every call: PEFT, FSDP and tensor parallelism each put another tensor here during forward.
    has_bias, transposed = module.has_bias, is_transposed(module)
    up = weight_of(module, "gate_up_proj" if module.has_gate else "up_proj", has_bias, transposed)
    down = weight_of(module, "down_proj", has_bias, transposed)
    if (activation := recognise(module)) is None:
        activation = module._apply_gate if module.has_gate else module.act_fn
    return MLP(up, down, activation, config_for(module, getattr(module, "moe_mx_config", DEFAULT)))


def _has_norm(module: nn.Module) -> bool:
    return plain_attribute(module, "has_post_expert_norm") or getattr(type(module), "has_post_expert_norm", False)


def _read(module: nn.Module) -> MLP | None:
    return read_mlp(module) if runs_in_mxfp8(module) and not _has_norm(module) else None


@functools.lru_cache(256)
def _unknown_flags(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.startswith("has_") and name not in FEATURES]


def _unknown_feature(module: nn.Module) -> str | None:
    """A later transformers may add a step to its experts. Leaving that out would give wrong results in silence."""
    for name in _unknown_flags(tuple(vars(module))):
        if vars(module)[name] is True:
            return f"{type(module).__name__} sets {name}, which this release of moe_mx does not implement"
    return None


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The function that transformers calls in place of an experts module's own forward."""
    if not torch.compiler.is_compiling() and (reason := _unknown_feature(self)):
        raise NotImplementedError(f"{reason}: choose another experts_implementation")
    mlp, hidden, dtype = read_mlp(self), hidden_states, hidden_states.dtype
    master = mlp.up.master
    # Some families keep their residual stream in float32 beside bfloat16 weights.
    if master is not None and master.dtype != dtype and not autocast_dtype(master):
        hidden = hidden.to(master.dtype)
    if not _has_norm(self):
        y = expert_mlp(hidden, top_k_index, top_k_weights, mlp)
        return y if y.dtype == dtype else y.to(dtype)

    # The norm comes between an expert and its routing weight, so each slot is a token of its own with weight 1.
    ids, experts = top_k_index.reshape(-1, 1), mlp.up.shape[0]
    slots = hidden[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
    y = expert_mlp(slots, ids, torch.ones_like(ids, dtype=torch.float32), mlp)
    if hasattr(self, "_apply_post_expert_norm"):
        y = self._apply_post_expert_norm(y, ids.flatten().clamp(max=experts - 1))
    else:  # transformers 5.24
        y = self.post_expert_norm(y)
    weights = top_k_weights.masked_fill(top_k_index == experts, 0)
    return (y.unflatten(0, top_k_index.shape) * weights[..., None]).sum(1).to(dtype)


ExpertsInterface.register(NAME, experts_forward)
register_reader(_read)


def describe_experts(module: Any) -> str:
    mlp, verdict = read_mlp(module), recognise(module)
    if reason := NO_MATCH if verdict is None else why_unfused(mlp):
        return f"unfused experts as two grouped GEMMs, since {reason}"
    return f"fused {'SwiGLU' if verdict == SWIGLU else verdict} experts" + " with biases" * module.has_bias


class LayerConfig:
    """One layer's view of the model's config, with an experts implementation of its own.

    All layers share the model's config, so a choice made there could not differ between them. Choosing here, and not
    by replacing `forward`, also keeps the wrappers of tensor parallelism and of device maps in the path.
    """

    def __init__(self, model_config: Any, implementation: str) -> None:
        self.model_config = model_config
        self._experts_implementation = implementation

    def __getattr__(self, name: str) -> Any:
        # copy and pickle look for special methods on an instance that has no attributes yet.
        if name == "model_config" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model_config, name)


class InterfaceConverter(Converter):
    """Modules whose class is decorated with `use_experts_implementation`."""

    def matches(self, module: nn.Module) -> bool:
        return {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()

    def obstacle(self, module: nn.Module) -> str | None:
        if reason := dtype_obstacle(module) or _unknown_feature(module):
            return reason
        if not wraps_ours(module.forward if isinstance(module.forward, MethodType) else type(module).forward):
            return "its forward has been replaced, and no longer asks transformers for an experts implementation"
        return None

    def describe(self, module: nn.Module) -> str:
        return describe_experts(module)

    def apply(self, module: nn.Module, config: Config) -> None:
        self.revert(module)
        vars(module).update(config=LayerConfig(module.config, NAME), moe_mx_config=config)

    def revert(self, module: Any) -> bool:
        if isinstance(module.config, LayerConfig):
            module.config = module.config.model_config
        return vars(module).pop("moe_mx_config", None) is not None

    def exclude(self, module: Any) -> None:
        self.revert(module)
        if module.config._experts_implementation == NAME:
            module.config = LayerConfig(module.config, "grouped_mm")
