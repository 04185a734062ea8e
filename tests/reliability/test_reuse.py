"""`reuse_weights` around a whole run: it saves work, and never gives a stale or a foreign weight."""

import copy
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx.formats import reuse
from tests.helpers import assert_same, devices, layer_problem, offsets, run_layer


def kept():
    """How many operands the open scope holds."""
    weights = [weight for views in reuse._scope().storages.values() for weight in views.values()]
    return sum(use.operand is not None for weight in weights for use in weight.uses.values())


def unscoped(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def fused_step(layer):
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()


def step_of_a_master_copy(layer):
    master = copy.deepcopy(layer).float()
    fused_step(master)
    layer.down_proj.data.copy_(master.down_proj)


def copy_in_inference_mode(layer):
    with torch.inference_mode():
        layer.down_proj.copy_(-layer.down_proj)


@devices
@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        step_of_a_master_copy,
        copy_in_inference_mode,
        lambda layer: unscoped(fused_step, layer),
        lambda layer: layer.load_state_dict({name: -t for name, t in layer.state_dict().items()}),
        lambda layer: setattr(layer.down_proj, "data", torch.randn_like(layer.down_proj)),
    ],
)
def test_the_scope_follows_the_weights(device, change):
    layer, *inputs = layer_problem(100, 64, 32, 4, 2, device)
    with moe_mx.reuse_weights():
        for _ in range(2):
            before = run_layer(layer, *inputs)
            assert_same(run_layer(layer, *inputs), before)
            assert kept() == 4
            change(layer)
            after = run_layer(layer, *inputs)
            assert_same(after, unscoped(run_layer, layer, *inputs))
            assert not torch.equal(after[0], before[0])


@devices
def test_weights_made_in_inference_mode_are_followed(device):
    with torch.inference_mode(), moe_mx.reuse_weights():
        layer, x, index, weights, _ = layer_problem(100, 64, 32, 4, 2, device)
        before = layer(x, index, weights)
        layer.down_proj.copy_(-layer.down_proj)
        assert_same([layer(x, index, weights)], [-before])


@devices
def test_another_threads_calls_are_out_of_reach(device):
    layer, *inputs = layer_problem(100, 64, 32, 4, 2, device)
    with moe_mx.reuse_weights():
        before = run_layer(layer, *inputs)
        layer.down_proj.data.neg_()  # which the scope cannot see
        y, dx, *_ = unscoped(run_layer, layer, *inputs)
    assert_same([y, dx], [-before[0], -before[1]])


def test_scopes_of_two_threads_end_on_their_own():
    layer, *inputs = layer_problem(100, 64, 32, 4, 2, "cpu")

    def visit():
        with moe_mx.reuse_weights():
            run_layer(layer, *inputs)

    with moe_mx.reuse_weights():
        (thread := threading.Thread(target=visit)).start()
        thread.join()
        assert kept() == 0
        visit()
        assert kept() == 4
    assert reuse._scope() is None


@devices
def test_weights_used_once_a_step_stop_being_kept(device):
    layer, *inputs = layer_problem(100, 64, 32, 4, 2, device)
    with moe_mx.reuse_weights():
        counts = []
        for micro_batches in (1, 1, 2, 1):
            for _ in range(micro_batches):
                run_layer(layer, *inputs)
            counts.append(kept())
            fused_step(layer)
    assert counts == [4, 0, 4, 4]


@devices
def test_a_temporary_is_not_kept(device):
    x, w = torch.randn(2, 8, 32, device=device), torch.nn.Parameter(torch.randn(1, 32, 32, device=device))
    with moe_mx.reuse_weights():
        temporary = w * 2
        moe_mx.grouped_mm(x[0].requires_grad_(), temporary, offs=offsets([8], device)).backward(x[1])
        assert kept() == 0
        moe_mx.linear(x, w[0])
        assert kept() == 1
        del w, temporary
        gc.collect()
        assert kept() == 0


@devices
@pytest.mark.parametrize("training", [False, True])
def test_compiled_layers_keep_their_own_weights(device, training):
    """Inductor casts each layer's weights into one and the same buffer."""
    torch.compiler.reset()
    ws = [torch.nn.Parameter(torch.randn(4, 64, 64, device=device) / 8) for _ in range(3)]
    x, offs = torch.randn(50, 64, device=device, dtype=torch.bfloat16), offsets([20, 0, 10, 20], device)

    def layer(x, w):
        return moe_mx.grouped_mm(x, w.bfloat16(), offs=offs)

    def chain(x):
        for w in ws:
            x = checkpoint(layer, x, w, use_reentrant=False) if training else layer(x, w)
        return x

    def results(forward):
        with torch.set_grad_enabled(training):
            y = forward(x)
        return (y, *torch.autograd.grad(y, ws, x)) if training else (y,)

    expected = results(chain)
    with moe_mx.reuse_weights():
        assert_same(results(torch.compile(chain, fullgraph=True)), expected)


@devices
def test_a_compiled_layer_reuses_its_parameters(device):
    torch.compiler.reset()
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 4, 2, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with moe_mx.reuse_weights():
        for _ in range(2):
            assert_same(run_layer(compiled, x, index, weights, dy), unscoped(run_layer, layer, x, index, weights, dy))
            assert_same(run_layer(compiled, x, index, weights, dy), unscoped(run_layer, layer, x, index, weights, dy))
            assert kept() == 4
            fused_step(layer)


@pytest.mark.gpu
def test_inductors_cuda_graphs_work_inside_the_scope():
    torch.compiler.reset()
    layer, *inputs = layer_problem(100, 64, 32, 4, 2, "cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with moe_mx.reuse_weights():
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_same(run_layer(compiled, *inputs), run_layer(layer, *inputs))
            fused_step(layer)


def test_a_scope_gives_back_the_references_that_it_took_and_no_more():
    with moe_mx.reuse_weights():
        spare = [reuse._scope()] * 3
    plain = [object()] * 3
    counts = [sys.getrefcount(each[0]) for each in (spare, plain)]
    assert counts[0] == counts[1]
