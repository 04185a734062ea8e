"""Backward passes that want only some gradients, and tools that count their work."""

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.flop_counter import FlopCounterMode

import moe_mx
from moe_mx import Config
from moe_mx.kernels import registry
from tests.helpers import assert_close, assert_same, devices, layer_problem, problem, run, run_layer


def gemms(function):
    """Runs it, and returns its result and its numbers of dgrads and of wgrads."""
    ops = []
    with registry.watching(lambda request, args, result: ops.append(request.op)):
        result = function()
    return result, (sum(op.endswith("_gemm") for op in ops), sum(op.endswith("_wgrad") for op in ops))


def give_main_grads(layer):
    layer.use_main_grad = True
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    return [parameter.main_grad for parameter in layer.parameters()]


@devices
@pytest.mark.parametrize("how", ["fused", "generic", "compiled"])
def test_a_pass_for_dx_leaves_the_weights_alone(device, how):
    config = Config(wgrad="high" if how == "generic" else "mxfp8")
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 4, 2, device, config)
    _, dx, _, *expected = run_layer(layer, x, index, weights, dy)
    main_grads = give_main_grads(layer)
    torch.compiler.reset()
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if how == "compiled" else layer
    y = forward(x.requires_grad_(), index, weights)
    alone, counts = gemms(lambda: torch.autograd.grad(y, x, dy, retain_graph=how != "compiled"))
    assert_same(alone, [dx])
    assert counts == (2, 0) and not any(main_grad.any() for main_grad in main_grads)
    (forward(x, index, weights) if how == "compiled" else y).backward(dy, inputs=list(layer.parameters()))
    for main_grad, once in zip(main_grads, expected, strict=True):
        assert_close(main_grad, once)
    assert x.grad is None and all(parameter.grad is None for parameter in layer.parameters())


@devices
def test_passes_for_some_leaves_stay_right_when_they_follow_each_other(device):
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 4, 2, device)
    _, *expected = run_layer(layer, x, index, weights, dy)
    leaves = x.requires_grad_(), weights.requires_grad_(), *layer.parameters()
    for _ in range(4):
        for leaf, right, counts in zip(leaves, expected, [(2, 0), (1, 0), (1, 1), (1, 1)], strict=True):
            assert_same(torch.autograd.grad(layer(x, index, weights), leaf, dy), [right])
            y = layer(x, index, weights)
            assert gemms(lambda y=y, leaf=leaf: torch.autograd.grad(y, leaf, dy))[1] == counts
    layer(x, index, weights).backward(dy)
    assert_same([leaf.grad for leaf in leaves], expected)


@devices
def test_grouped_mm_computes_only_the_gradient_that_is_asked_for(device):
    x, w, dy, offs = problem([30, 50], 64, 32, device)
    _, *expected = run(x, w, dy, offs)
    y = moe_mx.grouped_mm(x.requires_grad_(), w.requires_grad_(), offs=offs)
    for leaf, right, counts in zip((x, w), expected, [(1, 0), (0, 1)], strict=True):
        result, ran = gemms(lambda leaf=leaf: torch.autograd.grad(y, leaf, dy, retain_graph=True))
        assert_same(result, [right])
        assert ran == counts


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
@pytest.mark.parametrize("use_main_grad", [False, True])
def test_zero_bubble_schedules_run_each_wgrad_once(device, wgrad, use_main_grad):
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 4, 2, device, Config(wgrad=wgrad))
    _, dx, _, *expected = run_layer(layer, x, index, weights, dy)
    if use_main_grad:
        give_main_grads(layer)
    for _ in range(2):
        y = layer(x.requires_grad_(), index, weights)
        (dxs, groups), first = gemms(lambda y=y: stage_backward_input([y.clone()], [dy], [x], layer.parameters()))
        _, second = gemms(lambda groups=groups: stage_backward_weight(layer.parameters(), groups))
        assert_same(dxs, [dx])
        assert first == (2, 0) and second[0] <= 1 and second[1] == 2
        x.grad = None
    for parameter, once in zip(layer.parameters(), expected, strict=True):
        assert_close(parameter.main_grad if use_main_grad else parameter.grad, 2 * once.float())
        assert not (use_main_grad and parameter.grad.any())


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_the_flop_counter_counts_the_gemms(device, wgrad):
    layer, x, index, weights, dy = layer_problem(48, 64, 32, 4, 2, device, Config(wgrad=wgrad))
    with FlopCounterMode(display=False) as counter:
        layer(x.requires_grad_(), index, weights).backward(dy)
    assert counter.get_total_flops() == 3_538_944
    with FlopCounterMode(display=False) as counter:
        layer.requires_grad_(False)(x, index, weights).backward(dy)
    assert counter.get_total_flops() == 3_538_944 * 2 // 3
