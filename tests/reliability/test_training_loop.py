"""What training loops do to a layer: autocast, accumulation, new weights, copies, hooks and frozen parts."""

import copy

import pytest
import torch

import moe_mx
from moe_mx import Config
from tests.helpers import (
    assert_close,
    assert_same,
    backends,
    devices,
    gpu_backends,
    layer_problem,
    moe_problem,
    problem,
    run,
    run_layer,
    run_moe,
)


@backends
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_autocast_gives_each_gradient_its_inputs_dtype(device, backend, wgrad, dtypes):
    x, w, dy, offs = problem([100, 156], 256, 256, device)
    config = Config(wgrad=wgrad, backend=backend)
    with torch.autocast(device, torch.bfloat16):
        results = run(x.to(dtypes[0]), w.to(dtypes[1]), dy, offs, config)
    assert [t.dtype for t in results] == [torch.bfloat16, *dtypes]
    assert_same([t.bfloat16() for t in results], run(x, w, dy, offs, config))


@devices
def test_autocast_with_master_weights(device):
    layer, x, dy = moe_problem(200, device, shared_intermediate_size=32)
    expected = run_moe(layer, x, dy)
    y, *gradients = run_moe(layer.float(), x.float(), dy, torch.autocast(device, torch.bfloat16)(layer.__call__))
    assert y.dtype == torch.bfloat16 and {t.dtype for t in gradients} == {torch.float32}
    for actual, wanted in zip((y, *gradients), expected, strict=True):
        assert_close(actual, wanted, 1e-2)


@devices
def test_gradients_accumulate(device):
    layer, x, dy = moe_problem(200, device, dtype=torch.float32)
    halves = [run_moe(layer, x[part], dy[part])[2:] for part in (slice(0, 80), slice(80, 200))]
    expected = [first + second for first, second in zip(*halves, strict=True)]
    layer(x[:80]).backward(dy[:80])
    assert_same([parameter.grad for parameter in layer.parameters()], expected)


@devices
def test_weights_changed_before_backward_raise(device):
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 3, 2, device)
    y = layer(x, index, weights)
    with torch.no_grad():
        layer.down_proj.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@devices
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_training_result(device, mode):
    layer, x, dy = moe_problem(100, device)
    expected = run_moe(layer, x, dy)[0]
    with mode():
        assert_same([copy.deepcopy(layer)(x)], [expected])


@devices
def test_frozen_experts_run_no_wgrad(device):
    layer, x, dy = moe_problem(100, device)
    expected = run_moe(layer, x, dy)
    layer.experts.requires_grad_(False)
    moe_mx.kernels_used(reset=True)
    y, dx, dgate_up, ddown, drouter = run_moe(layer, x, dy)
    assert_same([y, dx, drouter], [*expected[:2], expected[4]])
    assert dgate_up is ddown is None
    assert not any("wgrad" in choice.request.op for choice in moe_mx.kernels_used())


@devices
def test_built_on_the_meta_device(device):
    layer, x, dy = moe_problem(100, device, balance="bias")
    with torch.device("meta"):
        twin, meta_x, _ = moe_problem(100, None, balance="bias")
    assert twin(meta_x).shape == x.shape
    twin.to_empty(device=device).load_state_dict(layer.state_dict())
    assert_same([*run_moe(twin, x, dy), twin.update_balance()], [*run_moe(layer, x, dy), layer.update_balance()])


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_saved_tensors_may_come_back_from_the_host_in_another_layout(device, wgrad):
    layer, x, dy = moe_problem(100, device, Config(wgrad=wgrad))
    inputs = problem([100, 156], 160, 64, device)
    expected = run_moe(layer, x, dy)[:1] + run_moe(layer, x, dy)[2:4] + run(*inputs)

    def pack(t):
        return t.device, (t.transpose(0, -1).contiguous().transpose(0, -1) if t.ndim else t).detach().cpu()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        y, _, dgate_up, ddown, _ = run_moe(layer, x, dy)
        assert_same([y, dgate_up, ddown, *run(*inputs)], expected)


@devices
def test_backward_can_run_twice_but_has_no_derivative(device):
    x, w, dy, offs = problem([100, 156], 64, 64, device)
    layer, *_ = moe_problem(1, device)
    for y in (moe_mx.grouped_mm(x.requires_grad_(), w, offs=offs), layer(x)):
        assert_same(*(torch.autograd.grad(y, x, dy, retain_graph=True) for _ in range(2)))
        with pytest.raises(RuntimeError, match="no double backward"):
            torch.autograd.grad(y, x, dy, create_graph=True)


def test_other_ways_to_differentiate_raise():
    x, w, _, offs = problem([3, 5], 16, 16, "cpu")
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda x: moe_mx.grouped_mm(x, w, offs=offs).sum())(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode AD"):
        moe_mx.grouped_mm(torch.autograd.forward_ad.make_dual(x, x), w, offs=offs)


@devices
def test_results_may_be_changed_in_place(device):
    layer, x, dy = moe_problem(100, device, balance="loss")
    assert_same(run_moe(layer, x, dy, lambda x: layer(x).add_(x)), run_moe(layer, x, dy, lambda x: layer(x) + x))
    assert layer(x)._base is layer(x.view(4, 25, 64))._base is None


@gpu_backends
def test_runs_under_deterministic_algorithms(backend):
    """That mode also fills new tensors with NaN, so this finds any read of memory that no kernel wrote."""
    inputs = layer_problem(300, 160, 200, 5, 2, "cuda", Config(backend=backend))
    inputs[2][::3, 0] = 5
    expected = run_layer(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(run_layer(*inputs), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@gpu_backends
@pytest.mark.parametrize("options", [{}, {"scales": "strict"}, {"wgrad": "high"}])
def test_no_host_sync(backend, options):
    config = Config(backend=backend, **options)
    inputs, bias = problem([100, 0, 156], 160, 256, "cuda"), torch.ones(3, 256, device="cuda", requires_grad=True)
    moes = [moe_problem(300, "cuda", config, balance=how, shared_intermediate_size=32) for how in ("loss", "bias")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [*run(*inputs, config, bias=bias)]
        for layer, x, dy in moes:
            results += [*run_moe(layer, x, dy), layer.update_balance()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(t.isfinite().all() and t.any() for t in results)


@gpu_backends
def test_repeats_give_the_same_bits(backend):
    layer, x, dy = moe_problem(3000, "cuda", Config(backend=backend), balance="loss")
    first = run_moe(layer, x, dy)
    for _ in range(5):
        assert_same(run_moe(layer, x, dy), first)


@pytest.mark.gpu
def test_a_thousand_repeats_of_a_large_ragged_case_give_the_same_bits():
    inputs = problem([3001, 0, 1, 127, 5250, 129, 2047, 900], 1440, 2880, "cuda", spare_rows=77)
    layer_inputs = layer_problem(4001, 1024, 1440, 13, 3, "cuda")
    first = run(*inputs) + run_layer(*layer_inputs)
    differences = torch.zeros((), dtype=torch.bool, device="cuda")
    for _ in range(1000):
        for again, expected in zip(run(*inputs) + run_layer(*layer_inputs), first, strict=True):
            differences |= (again != expected).any()
    assert not differences and all(t.any() for t in first)
