import pytest
import torch
import torch.nn.functional as F

import moe_mx
from tests.helpers import assert_close, devices, moe_problem, run_moe


def plain_moe(layer, x, score, normalize):
    """Every expert on every token, unquantized."""
    logits = x @ layer.router.weight.T
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    gates = scores * (scores >= scores.topk(2).values[:, -1:])
    gates = gates / gates.sum(-1, keepdim=True) if normalize else gates

    def each(experts):
        gate, up = (x @ experts.gate_up_proj.mT).chunk(2, -1)
        return (F.silu(gate) * up) @ experts.down_proj.mT

    return (each(layer.experts) * gates.T[..., None]).sum(0) + each(layer.shared_expert)[0]


@devices
@pytest.mark.parametrize(("score", "normalize"), [("softmax", True), ("softmax", False), ("sigmoid", True)])
def test_follows_a_plain_moe(device, score, normalize):
    options = {"score": score, "normalize": normalize, "shared_intermediate_size": 32}
    layer, x, dy = moe_problem(200, device, dtype=torch.float32, **options)
    expected = run_moe(layer, x, dy, lambda x: plain_moe(layer, x, score, normalize))
    for actual, wanted in zip(run_moe(layer, x, dy), expected, strict=True):
        assert_close(actual, wanted, 0.1)


@devices
def test_the_activation_and_the_biases_reach_both_kinds_of_expert(device):
    options = {"activation": "relu2", "bias": True, "shared_intermediate_size": 32}
    layer, x, dy = moe_problem(200, device, dtype=torch.float32, **options)
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)

    def plain(x):
        def each(e):
            return (x @ e.up_proj.mT + e.up_proj_bias[:, None]).relu().square() @ e.down_proj.mT + e.down_proj_bias[
                :, None
            ]

        logits = x @ layer.router.weight.T
        gates = logits.masked_fill(logits < logits.topk(2).values[:, -1:], -torch.inf).softmax(1)
        return (each(layer.experts) * gates.T[..., None]).sum(0) + each(layer.shared_expert)[0]

    for actual, wanted in zip(run_moe(layer, x, dy), run_moe(layer, x, dy, plain), strict=True):
        assert_close(actual, wanted, 0.1)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 5, 64), (0, 7, 64)])
def test_keeps_the_inputs_shape(shape):
    layer, *_ = moe_problem(1, "cpu", balance="loss")
    x = torch.randn(shape).bfloat16()
    y, *gradients = run_moe(layer, x, x)
    assert y.shape == shape and torch.equal(y.view(-1, 64), layer(x.view(-1, 64)))
    assert all(t.isfinite().all() for t in gradients)


def test_one_choice_still_trains_the_router():
    layer = moe_mx.MoE(32, 16, 4, 1)
    layer(torch.randn(50, 32)).square().sum().backward()
    assert layer.router.weight.grad.abs().min() > 0


def test_the_auxiliary_loss_adds_its_gradient():
    layer, x, dy = moe_problem(200, "cpu", dtype=torch.float32, balance="loss", balance_rate=0.5)
    actual = run_moe(layer, x, torch.zeros_like(dy))[-1]
    scores = (x @ layer.router.weight.T).softmax(-1)
    share = scores.topk(2).indices.flatten().bincount(minlength=4) / 400
    assert_close(actual, torch.autograd.grad(0.5 * 4 * share @ scores.mean(0), layer.router.weight)[0], 1e-4)


def test_the_bias_evens_the_load_and_stays_float32():
    layer, x, dy = moe_problem(200, "cpu", dtype=torch.float32, balance="bias", balance_rate=0.02)
    layer.bfloat16().router.weight.data[0] += 0.05
    loads = []
    for _ in range(25):
        run_moe(layer, x.bfloat16() + 0.5, dy.bfloat16())
        loads.append(layer.update_balance())
    assert layer.router.bias.dtype == torch.float32 and "router.bias" in layer.state_dict()
    assert loads[0].max() > 170 and loads[-1].max() < 130


def test_evaluation_counts_no_load():
    layer, x, dy = moe_problem(50, "cpu", balance="bias")
    run_moe(layer.eval(), x, dy)
    assert not layer.update_balance().any() and not layer.router.bias.any()
