"""Sharded experts against the same experts on one rank, with the routing given."""

import copy
import itertools
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import moe_mx
from moe_mx import Config
from moe_mx.nn.baseline import Bf16Experts
from tests.helpers import assert_close, gpu, layer_problem
from tests.parallel.ranks import assert_same_gradients, bytes_sent, my_rows, on_ranks, whole, world_mesh

# Quantization itself moves these results by 0.05 or more. Ranks round their partial sums, and cut other tiles.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 1e-2, torch.float16: 1e-2}

settings = pytest.mark.parametrize(
    ("ranks", "device", "group"),
    [(2, "cpu", "gloo"), (4, "cpu", "gloo"), gpu(2, "cuda", "gloo"), gpu(1, "cuda", "nccl")],
)


def uneven(ranks):
    return [150, 0, 1, 69][:ranks] if ranks > 2 else [150, 70][:ranks]


def compare(layer, x, index, weights, dy, sizes, mesh=None, tolerance=None, sharded=None, **options):
    """Each rank's loss is the sum of its y * dy, and the one-rank loss is the mean of those."""
    if sharded is None:
        sharded = moe_mx.expert_parallel(copy.deepcopy(layer), mesh or world_mesh(x.device.type), **options)
    tolerance, rows, results = tolerance or TOLERANCE[x.dtype], my_rows(sizes), []
    for module, part in ((layer, slice(None)), (sharded, rows)):
        module.zero_grad()
        inputs = [t[part].detach().requires_grad_(t.is_floating_point()) for t in (x, index, weights)]
        y = module(*inputs)
        y.backward(dy[part].to(y.dtype))
        results.append((y.detach(), inputs[0].grad, inputs[2].grad))
    for name, expected, actual in zip(("y", "dx", "dweights"), *results, strict=True):
        assert actual.dtype == expected.dtype, name
        assert_close(actual, expected[rows], tolerance, f"{name} with {options}")
    for parameter in layer.parameters():
        if parameter.grad is not None:
            parameter.grad /= len(sizes)
    assert_same_gradients(sharded, layer, tolerance)
    return sharded


@settings
@on_ranks
def test_fused_experts_match_one_rank(ranks, device, group):
    sizes = uneven(ranks)
    for scales, wire, chunks in itertools.product(("strict", "shared"), ("mxfp8", "bf16"), (1, 3)):
        problem = layer_problem(sum(sizes), 160, 64, 8, 3, device, Config(scales=scales))
        sharded = compare(*problem, sizes, wire=wire, chunks=chunks)
    assert isinstance(sharded.down_proj, DTensor) and sharded.down_proj.to_local().shape == (8 // ranks, 160, 64)
    assert sharded.down_proj.to_local().untyped_storage().nbytes() == sharded.down_proj.nbytes // ranks
    for hidden, intermediate, k, dtype in ((70, 45, 1, torch.float32), (64, 72, 4, torch.float16)):
        compare(*layer_problem(sum(sizes), hidden, intermediate, 4, k, device, dtype=dtype), sizes)


@settings
@on_ranks
def test_lopsided_routing(ranks, device, group):
    """An idle rank has gradients of zero, not None, and nothing hangs."""
    for config, chunks in ((Config(), 1), (Config(), 2), (Config(wgrad="high"), 1)):
        layer, x, index, weights, dy = layer_problem(64 * ranks, 64, 32, 8, 2, device, config)
        sharded = moe_mx.expert_parallel(copy.deepcopy(layer), world_mesh(device), chunks=chunks)
        routings = {
            "all to expert 0": torch.zeros_like(index),
            "half unused": index.masked_fill(torch.rand_like(weights) < 0.5, 8),
            "all unused": torch.full_like(index, 8),
            "int32, transposed": index.int().T.contiguous().T,
        }
        for ids in routings.values():
            compare(layer, x, ids, weights, dy, [64] * ranks, sharded=sharded)
        for sizes in ([0] * (ranks - 1) + [40], [1] + [0] * (ranks - 1), [0] * ranks):
            compare(layer, *(t[: sum(sizes)] for t in (x, index, weights, dy)), sizes, sharded=sharded)


@pytest.mark.parametrize("ranks", [3])
@on_ranks
def test_a_rank_count_that_is_no_power_of_two(ranks):
    """Dividing by three changes how the backward pass's operands round, so the judge is the unquantized layer."""
    layer, *inputs = layer_problem(300, 64, 64, 6, 2, "cpu")
    baseline = Bf16Experts(6, 64, 64, dtype=torch.bfloat16)
    baseline.load_state_dict(layer.state_dict())
    compare(baseline, *inputs, [100] * 3, tolerance=0.09, sharded=moe_mx.expert_parallel(layer, world_mesh()))


@settings
@on_ranks
def test_the_unquantized_baseline_stays_unquantized(ranks, device, group):
    _, x, index, weights, dy = layer_problem(sum(uneven(ranks)), 64, 32, 8, 2, device)
    layer = Bf16Experts(8, 64, 32, device=device, dtype=torch.bfloat16)
    compare(layer, x, index, weights, dy, uneven(ranks))
    assert not any("quantize" in choice.request.op for choice in moe_mx.kernels_used())


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, "cpu"), gpu(2, "cuda")])
@on_ranks
def test_experts_split_along_their_width(ranks, device):
    sizes = uneven(ranks)
    mesh = world_mesh(device) if ranks == 2 else init_device_mesh(device, (2, 2), mesh_dim_names=("expert", "width"))
    for config, chunks in ((Config(scales="shared"), 1), (Config(scales="strict"), 2), (Config(wgrad="high"), 1)):
        problem = layer_problem(sum(sizes), 64, 256, 4, 2, device, config)
        sharded = compare(*problem, sizes, mesh, split_width=True, chunks=chunks)
    assert sharded.gate_up_proj.to_local().shape == (8 // ranks, 2, 128, 64)


@on_ranks
def test_autocast_main_grad_and_frozen_parts():
    layer, x, index, weights, dy = layer_problem(220, 64, 32, 4, 2, "cpu", dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        compare(layer, x, index, weights, dy, uneven(2), tolerance=1e-2)

    rows = my_rows(uneven(2))
    for layer.config in (Config(wgrad="high"), Config()):
        sharded = compare(layer, x, index, weights, dy, uneven(2))
        sharded.zero_grad()
        sharded.use_main_grad = True
        for parameter in sharded.parameters():
            parameter.main_grad = torch.zeros_like(parameter)
        for _ in range(2):
            sharded(x[rows], index[rows], weights[rows]).backward(dy[rows])
        for parameter, expected in zip(sharded.parameters(), layer.parameters(), strict=True):
            assert parameter.grad is None
            assert_close(whole(parameter.main_grad), 2 * expected.grad)

    for name in ("gate_up_proj", "down_proj"):
        layer.get_parameter(name).requires_grad_(False)
        sharded = compare(layer, x, index, weights, dy, uneven(2))
    with torch.inference_mode():
        assert_close(sharded(x[rows], index[rows], weights[rows]), layer(x, index, weights)[rows])


@on_ranks
def test_a_gradient_that_one_rank_needs_is_computed_by_all():
    for wgrad in ("mxfp8", "high"):
        layer, x, index, weights, dy = layer_problem(40, 64, 32, 4, 2, "cpu", Config(wgrad=wgrad))
        expected = torch.autograd.grad(layer(x.requires_grad_(), index, weights), x, dy)[0]
        moe_mx.expert_parallel(layer.requires_grad_(False), world_mesh())
        if dist.get_rank():
            layer(x.detach()[:0], index[:0], weights[:0]).sum().backward()
        else:
            layer(x, index, weights).backward(dy)
            assert_close(x.grad, expected, 1e-2)


@on_ranks
def test_a_dispatch_takes_at_most_53_percent_of_the_bytes_of_bf16():
    for hidden, k in ((2048, 1), (2048, 8), (2880, 4), (7168, 2)):
        layer, x, index, weights, dy = layer_problem(32, hidden, 8, 2 * k, k, "cpu")
        moe_mx.expert_parallel(layer, world_mesh())
        with bytes_sent() as forward:
            y = layer(x, index, weights)
        with bytes_sent() as backward:
            y.backward(dy)
        # A token goes once to a rank. The yardstick is those tokens alone, without their ids and weights.
        copies = sum(len(set(owners)) for owners in (index // k).tolist())
        bf16 = copies * hidden * 2
        *dispatch, _ = forward
        assert 0.5 * bf16 < sum(dispatch) <= 0.53 * bf16
        assert sum(backward) == copies * (hidden + math.ceil(hidden / 32))


@on_ranks
def test_memory_follows_the_slots_in_use():
    layer, x, index, weights, _ = layer_problem(100, 64, 256, 16, 8, "cpu")
    moe_mx.expert_parallel(layer, world_mesh())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda _: None):
        layer(x, index, weights)
    assert (2 * int((index // 8 == dist.get_rank()).sum()), 512) in saved


@on_ranks
def test_later_chunks_travel_while_the_first_is_computed():
    layer, x, index, weights, dy = layer_problem(90, 64, 32, 4, 2, "cpu")
    moe_mx.expert_parallel(layer, world_mesh(), chunks=3)
    events, start, gemm = [], dist.all_to_all_single, moe_mx.kernels.ops.grouped_gemm

    def logged_start(*arguments, async_op=False, **options):
        work = start(*arguments, async_op=async_op, **options)
        events.append("s" if async_op else "S")
        return work and mock.Mock(wait=lambda: (events.append("w"), work.wait()))

    with (
        mock.patch.object(dist, "all_to_all_single", logged_start),
        mock.patch.object(moe_mx.kernels.ops, "grouped_gemm", lambda *a: (events.append("G"), gemm(*a))),
    ):
        layer(x.requires_grad_(), index, weights).backward(dy)
    one_pass = "ss" * 3 + "wwGGs" * 3 + "www"
    assert "".join(events) == "S" + one_pass + one_pass


@pytest.mark.parametrize(("ranks", "device", "group"), [gpu(1, "cuda", "nccl")])
@on_ranks
def test_one_host_sync_a_layer(ranks, device, group):
    for config, chunks in ((Config(), 1), (Config(), 2), (Config(wgrad="high"), 1)):
        layer = moe_mx.MoE(256, 128, 8, 2, config=config, balance="loss", device=device, dtype=torch.bfloat16)
        moe_mx.expert_parallel(layer, world_mesh(device), chunks=chunks)
        x = torch.randn(500, 256, device=device, dtype=torch.bfloat16, requires_grad=True)
        layer(x).sum().backward()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = layer(x)
        torch.cuda.set_sync_debug_mode("error")
        y.sum().backward()
        moe_mx.parallel.clip_grad_norm_(layer.parameters(), 1.0)
        torch.cuda.set_sync_debug_mode("default")
        syncs = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
        assert len(syncs) == 1, syncs
    assert {choice.kernel.backend for choice in moe_mx.kernels_used() if "gemm" in choice.request.op} == {"cuda"}
