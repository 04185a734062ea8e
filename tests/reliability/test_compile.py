"""torch.compile, activation checkpointing, CUDA graphs and the operators under them."""

import copy
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moe_mx
from moe_mx import Config
from moe_mx.functional.mlp import sorted_expert_mlp
from moe_mx.kernels.cuda.runtime import driver
from tests.helpers import (
    assert_close,
    assert_same,
    devices,
    gpu_backends,
    layer_problem,
    moe_problem,
    offsets,
    problem,
    run,
    run_layer,
    run_moe,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def saving(wanted):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if wanted(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}


CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective, saving ours": saving(lambda op: op.namespace == "moe_mx"),
    "selective, saving mm": saving(lambda op: op is torch.ops.aten.mm.default),
}


@devices
def test_graphs_and_kernels_stop_growing_with_new_token_counts(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(moe_mx.grouped_mm, fullgraph=True, backend=counter)
    for rows in (256, 4096, 384, 1000, 1001, 77, 2500, 9000):
        inputs = problem([rows // 3, rows - rows // 3], 64, 96, device)
        assert_same(run(*inputs, fn=compiled), run(*inputs))
        if rows == 4096:  # small and large loads have GEMMs of their own
            kernels = driver.load.cache_info().currsize
    assert counter.frame_count == 2 and driver.load.cache_info().currsize == kernels
    y, _, dw = run(*problem([0, 0], 64, 96, device), fn=compiled)
    assert y.shape == (0, 96) and not dw.any()


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_compiled_moe_follows_eager(device, wgrad):
    layer, *_ = moe_problem(1, device, Config(wgrad=wgrad), balance="loss", shared_intermediate_size=32)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(twin := copy.deepcopy(layer), fullgraph=True, backend=counter)
    for tokens in (100, 130, 257, 300):
        _, x, dy = moe_problem(tokens, device)
        for actual, expected in zip(run_moe(compiled, x, dy), run_moe(layer, x, dy), strict=True):
            assert_close(actual, expected)
    assert counter.frame_count == 2 and torch.equal(twin.update_balance(), layer.update_balance())


@devices
@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_checkpointing_replays_the_same_bits_and_counts_once(device, kind):
    layer, x, dy = moe_problem(150, device, balance="loss")
    expected, load = run_moe(layer, x, dy), layer.update_balance()
    assert_same(run_moe(layer, x, dy, lambda x: checkpoint(layer, x, **CHECKPOINTING[kind])), expected)
    assert torch.equal(layer.update_balance(), load) and load.sum() == 300


@devices
@pytest.mark.parametrize("kind", ["non-reentrant", "selective, saving ours"])
def test_checkpointing_compiles_to_one_graph(device, kind):
    layer, x, dy = moe_problem(150, device, dtype=torch.float32, balance="bias")
    expected, load = run_moe(layer, x, dy), layer.update_balance()
    layer.router.bias.zero_()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(lambda x: checkpoint(layer, x, **CHECKPOINTING[kind]), fullgraph=True, backend=counter)
    for actual, wanted in zip(run_moe(layer, x, dy, compiled), expected, strict=True):
        assert_close(actual, wanted)
    assert counter.frame_count == 1 and torch.equal(layer.update_balance(), load)


@devices
def test_compiled_main_grad_accumulates(device):
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 3, 2, device)
    expected = run_layer(layer, x, index, weights, dy)[3:]
    layer.use_main_grad = True
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for _ in range(2):
        compiled(x.requires_grad_(), index, weights).backward(dy)
    for parameter, once in zip(layer.parameters(), expected, strict=True):
        assert_close(parameter.main_grad, 2 * once.float())


def captured(step):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = step()
    return graph, results


@gpu_backends
def test_a_cuda_graph_follows_new_offsets_and_weights(backend):
    x, w, dy, offs = problem([100, 200, 212], 160, 256, "cuda")
    step = functools.partial(run, x, w, dy, offs, Config(backend=backend))
    graph, results = captured(step)
    for sizes in ([512, 0, 0], [1, 129, 3], [0, 0, 0]):
        offs.copy_(offsets(sizes, "cuda"))
        w.normal_()
        graph.replay()
        assert_same(results, step())


@gpu_backends
def test_a_cuda_graph_follows_new_routing(backend):
    layer, x, dy = moe_problem(300, "cuda", Config(backend=backend), balance="loss")
    graph, results = captured(lambda: run_moe(layer, x, dy))
    x.normal_()
    graph.replay()
    assert_same(results, run_moe(layer, x, dy))


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moe_mx":
            self.calls.append((op, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)))
        return op(*args, **kwargs or {})


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_opcheck(device, wgrad):
    layer, x, dy = moe_problem(40, device, Config(wgrad=wgrad))
    a, w, dc, offs = problem([20, 0, 30], 40, 24, device)
    with OurCalls() as ours:
        run_moe(layer, x, dy)
        if wgrad == "mxfp8":
            bias, main_grad = torch.ones(3, 24, device=device, requires_grad=True), torch.zeros(w.shape, device=device)
            moe_mx.grouped_mm(a, w.requires_grad_(), offs=offs, bias=bias, main_grad=main_grad).backward(dc)
    calls = dict(ours.calls)
    assert len(calls) == 4
    for op, args in calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@devices
def test_opcheck_with_quantized_operands(device):
    x, w, _, offs = problem([20, 0, 30], 64, 24, device)
    with OurCalls() as ours:
        moe_mx.grouped_mm(moe_mx.quantize(x), moe_mx.quantize(w, -2), offs=offs)
    assert torch.ops.moe_mx._project.default in dict(ours.calls)
    for op, args in dict(ours.calls).items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@devices
@pytest.mark.parametrize("route", ["grouped_mm", "sorted", "routed"])
def test_a_row_count_may_come_from_a_tensors_values(device, route):
    layer, x, index, weights, dy = layer_problem(60, 64, 32, 2, 2, device)

    def forward(x, counts):
        a, b = counts.tolist()
        rows, offs = torch.arange(a + b, device=device), counts.cumsum(0).int()
        if route == "grouped_mm":
            y = moe_mx.grouped_mm(x[rows], layer.gate_up_proj.mT, offs=offs)
        elif route == "sorted":
            y = sorted_expert_mlp(x[rows], offs, weights[rows, 0], layer.mlp())
        else:
            y = layer(x[rows], index[rows], weights[rows])
        return torch.zeros_like(x).index_copy(0, rows, y)

    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    for counts in torch.tensor([[20, 30], [0, 1]], device=device):
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            outputs = [f(x.requires_grad_(), counts) for f in (compiled, forward)]
        assert_same(*((y, *torch.autograd.grad(y, (x, layer.gate_up_proj), dy)) for y in outputs))


@devices
@pytest.mark.parametrize(("activation", "saved"), [("gpt_oss", "high"), ("relu2", "mxfp8")])
def test_activations_and_biases_compile_for_any_size(device, activation, saved):
    layer, *inputs = layer_problem(50, 64, 40, 4, 2, device, Config(saved=saved), activation=activation, bias=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(run_layer(compiled, *inputs), run_layer(layer, *inputs))
    with OurCalls() as ours:
        run_layer(layer, *inputs)
    for op, args in ours.calls:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
