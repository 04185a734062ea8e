"""Hands PEFT's wrappers of our experts to `lora`, whichever of the two came first. It imports no PEFT."""

import sys
from collections import defaultdict
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from moe_mx.integrations.converter import is_ours

# For each adapted parameter, why it takes PEFT's own route, or None if it runs as a low-rank path.
Routes = dict[str, str | None]


def _wraps_ours(module: nn.Module, base: Any) -> bool:
    stock = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    if stock is None or not isinstance(module, stock):
        return False
    while isinstance(base, stock):
        base = base.base_layer
    return is_ours(base)


def adopt(model: Any) -> defaultdict[nn.Module, Routes]:
    """Returns how the adapters of each experts module run."""
    routes: defaultdict[nn.Module, Routes] = defaultdict(dict)
    for module in model.modules():
        if _wraps_ours(module, module._modules.get("base_layer")):
            from moe_mx.integrations.peft import lora

            lora.take_over(module)
            routes[module.get_base_layer()][module.parameter_name] = lora.why_own_route(module)
    return routes


def describe(routes: Routes) -> str:
    texts = {name: f"by PEFT's own route, since {why}" if why else "as a low-rank path" for name, why in routes.items()}
    return "".join(f"; LoRA on {name} {text}" for name, text in texts.items())


def _on_new_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    """A wrapper sets `base_layer` first of all, before it asks the parameter for its shape."""
    if name == "base_layer" and submodule is not None and _wraps_ours(module, submodule):
        from moe_mx.integrations.peft import lora

        lora.take_over(module)


register_module_module_registration_hook(_on_new_submodule)
