"""Where the classes and functions are now that stored pickles name."""

import functools
import importlib
import sys
from types import ModuleType

# A module of an earlier release: the names that a pickle may ask it for, and the module that has each today.
MOVED = {
    "baseline": {"Bf16Experts": "nn.baseline"},
    "dense": {"Linear": "nn.linear"},
    "experts": {"Experts": "nn.experts"},
    "moe": {"MoE": "nn.moe"},
    "router": {"Router": "nn.router"},
    "tensor": {"MXTensor": "formats.tensor"},
    "integrations.llama4": dict.fromkeys(
        ("ConvertedLlama4Experts", "ConvertedLlama4Moe"), "integrations.transformers.llama4"
    ),
    "integrations.peft": dict.fromkeys(("ParamWrapper", "Unmerged"), "integrations.peft.lora"),
    "integrations.published.saved": {"save_pretrained": "integrations.checkpoints.saved"},
}


def _find(old: str, name: str) -> object:
    if name not in MOVED[old]:
        raise AttributeError(f"module 'moe_mx.{old}' has no attribute {name!r}")
    return getattr(importlib.import_module(f"moe_mx.{MOVED[old][name]}"), name)


def _module(name: str) -> ModuleType:
    """An empty one if it is gone. Its parents must exist too, for pickle to import it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        _module(name.rpartition(".")[0])
        return sys.modules.setdefault(name, ModuleType(name))


for _old in MOVED:
    vars(_module(f"moe_mx.{_old}"))["__getattr__"] = functools.partial(_find, _old)
