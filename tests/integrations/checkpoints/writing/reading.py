"""Exports as plain transformers reads them, and models with an update of a known size."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from moe_mx.cli import main

NAMES = ("gate_up_proj", "down_proj")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def plain(folder, cls=transformers.AutoModelForCausalLM):
    """In float32, with every tensor of the model and no other."""
    method = config_of(folder).get("quantization_config", {}).get("quant_method")
    if method == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    expand = {"mxfp4": transformers.Mxfp4Config, "compressed-tensors": transformers.CompressedTensorsConfig}
    options = {"quantization_config": expand.get(method, transformers.FineGrainedFP8Config)(dequantize=True)}
    model, info = cls.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **(options if method else {})
    )
    assert not any(info.values()), info
    return model.float()


def experts_of(model):
    """The floats of all projections, as one vector."""
    found = [x for key, x in model.named_parameters() if ".experts." in key and key.endswith(NAMES)]
    return torch.cat([x.detach().cpu().double().flatten() for x in found])


def tuned(model, size, reference):
    """LoRA on the experts, whose update is `size` of the `reference` weights. Returns the model and that update."""
    model = get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=[f"experts.{n}" for n in NAMES]))
    found = {(w.get_base_layer(), w.parameter_name): w for w in model.modules() if hasattr(w, "parameter_name")}
    wrappers = [found[experts, name] for experts in dict.fromkeys(key[0] for key in found) for name in NAMES]
    for wrapper in wrappers:
        torch.nn.init.normal_(wrapper.lora_B["default"].weight)

    def update():
        return torch.cat([w.get_delta_weight("default").detach().cpu().double().flatten() for w in wrappers])

    factor = size * reference.norm() / update().norm()
    for wrapper in wrappers:
        wrapper.lora_B["default"].weight.data *= factor.item()
    return model, update()


def kept(after, before, update):
    """The share of the update in a change of the weights, and the rest of that change relative to the update."""
    share = ((after - before) @ update / update.square().sum()).item()
    return share, ((after - before - share * update).norm() / update.norm()).item()


def typical_error(actual, expected):
    """That of the median token, as rounding sends a few tokens to other experts."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def command(*args):
    return main(["export", "--device", "cpu", *map(str, args)])
