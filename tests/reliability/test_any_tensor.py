"""Any strides, alignment, stream, thread and size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_mx
from moe_mx import Config
from tests import oracle
from tests.helpers import (
    LAYOUTS,
    assert_close,
    assert_matches_oracle,
    assert_same,
    backends,
    gpu,
    gpu_backends,
    layer_problem,
    offsets,
    problem,
    run,
    run_layer,
    scale_modes,
)

fast_backends = pytest.mark.parametrize("backend", [gpu("triton"), gpu("cuda")])


@backends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(device, backend, layout):
    config, relay = Config(backend=backend), LAYOUTS[layout]
    inputs = problem([100, 0, 156], 256, 256, device)
    assert_same(run(*map(relay, inputs), config), run(*inputs, config))
    layer, *inputs = layer_problem(100, 128, 64, 3, 2, device, config)
    expected = run_layer(layer, *inputs)
    for parameter in layer.parameters():
        parameter.data = relay(parameter.data)
    assert_same(run_layer(layer, *map(relay, inputs)), expected)


@backends
def test_expanded_tensors(device, backend):
    config = Config(backend=backend)
    x, w, dy, offs = problem([100, 156], 256, 256, device)
    expanded = x[:1].expand_as(x), w[:1].expand_as(w), dy.new_ones(()).expand_as(dy), offs
    assert_same(run(*expanded, config), run(*(t.contiguous() for t in expanded), config))


@backends
@pytest.mark.parametrize("experts", [33, 128, 512, 1025])
def test_many_experts(device, backend, experts):
    width = 32 if backend == "torch" else 256
    inputs = problem(torch.randint(0, 9, (experts,)).tolist(), width, width, device)
    config = Config("shared", backend=backend)
    assert_matches_oracle(run(*inputs, config), *inputs, config)


@fast_backends
def test_the_most_experts(backend):
    experts, config = moe_mx.checks.MAX_EXPERTS, Config(backend=backend)
    layer, x, _, weights, dy = layer_problem(50, 16, 16, 2, 2, "cuda", config)
    large = moe_mx.Experts(experts, 16, 16, config=config, device="cuda", dtype=torch.bfloat16)
    index, chosen = torch.tensor([[0, 1]], device="cuda").repeat(50, 1), [experts // 2, experts - 1]
    for ours, theirs in zip(large.parameters(), layer.parameters(), strict=True):
        ours.data[chosen] = theirs.data
    results = run_layer(large, x, index.new_tensor(chosen)[index], weights, dy)
    assert_same([*results[:3], results[3][chosen], results[4][chosen]], run_layer(layer, x, index, weights, dy))


@backends
@scale_modes
def test_long_sums_keep_their_small_terms(device, backend, scales):
    x = torch.ones(128, 8192, device=device, dtype=torch.bfloat16)
    x[:, 0] = 256
    config = Config(scales, backend=backend)
    y = moe_mx.grouped_mm(x, x.T[None], offs=offsets([128], device), config=config)
    dw = run(x.T, x[None, :, :128], x.T, offsets([8192], device), config)[2]
    assert all(((t.float() / 73727 - 1).abs() < 0.005).all() for t in (y, dw))


@gpu_backends
def test_a_fresh_thread(backend):
    inputs, config = problem([100, 156], 256, 256, "cuda"), Config(backend=backend)
    # With its memory freed, the thread's allocations need no CUDA call, so the first is ours.
    expected = [t.cpu() for t in (moe_mx.quantize(inputs[0], backend=backend).dequantize(), *run(*inputs, config))]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        quantized = first.submit(moe_mx.quantize, inputs[0], backend=backend).result()
        results = second.submit(run, *inputs, config).result()
    assert_same([t.cpu() for t in (quantized.dequantize(), *results)], expected)


@gpu_backends
def test_threads_on_their_own_streams(backend):
    problems = [layer_problem(300 + 50 * i, 256, 128, 4, 2, "cuda", Config(backend=backend)) for i in range(4)]
    expected = [run_layer(*each) for each in problems]
    torch.cuda.synchronize()

    def work(each):
        layer, x, *rest = each
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(20_000_000)  # a kernel on any other stream would find the zeros
            results = run_layer(layer, late.copy_(x), *rest)
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(work, problems), expected, strict=True):
            assert_same(results, wanted)


@pytest.mark.gpu
def test_another_context_than_the_tensors_is_left_current():
    """What another current GPU looks like to the driver, on a machine with one."""
    from cuda.bindings import driver

    x = torch.randn(256, 256, device="cuda")
    expected = moe_mx.quantize(x, backend="cuda").dequantize()
    moe_mx.quantize(-x, backend="cuda")  # frees memory for the next call, with other bytes in it
    failed, other = driver.cuCtxCreate(None, 0, driver.cuCtxGetDevice()[1])
    try:
        quantized = moe_mx.quantize(x, backend="cuda")
        assert not failed and int(driver.cuCtxGetCurrent()[1]) == int(other)
    finally:
        driver.cuCtxDestroy(other)
    assert torch.equal(quantized.dequantize(), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_than_the_current_one():
    inputs = problem([100, 156], 256, 256, "cuda:0")
    assert_same([t.to(0) for t in run(*(t.to(1) for t in inputs))], run(*inputs))
    assert torch.cuda.current_device() == 0


@fast_backends
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("case", ["rows", "weights", "layer"])
def test_over_two_billion_elements(backend, case):
    config = Config("shared", backend=backend)

    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    if case == "rows":
        x, w, dy = random(300032, 7168), random(2, 7168, 256), random(300032, 256)
        codes = moe_mx.quantize(x, backend=backend).data[-64:].view(torch.uint8)
        assert torch.equal(codes, moe_mx.quantize(x[-64:], backend="torch").data.view(torch.uint8))
        results = run(x, w, dy, offsets([299832, 200], "cuda"), config)
    elif case == "weights":
        x, w, dy = random(200, 2048), random(160, 2048, 7168), random(200, 7168)
        results = run(x, w, dy, offsets([0] * 159 + [200], "cuda"), config)
    else:
        layer, x, _, weights, dy = layer_problem(4200, 256, 4096, 64, 64, "cuda", config)
        index = torch.arange(64, device="cuda").repeat(4200, 1)
        whole = run_layer(layer, x, index, weights, dy)
        last = run_layer(layer, x, index[:, -1:], weights[:, -1:], dy)
        tail = run_layer(layer, x[-50:], index[-50:], weights[-50:], dy[-50:])
        assert_same([whole[0][-50:], whole[1][-50:], whole[3][-1], whole[4][-1]], [*tail[:2], last[3][-1], last[4][-1]])
        results = None
    if results:
        expected = oracle.grouped_mm(x[-200:], w[-1:], dy[-200:], offsets([200], "cuda"), "shared")
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual[-len(wanted) :], wanted)
