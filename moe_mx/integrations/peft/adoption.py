"""Hands PEFT's wrappers of our experts to `lora`, whichever of the two came first. It imports no PEFT."""

import sys
from collections import defaultdict
from types import ModuleType

from torch import nn

from moe_mx.nn.experts import before_wrapping

# For each adapted parameter, why it takes PEFT's own route, or None if it runs as a low-rank path.
Routes = dict[str, str | None]


def _lora() -> ModuleType | None:
    """Importing it makes PEFT give our experts its wrappers from then on."""
    if not hasattr(sys.modules.get("peft.tuners.lora"), "ParamWrapper"):
        return None
    from moe_mx.integrations.peft import lora

    return lora


before_wrapping.append(_lora)


def adopt(model: nn.Module) -> defaultdict[nn.Module, Routes]:
    """Takes over the wrappers that are there. Returns how the adapters of each experts module run."""
    routes: defaultdict[nn.Module, Routes] = defaultdict(dict)
    if lora := _lora():
        for wrapper in lora.take_over(model):
            routes[wrapper.get_base_layer()][wrapper.parameter_name] = lora.why_own_route(wrapper)
    return routes


def describe(routes: Routes) -> str:
    texts = {name: f"by PEFT's own route, since {why}" if why else "as a low-rank path" for name, why in routes.items()}
    return "".join(f"; LoRA on {name} {text}" for name, text in texts.items())
