"""`main_grad` as frameworks lay it out: views of one flat buffer."""

import pytest
import torch

from tests.helpers import assert_same, devices, layer_problem


def accumulated(forward, layer, inputs, offset):
    """The whole flat buffer after two micro-batches."""
    x, index, weights, dy = inputs
    flat = torch.ones(offset + sum(p.numel() for p in layer.parameters()) + 3, device=x.device)
    for parameter in layer.parameters():
        parameter.main_grad = flat[offset : offset + parameter.numel()].view(parameter.shape)
        offset += parameter.numel()
    for _ in range(2):
        forward(x.requires_grad_(), index, weights).backward(dy)
    return flat


@devices
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_backward_adds_to_views_of_one_buffer(device, backend, offset):
    torch.compiler.reset()
    layer, *inputs = layer_problem(100, 64, 32, 4, 2, device)
    layer.use_main_grad = True
    expected = accumulated(layer, layer, inputs, offset)
    assert (expected != 1).float().mean() > 0.9
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    assert_same([accumulated(compiled, layer, inputs, offset)], [expected])
