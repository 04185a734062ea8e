"""Every call multiplies the weights as they are, however they were written, inside `reuse_weights` too."""

import copy

import pytest
import torch

import moe_mx
from tests.helpers import assert_same, devices, layer_problem, run_layer


def fused_step(layer):
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step()


def load(layer):
    layer.load_state_dict({name: -t for name, t in layer.state_dict().items()})


def load_by_swapping(layer):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        load(layer)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def step_in_backward(layer):
    def step(parameter):
        parameter.data.sub_(parameter.grad)

    with layer.down_proj.register_post_accumulate_grad_hook(step):
        layer.down_proj.sum().backward()


CHANGES = {
    "a fused step": fused_step,
    "an average swapped in": lambda layer: layer.down_proj.data.lerp_(torch.ones_like(layer.down_proj), 0.5),
    "one expert": lambda layer: layer.gate_up_proj.data[1].neg_(),
    "one value": lambda layer: layer.down_proj.data[1, 37, 11].fill_(50),
    "the storage": lambda layer: layer.down_proj.untyped_storage().copy_((-layer.down_proj).untyped_storage()),
    "new data": lambda layer: setattr(layer.down_proj, "data", torch.randn_like(layer.down_proj)),
    "a new parameter": lambda layer: setattr(layer, "gate_up_proj", torch.nn.Parameter(-layer.gate_up_proj)),
    "a step in backward": step_in_backward,
    "a load": load,
    "a load by swapping": load_by_swapping,
}


@devices
@pytest.mark.parametrize("change", CHANGES)
def test_results_follow_the_current_weights(device, change):
    layer, *inputs = layer_problem(100, 64, 32, 3, 2, device)
    with moe_mx.reuse_weights():
        before = [run_layer(layer, *inputs) for _ in range(3)][-1]
        CHANGES[change](layer)
        after = run_layer(layer, *inputs)
    assert_same(after, run_layer(copy.deepcopy(layer), *inputs))
    assert not torch.equal(after[0], before[0])
