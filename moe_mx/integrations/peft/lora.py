"""PEFT's LoRA on experts, as a low-rank path beside their weights.

PEFT's own `ParamWrapper` adds the update to the whole weight on every call. Quantizing that sum would round most of a
small update away, and its gradient would be a full wgrad. This one hands the experts the two factors. Its parameters,
and so the adapter's files, are PEFT's. Importing this module patches PEFT to use it, for our experts alone.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import LoraModel
from peft.tuners.lora import ParamWrapper as StockWrapper
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_mx.checks import autocast_dtype
from moe_mx.integrations.converter import is_ours, is_transposed, set_class, set_quantizing
from moe_mx.integrations.peft.dense import would_round
from moe_mx.integrations.peft.factors import active_adapters, factors, find_orientation
from moe_mx.nn.frozen import PROJECTIONS, Casts, Frozen, float_dtype, freeze, frozen_of, is_frozen, thaw
from moe_mx.nn.stored import UPDATES


@dataclass
class Unmerged:
    """What unmerging gives back to experts that run as unquantized floats while adapters are merged into them."""

    frozen: Frozen | None  # None if they were floats
    parameters: dict[str, tuple[nn.Parameter, nn.Parameter]]  # their very codes
    merged: set[str] = field(default_factory=set)
    conversion: dict[str, Any] | None = None  # the attributes that made the module run in MXFP8

    def restore(self, module: nn.Module) -> None:
        device = module.get_parameter("down_proj").device
        for parameter in (parameter for pair in self.parameters.values() for parameter in pair):
            parameter.data = parameter.data.to(device)
        if self.frozen:
            freeze(module, self.frozen, self.parameters)
        vars(module).update(self.conversion or {})
        set_quantizing(module, True)


def _run_unquantized(experts: nn.Module) -> dict[str, Any] | None:
    """A pass in MXFP8 would round merged weights back to their old codes. Returns the attributes that it changed."""
    if "is_transposed" not in vars(experts):
        set_quantizing(experts, False)
        return None
    from moe_mx.integrations.transformers.experts import InterfaceConverter

    before = {name: x for name, x in vars(experts).items() if name in ("config", "moe_mx_config")}
    InterfaceConverter().exclude(experts)
    return before


def why_own_route(wrapper: Any) -> str | None:
    """Why a wrapper's update is added to the whole parameter, as PEFT does it."""
    if not isinstance(wrapper, ParamWrapper):
        return f"{type(wrapper).__name__} is a subclass of PEFT's ParamWrapper"
    if wrapper.parameter_name not in PROJECTIONS:
        return "it is no weight matrix of the experts"
    dropouts = wrapper.lora_dropout.values()
    if wrapper.lora_variant or any(wrapper.lora_bias.values()) or any(type(d) is not nn.Identity for d in dropouts):
        return "it is a variant of LoRA, or has a bias or dropout"
    return None


class ParamWrapper(StockWrapper):  # PEFT knows its wrappers by this name
    def _frozen(self) -> Frozen | None:
        return frozen_of(self.get_base_layer()) if self.parameter_name in PROJECTIONS else None

    def get_param(self) -> Tensor:
        """Of codes, a tensor with the shape, dtype and device of their floats, which is all that PEFT reads."""
        parameter, frozen = super().get_param(), self._frozen()
        if frozen is None:
            return parameter
        floats = torch.zeros((), dtype=float_dtype(self.get_base_layer()), device=parameter.device)
        floats = floats.expand(frozen.shapes[self.parameter_name])
        return floats.mT if frozen.transposed else floats

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        experts, names = self.get_base_layer(), active_adapters(self)
        if not names or "adapter_names" in kwargs or why_own_route(self) or not is_ours(experts):
            return super().forward(x, *args, **kwargs)
        update = factors(self, names, is_transposed(experts), autocast_dtype(x) or x.dtype)
        outer = getattr(UPDATES, self.parameter_name)  # sharded experts call the shared expert while they wait
        setattr(UPDATES, self.parameter_name, (experts, update))
        try:
            return self.base_layer(x, *args, **kwargs)
        finally:
            setattr(UPDATES, self.parameter_name, outer)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Codes become floats first. They could not hold a small update."""
        experts, frozen = self.get_base_layer(), self._frozen()
        names = self.active_adapters if adapter_names is None else adapter_names
        merges = self.parameter_name in PROJECTIONS and any(name in self.lora_A for name in names)
        mesh = getattr(super().get_param(), "device_mesh", None) if merges else None
        if mesh is not None and (frozen or mesh != getattr(next(self.lora_A.parameters()), "device_mesh", None)):
            raise ValueError(
                "adapters cannot be merged into these sharded experts: merge before you shard them, pass merge= to "
                "moe_mx.export_pretrained, or send them to TRL's server with moe_mx.sync_with_trl"
            )
        if merges and frozen:
            if frozen.trainable:
                raise ValueError(
                    "adapters cannot be merged into trainable codes: freeze those with moe_mx.quantize_experts(model) "
                    "first, or pass merge= to moe_mx.export_pretrained"
                )
            pairs = {name: (getattr(experts, name), getattr(experts, f"{name}_scales")) for name in frozen.shapes}
            thaw(experts)
            experts.moe_mx_unmerged = Unmerged(frozen, pairs, conversion=_run_unquantized(experts))
        elif merges and is_ours(experts) and would_round(experts, self.get_param()):
            vars(experts).setdefault("moe_mx_unmerged", Unmerged(None, {}, conversion=_run_unquantized(experts)))
        super().merge(safe_merge, adapter_names)
        if self.merged and self.parameter_name in PROJECTIONS and hasattr(experts, "moe_mx_unmerged"):
            experts.moe_mx_unmerged.merged.add(self.parameter_name)

    def unmerge(self) -> None:
        experts = self.get_base_layer()
        if self.merged and self._frozen():
            raise ValueError(
                f"the adapters of {self.parameter_name} cannot be unmerged: quantize_experts has rounded them into its "
                "codes. Unmerge before quantizing."
            )
        super().unmerge()
        if (unmerged := getattr(experts, "moe_mx_unmerged", None)) is not None:
            unmerged.merged.discard(self.parameter_name)
            if not unmerged.merged:
                del experts.moe_mx_unmerged
                unmerged.restore(experts)

    def unload_and_optionally_merge_module(self, *args: Any, **kwargs: Any) -> nn.Module:
        experts = super().unload_and_optionally_merge_module(*args, **kwargs)
        vars(experts).pop("moe_mx_unmerged", None)
        return experts


def take_over(model: nn.Module) -> list[Any]:
    """Returns the wrappers of our experts, those of PEFT's subclasses included."""
    found: list[Any] = [m for m in model.modules() if isinstance(m, StockWrapper) and is_ours(m.get_base_layer())]
    for wrapper in found:
        if type(wrapper) is StockWrapper:
            set_class(wrapper, ParamWrapper)
            find_orientation(wrapper)
    return found


def _init_wrapper(self: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
    """The class changes first, as PEFT's constructor asks `get_param` for the parameter's shape."""
    experts = base_layer.get_base_layer() if isinstance(base_layer, StockWrapper) else base_layer
    if type(self) is StockWrapper and is_ours(experts):
        self.__class__ = ParamWrapper
    _stock_init(self, base_layer, *args, **kwargs)
    if isinstance(self, ParamWrapper):
        find_orientation(self)


def _init_trained_copy(self: Any, module_to_save: Any, *args: Any, **kwargs: Any) -> None:
    if any(is_frozen(part) and not part.down_proj.is_floating_point() for part in module_to_save.modules()):
        raise ValueError(
            f"modules_to_save names a {type(module_to_save).__name__} with quantized experts, whose codes cannot be "
            "trained. Name their parameters in target_parameters, or keep these experts in floats."
        )
    _stock_init_trained_copy(self, module_to_save, *args, **kwargs)


def _following_casts(merge: Callable[..., Any]) -> Callable[..., Any]:
    """`prepare_model_for_kbit_training` casts a transformers model through `.data`, which no module sees."""

    @functools.wraps(merge)
    def merging(self: Any, *args: Any, **kwargs: Any) -> Any:
        floats = {p.dtype for name, p in self.model.named_parameters() if p.is_floating_point() and "lora_" not in name}
        if len(floats) == 1 and isinstance(self.model, PreTrainedModel):
            for experts in filter(is_frozen, self.model.modules()):
                experts.moe_mx_casts = Casts(*floats).train(experts.training)
        return merge(self, *args, **kwargs)

    return merging


for _name in ("merge_adapter", "merge_and_unload"):
    setattr(LoraModel, _name, _following_casts(getattr(LoraModel, _name)))
_stock_init, StockWrapper.__init__ = StockWrapper.__init__, _init_wrapper
_stock_init_trained_copy, ModulesToSaveWrapper.__init__ = ModulesToSaveWrapper.__init__, _init_trained_copy
