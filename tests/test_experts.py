import pytest
import torch
import torch.nn.functional as F

from moe_mx import Config
from moe_mx.nn.baseline import Bf16Experts
from moe_mx.nn.experts import ExpertWeights, run_experts
from tests import oracle
from tests.helpers import (
    LAYER_TOLERANCE,
    assert_close,
    assert_same,
    backends,
    devices,
    error,
    layer_problem,
    run_layer,
    scale_modes,
)


@backends
@scale_modes
@pytest.mark.parametrize(
    ("hidden", "intermediate", "k", "dtype"),
    [(256, 256, 2, torch.bfloat16), (160, 328, 3, torch.bfloat16), (70, 45, 1, torch.float32), (64, 72, 2, torch.half)],
)
def test_fused_layer_matches_the_oracle(device, backend, scales, hidden, intermediate, k, dtype):
    config = Config(scales=scales, backend=backend)
    layer, x, index, weights, dy = layer_problem(600, hidden, intermediate, 5, k, device, config, dtype)
    index[index == 2] = 5
    results = run_layer(layer, x, index, weights, dy)
    expected = oracle.experts(x, index, weights, layer.gate_up_proj, layer.down_proj, dy, scales)
    for name, actual, wanted in zip(("y", "dx", "dweights"), results, expected, strict=False):
        assert_close(actual, wanted, LAYER_TOLERANCE, name)
    for e in range(5):
        assert_close(results[3][e], expected[3][e], LAYER_TOLERANCE, f"dgate_up of expert {e}")
        assert_close(results[4][e], expected[4][e], LAYER_TOLERANCE, f"ddown of expert {e}")
    assert not results[2][index == 5].any()


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_both_routes_are_close_to_bf16(device, wgrad):
    layer, *inputs = layer_problem(300, 128, 96, 4, 2, device, Config(wgrad=wgrad))
    baseline = Bf16Experts(4, 128, 96, device=device, dtype=torch.bfloat16)
    baseline.load_state_dict(layer.state_dict())
    for ours, theirs in zip(run_layer(layer, *inputs), run_layer(baseline, *inputs), strict=True):
        assert 0.01 < error(ours, theirs) < 0.09


@devices
def test_ungated_experts_with_biases(device):
    _, x, index, weights, dy = layer_problem(200, 64, 48, 3, 2, device, dtype=torch.float32)
    index[::3, 1] = 3
    shapes = (3, 48, 64), (3, 48), (3, 64, 48), (3, 64)
    up, up_bias, down, down_bias = (torch.randn(shape, device=device) / 8 for shape in shapes)
    leaves = [t.requires_grad_() for t in (x, weights, up, up_bias, down, down_bias)]
    y = run_experts(x, index, weights, ExpertWeights(up, up_bias), ExpertWeights(down, down_bias), Config(), F.gelu)
    expected = sum(
        F.linear(F.gelu(F.linear(x, up[e], up_bias[e])), down[e], down_bias[e])
        * (weights * (index == e)).sum(1)[:, None]
        for e in range(3)
    )
    assert_close(y, expected, 0.07)
    for ours, theirs in zip(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy), strict=True):
        assert_close(ours, theirs, 0.07)


@devices
@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone_equals_its_value_among_all(device, wanted):
    layer, x, index, weights, dy = layer_problem(150, 64, 72, 3, 2, device)
    expected = run_layer(layer, x, index, weights, dy)[1 + wanted]
    leaf = (x, weights, layer.gate_up_proj, layer.down_proj)[wanted]
    layer.requires_grad_(False)
    leaf.requires_grad_()
    assert_same(torch.autograd.grad(layer(x, index, weights), leaf, dy), [expected])


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_main_grad_sums_micro_batches(device, wgrad):
    layer, x, index, weights, dy = layer_problem(150, 64, 72, 3, 2, device, Config(wgrad=wgrad))
    expected = run_layer(layer, x, index, weights, dy)[3:]
    layer.use_main_grad = True
    with pytest.raises(ValueError, match="gate_up_proj has no main_grad"):
        layer(x, index, weights)
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    for _ in range(3):
        layer(x, index, weights).backward(dy)
    for parameter, once in zip(layer.parameters(), expected, strict=True):
        assert parameter.grad is None
        assert_close(parameter.main_grad, 3 * once.float())
