"""The `Weight` that an experts module holds at this moment: floats or codes, and any low-rank update."""

import dataclasses
import threading
from typing import Any

import torch

from moe_mx.config import Config
from moe_mx.formats.gathered import with_codes
from moe_mx.formats.weight import Weight
from moe_mx.kernels.registry import warn_once
from moe_mx.nn.frozen import codes_of, frozen_of
from moe_mx.torch_internals import children_of, parameters_in, rearm_hooks


# While an adapter's wrapper calls a module, this holds the module and a `LowRank` under the projection's name.
class _Updates(threading.local):
    gate_up_proj = up_proj = down_proj = None, None


UPDATES = _Updates()


def _warn_of_a_summed_adapter(module: Any, name: str) -> None:
    steps = getattr(children_of(module).get("parametrizations"), name, ())
    if any(type(step).__module__.startswith("peft.") for step in steps):
        warn_once(
            "PEFT's own route",
            f"PEFT adds its adapter to the whole of {name}, and quantizing that sum loses most of a small update. "
            "moe_mx.convert(model) makes it a low-rank path, or says why it cannot.",
        )


def weight_of(module: Any, name: str, has_bias: bool, transposed: bool) -> Weight:
    """transposed: the module keeps floats as [E, in, out]."""
    adapted, update = getattr(UPDATES, name)
    bias, low_rank = getattr(module, f"{name}_bias") if has_bias else None, update if adapted is module else None
    frozen = frozen_of(module)
    if frozen is None:
        master = getattr(module, name)
        if name not in parameters_in(module) and not torch.compiler.is_compiling():
            _warn_of_a_summed_adapter(module, name)
        return Weight(master.mT if transposed else master, bias, low_rank=low_rank)
    if name not in parameters_in(module):
        raise RuntimeError(
            f"{name} holds quantized codes, but something has parametrized it as if it held floats. Use PEFT's own "
            "LoRA, or keep these experts in floats."
        )
    if frozen.padded:
        bias = bias if bias is None or name == "down_proj" else frozen.pad(bias, 1)
        low_rank = low_rank and frozen.pad_factors(name, low_rank)
    if frozen.trainable:
        parameter = getattr(module, name)
        if not torch.compiler.is_compiling():
            rearm_hooks(parameter)
        return with_codes(Weight(parameter, bias, low_rank=low_rank))
    codes, scales, format = codes_of(module, name)
    return Weight(None, bias, None, codes, scales, format, low_rank)


def config_for(module: Any, config: Config) -> Config:
    """Strict scales for codes that shared ones would round."""
    frozen = frozen_of(module)
    return config if frozen is None or frozen.exact_in_tiles else dataclasses.replace(config, scales="strict")
