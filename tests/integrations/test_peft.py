"""How PEFT's wrappers become ours. tests/frozen/test_lora.py has what they compute."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import moe_mx
from tests.helpers import assert_close, error, layer_problem
from tests.recipes.runs import python

peft = pytest.importorskip("peft")
from peft.tuners.lora import ParamWrapper  # noqa: E402

from tests.integrations.models import model_of  # noqa: E402

TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(size=64):
    """Experts with a square down_proj, their wrapper, and its inputs."""
    experts, *inputs, _ = layer_problem(20, size, size, 4, 2, "cpu", dtype=torch.float32)
    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules=[], target_parameters=TARGETS, init_lora_weights=False)
    return peft.get_peft_model(nn.ModuleDict({"experts": experts}), config).experts, inputs


def test_threads_that_call_one_module_at_once_agree():
    wrapper, inputs = adapted()
    expected, inside = wrapper(*inputs), threading.Barrier(3)
    wrapper.get_base_layer().register_forward_pre_hook(lambda *_: (inside.wait(60), None)[1])
    with ThreadPoolExecutor(3) as threads:
        assert all(torch.equal(y, expected) for y in threads.map(lambda _: wrapper(*inputs), range(9)))


def test_the_orientation_is_that_of_pefts_own_update(monkeypatch):
    update, layer = ParamWrapper.get_delta_weight, ParamWrapper.update_layer

    def forgetful(self, *args, **kwargs):
        layer(self, *args, **kwargs)
        self.swapped = vars(self).pop("_did_swap_in_out_features")

    def remembering(self, *args, **kwargs):
        vars(twin := copy.copy(self))["_did_swap_in_out_features"] = self.swapped
        return update(twin, *args, **kwargs)

    monkeypatch.setattr(ParamWrapper, "update_layer", forgetful)
    monkeypatch.setattr(ParamWrapper, "get_delta_weight", remembering)
    wrapper, inputs = adapted()
    actual, untuned = wrapper(*inputs), wrapper.get_base_layer()(*inputs)
    wrapper.merge(), wrapper.base_layer.merge()
    assert_close(actual, wrapper(*inputs), 0.1)
    assert error(actual, untuned) > 0.5

    monkeypatch.setattr(ParamWrapper, "get_delta_weight", lambda *args: remembering(*args).flip(0))
    with pytest.raises(NotImplementedError, match="lays out the LoRA factors of experts in a new way"):
        adapted()


@pytest.mark.parametrize("name", ["experts", "mlp"])
def test_a_trained_copy_of_quantized_experts_is_refused(name):
    moe_mx.quantize_experts(model := model_of())
    with pytest.raises(ValueError, match=r"modules_to_save names a Mixtral\w+ with quantized experts"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[name]))


def test_peft_may_be_imported_last_and_torch_gets_no_global_hook():
    program = f"""
import torch, moe_mx
moe_mx.quantize_experts(layer := moe_mx.MoE(32, 32, 2, 1), "e2m1")
import peft
model = peft.get_peft_model(torch.nn.Sequential(layer), peft.LoraConfig(target_modules=[], target_parameters={TARGETS}))
model(torch.randn(8, 32)).sum().backward()
assert layer.experts.lora_B.default.weight.grad.any() and not torch.nn.modules.module._global_module_registration_hooks
print("trained")
"""
    assert "trained" in python("-c", program).stdout


def test_a_merge_into_a_dense_layer_is_noticed_if_peft_is_imported_last():
    program = """
import torch, moe_mx
model = torch.nn.Sequential(moe_mx.Linear(64, 64))
model[0].weight.data.copy_(torch.randn(64, 64).to(torch.float8_e4m3fn))
import peft
print(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).merge_and_unload())
"""
    assert "config=unquantized" in python("-c", program).stdout
