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
from moe_mx.kernels.activations import NAMED
from moe_mx.kernels.plans import top_of_class
from moe_mx.nn.baseline import Bf16Experts
from tests.helpers import assert_close, gpu, layer_problem
from tests.parallel.ranks import Collectives, assert_same_gradients, bytes_sent, my_rows, on_ranks, whole, world_mesh

# Quantization itself moves these results by 0.05 or more. Ranks round their partial sums, and cut other tiles.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 1e-2, torch.float16: 1e-2}
QUANTIZED_DY = 4e-2  # the down bias, and through it the routing weights, then see the output gradient as codes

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


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), gpu(2, "cuda")])
@on_ranks
def test_every_activation_with_biases_matches_one_rank(ranks, device):
    sizes = [50, 20]
    _, *inputs = layer_problem(sum(sizes), 64, 32, 4, 2, device)
    for number, activation in enumerate([*NAMED, torch.nn.functional.mish]):
        config = Config(scales="shared", saved=("high", "mxfp8")[number == 1])
        layer = moe_mx.Experts(4, 64, 32, activation=activation, bias=True, config=config, device=device).bfloat16()
        for bias in (layer.get_parameter(f"{layer.up_name}_bias"), layer.down_proj_bias):
            torch.nn.init.normal_(bias, std=0.3)
        moe_mx.kernels_used(reset=True)
        sharded = compare(layer, *inputs, sizes, wire="bf16", chunks=2 if number % 2 else 1)
        if isinstance(activation, str):
            sharded = compare(layer, *inputs, sizes, tolerance=QUANTIZED_DY)
            moe_mx.kernels_used(reset=True)
            sharded(*inputs[:3])
            ran = {choice.request.op for choice in moe_mx.kernels_used()}
            assert {"activate", "add_bias"} <= ran and "dequantize" not in ran


@on_ranks
def test_a_copy_of_a_sharded_layer_stands_alone():
    layer, x = moe_mx.expert_parallel(moe_mx.MoE(64, 32, 4, 2), world_mesh()), torch.randn(9, 64)
    twin = copy.deepcopy(layer)
    expected = layer(x).detach()
    with torch.no_grad():
        layer.experts.down_proj.zero_()
    twin(x).sum().backward()
    assert torch.equal(twin(x), expected) and not layer(x).any()
    assert whole(twin.experts.down_proj.grad).any() and layer.experts.down_proj.grad is None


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
        assert sum(backward) == copies * (hidden + 16 * math.ceil(hidden / 32 / 16))


@on_ranks
def test_every_message_has_rows_of_16n_bytes():
    for wire, hidden, k in (("mxfp8", 96, 3), ("bf16", 70, 1)):
        layer, x, index, weights, dy = layer_problem(9, hidden, 8, 4, k, "cpu")
        moe_mx.expert_parallel(layer, world_mesh(), wire=wire)
        with Collectives() as seen:
            layer(x.requires_grad_(), index, weights.requires_grad_()).backward(dy)
        messages = seen.inputs("all_to_all_single")
        assert len(messages) == 6 + (wire == "mxfp8")
        assert all(rows.shape[1] * rows.itemsize % 16 == 0 for rows in messages)


@on_ranks
def test_memory_follows_the_slots_in_use():
    layer, x, index, weights, _ = layer_problem(100, 64, 256, 16, 8, "cpu")
    moe_mx.expert_parallel(layer, world_mesh())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda _: None):
        layer(x, index, weights)
    assert (top_of_class(2 * int((index // 8 == dist.get_rank()).sum())), 512) in saved


def events(step):
    """A letter for each trade of sizes, start of an all-to-all, wait for one, and GEMM of forward or dgrad."""
    calls, gemm = [], moe_mx.kernels.ops.grouped_gemm
    with (
        Collectives(calls),
        mock.patch.object(moe_mx.kernels.ops, "grouped_gemm", lambda *a: (calls.append(("gemm", a)), gemm(*a))),
    ):
        step()
    letters = {"alltoall_base_": "S", "all_to_all_single": "s", "wait_tensor": "w", "gemm": "G"}
    return "".join(letters[name] for name, _ in calls)


@on_ranks
def test_later_chunks_travel_while_the_first_is_computed():
    layer, x, index, weights, dy = layer_problem(90, 64, 32, 4, 2, "cpu")
    moe_mx.expert_parallel(layer, world_mesh(), chunks=3)
    one_pass = "ss" * 3 + "wwGGs" * 3 + "www" + "w"
    assert events(lambda: layer(x.requires_grad_(), index, weights).backward(dy)) == "S" + one_pass + one_pass


@pytest.mark.parametrize("capacity", [None, 2.0])
@on_ranks
def test_the_shared_expert_runs_while_tokens_travel(capacity):
    layer = moe_mx.MoE(64, 32, 4, 2, shared_intermediate_size=32)
    moe_mx.expert_parallel(layer, world_mesh(), capacity=capacity)
    x = torch.randn(20, 64, requires_grad=True)
    layer(x)
    forward, backward = "ss" + "GG" + "wwGGsw", "sswwGGss" + "GG" + "ww"
    assert events(lambda: layer(x).sum().backward()) == "S" * (capacity is None) + forward + backward


@pytest.mark.parametrize(("ranks", "device", "group"), [gpu(1, "cuda", "nccl")])
@on_ranks
def test_one_host_sync_a_layer(ranks, device, group):
    for config, chunks in ((Config(), 1), (Config(), 2), (Config(wgrad="high"), 1)):
        layer = moe_mx.MoE(256, 128, 8, 2, config=config, balance="loss", device=device, dtype=torch.bfloat16)
        moe_mx.set_router_loss_factor(layer, 1)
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
