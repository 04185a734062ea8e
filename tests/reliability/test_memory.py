"""What is kept for backward, and that nothing else is."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx.cli.bench.measure import saved_bytes
from moe_mx.kernels import registry
from tests.helpers import assert_same, devices, gpu_backends, layer_problem, moe_problem, problem, run


@devices
@pytest.mark.parametrize("compiled", [False, True])
def test_grouped_mm_saves_one_fp8_copy_of_x_and_no_weights(device, compiled):
    rows, width, experts = 512, 1024 if device == "cuda" else 128, 16
    x, w, _, offs = problem([rows // experts] * experts, width, width, device)
    weights = [w.clone().requires_grad_() for _ in range(4)]

    def stack():
        y = x
        for w in weights:
            y = moe_mx.grouped_mm(y, w, offs=offs)
        return y

    forward = torch.compile(stack, fullgraph=True, backend="aot_eager") if compiled else stack
    padded_rows = (rows + 127 * experts) // 128 * 128
    assert saved_bytes(forward, weights) == 4 * padded_rows * width * 33 // 32 + offs.nbytes


@devices
def test_experts_save_the_input_and_the_pre_activation(device):
    layer, x, index, weights, _ = layer_problem(304, 128, 64, 5, 2, device)  # the top of a class of counts
    x, slots = x.clone().requires_grad_(), 304 * 2

    def saved():
        return saved_bytes(lambda: layer(x, index, weights), list(layer.parameters()))

    assert saved() == x.nbytes + slots * (2 * 64 * 2 + 16) + 5 * 4
    layer.requires_grad_(False)
    assert saved() == slots * (2 * 64 * 2 + 16) + 5 * 4


@devices
def test_no_operand_is_made_for_a_gradient_nobody_wants(device):
    x, w, dy, offs = problem([100, 156], 64, 64, device)
    calls = []
    with registry.watching(lambda request, args, result: calls.append((request.op, args))):
        moe_mx.grouped_mm(x.requires_grad_(), w, offs=offs).backward(dy)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                moe_mx.grouped_mm(x, w.requires_grad_(), offs=offs)
    colwise = [args[3] for op, args in calls if op == "quantize_tokens"]
    assert colwise == [None] * 4


@gpu_backends
def test_memory_returns_to_its_baseline_each_step(backend):
    layers = [moe_problem(1, "cuda", moe_mx.Config(backend=backend), balance="loss")[0] for _ in range(8)]

    def step(tokens):
        x = torch.randn(tokens, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
        x.sum().backward()

    step(100)
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    for tokens in torch.randint(1, 300, (20 if backend != "torch" else 3,)).tolist():
        step(tokens)
        assert torch.cuda.memory_allocated() == baseline


@pytest.mark.parametrize("backend", [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "cuda")])
def test_running_out_of_memory_leaves_the_library_usable(backend):
    inputs, config = problem([100, 156], 256, 256, "cuda"), moe_mx.Config(backend=backend)
    before = run(*inputs, config)
    x, w, _, offs = inputs
    with pytest.raises(torch.OutOfMemoryError):
        moe_mx.grouped_mm(x[:1].expand(2**30, -1), w, offs=offs, config=config)
    assert_same(run(*inputs, config), before)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(10, 1), (1, 10)])
def test_peak_memory_grows_no_faster_than_the_work(tokens, experts):
    def peak(tokens, experts):
        layer, x, index, weights, dy = layer_problem(4096 * tokens, 512, 256, 16 * experts, 4, "cuda")
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        layer(x.requires_grad_(), index, weights).backward(dy)
        return torch.cuda.max_memory_allocated() - start

    assert peak(tokens, experts) <= 10 * peak(1, 1)
