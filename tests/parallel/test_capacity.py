"""The exchange of fixed size, against the exact one."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx import Config, parallel
from moe_mx.nn.baseline import Bf16Experts
from tests.helpers import assert_close, assert_same, gpu, layer_problem, run_layer, run_moe
from tests.parallel.models import Model
from tests.parallel.ranks import Collectives, on_ranks, world_mesh
from tests.parallel.test_layout import compare

settings = pytest.mark.parametrize(
    ("ranks", "device", "group"), [(2, "cpu", "gloo"), (4, "cpu", "gloo"), gpu(1, "cuda", "nccl")]
)


def plain(results):
    return [t.to_local() if hasattr(t, "to_local") else t for t in results]


def both(layer, mesh, capacity, **options):
    return (moe_mx.expert_parallel(copy.deepcopy(layer), mesh, capacity=each, **options) for each in (None, capacity))


def own_inputs(*sizes):
    torch.manual_seed(1 + dist.get_rank())
    return layer_problem(*sizes)[1:]


@settings
@on_ranks
def test_it_gives_the_bits_of_the_exact_exchange(ranks, device, group):
    cases = [
        ({"config": Config(scales="shared")}, {}),
        ({"config": Config(scales="strict", saved="mxfp8"), "activation": "gpt_oss", "bias": True}, {"wire": "bf16"}),
        ({"config": Config(wgrad="high")}, {}),
    ]
    layers = [moe_mx.Experts(8, 72, 64, device=device, dtype=torch.bfloat16, **options) for options, _ in cases]
    x, index, weights, dy = own_inputs(60, 72, 64, 8, 3, device)
    routings = [index, index.masked_fill(torch.rand_like(weights) < 0.3, 8).int(), torch.full_like(index, 8)]
    for layer, (_, options) in zip(layers, cases, strict=True):
        exact, fixed = both(layer, world_mesh(device), 1.6, **options)
        for ids in routings:
            expected = plain(run_layer(exact, x, ids, weights, dy))
            assert_same(plain(run_layer(fixed, x, ids, weights, dy)), expected)
        assert parallel.capacity_needed(fixed) == pytest.approx(parallel.capacity_needed(exact))
        assert fixed(x[:0], index[:0], weights[:0]).shape == (0, 72)
    if ranks == 4:
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("expert", "width"))
        exact, fixed = both(layers[0], mesh, 1.5, split_width=True)
        assert_same(*(plain(run_layer(each, x, index, weights, dy)) for each in (fixed, exact)))


@pytest.mark.parametrize(
    ("ranks", "device", "group", "backend"),
    [(2, "cpu", "gloo", "inductor"), (4, "cpu", "gloo", "aot_eager"), gpu(1, "cuda", "nccl", "aot_eager")],
)
@on_ranks
def test_a_layer_compiles_as_one_graph(ranks, device, group, backend):
    layer = moe_mx.MoE(64, 32, 8, 2, shared_intermediate_size=32, balance="loss", device=device)
    moe_mx.set_router_loss_factor(layer, 1)
    exact, fixed = both(layer, world_mesh(device), 2.0)
    compiled = torch.compile(lambda x: checkpoint(fixed, x, use_reentrant=False), fullgraph=True, backend=backend)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(2):
        x, dy = torch.randn(2, 48, 64, device=device)
        results = plain(run_moe(fixed, x, dy, compiled)), plain(run_moe(exact, x, dy))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, 1e-4 if backend == "aot_eager" else 5e-3)
    assert parallel.capacity_needed(fixed) == pytest.approx(parallel.capacity_needed(exact))


@on_ranks
def test_the_generic_route_compiles_for_any_number_of_tokens():
    layer = moe_mx.Experts(4, 64, 32, activation=torch.tanh, dtype=torch.bfloat16)
    (exact, fixed), (x, index, weights, dy) = both(layer, world_mesh(), 2.0), own_inputs(30, 64, 32, 4, 2, "cpu")
    results = []
    for t in (x, index, weights):
        torch._dynamo.mark_dynamic(t, 0)
    for module, forward in ((exact, exact), (fixed, torch.compile(fixed, fullgraph=True, backend="aot_eager"))):
        y = forward(x.requires_grad_(), index, weights.requires_grad_())
        results.append(plain([y, *torch.autograd.grad(y, (x, weights, *module.parameters()), dy)]))
    assert_same(*results)


@on_ranks
def test_an_overflow_shows_as_nan_and_in_the_needed_capacity():
    layer, x, _, weights, dy = layer_problem(60, 64, 32, 4, 2, "cpu")
    exact, fixed = both(layer, world_mesh(), 1.0)
    balanced = torch.tensor(list(itertools.combinations(range(4), 2)) * 10)  # 50 copies and 60 slots for each rank
    routings = [
        (balanced, 1.0, []),
        (torch.tensor([[0, 2]] * 60), 60 / 50, range(51, 60)),  # room for 50 copies, and one from rounding up
        (torch.tensor([[0, 1]] * 40 + [[4, 4]] * 20), 80 / 60, range(30, 40)),  # room for 60 slots
    ]
    for lopsided, needed, lost in routings:
        index = lopsided if dist.get_rank() else balanced
        (y, dx, *_), expected = run_layer(fixed, x, index, weights, dy), exact(x, index, weights)
        broken = y.isnan().any(1)
        assert broken.nonzero().flatten().tolist() == (list(lost) if dist.get_rank() else [])
        assert y[broken].isnan().all() and dx[broken].isnan().all() and torch.equal(y[~broken], expected[~broken])
        assert parallel.capacity_needed(fixed) == pytest.approx(needed) == parallel.capacity_needed(exact)
        _, roomy = both(layer, world_mesh(), needed)
        assert torch.equal(roomy(x, index, weights), expected)
    assert parallel.capacity_needed(fixed) == 0
    balanced[7, 1] = 5
    assert fixed(x, balanced, weights).isnan().any(1).nonzero().tolist() == [[7]]


@on_ranks
def test_no_size_depends_on_the_routing():
    layer, x, index, weights, dy = layer_problem(48, 64, 32, 8, 1, "cpu")
    moe_mx.expert_parallel(layer, world_mesh(), capacity=1.25)(x, index, weights)
    for ids in (index, index % 2):
        with Collectives() as seen:
            run_layer(layer, x, ids, weights, dy)
        assert {name for name, _ in seen.calls} == {"all_to_all_single", "wait_tensor"}
        assert seen.inputs("all_to_all_single", 1) == [[30, 30]] * 7


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_a_layout_with_a_capacity(ranks):
    reference = Model(balance="loss")
    model = copy.deepcopy(reference)
    model.checkpointing = {"use_reentrant": False}
    arranged = parallel.Layout("cpu", 2, capacity=2.0)
    for module in (*model.blocks, model):
        arranged.fully_shard(module)
    compare(model, reference, [32] * 4)
    assert 1 < parallel.capacity_needed(model) <= 2


@on_ranks
def test_mistakes():
    layer, x, index, weights, _ = layer_problem(8 + dist.get_rank(), 32, 32, 4, 2, "cpu")
    for module, options, message in (
        *((layer, {"capacity": bad}, "but must be None or a finite number above 0") for bad in (0, "2", torch.inf)),
        (layer, {"capacity": 2, "chunks": 2}, "must be 1 with a capacity"),
        (layer, {"capacity": 2 + dist.get_rank()}, "capacity is 2 on rank 0 and 3 on rank 1"),
        (Bf16Experts(4, 32, 32), {"capacity": 2}, "must be None for experts with a forward of their own"),
    ):
        with pytest.raises(ValueError, match=message):
            moe_mx.expert_parallel(module, world_mesh(), **options)
    with pytest.raises(ValueError, match="holds no sharded experts"):
        parallel.capacity_needed(layer)
    with pytest.raises(ValueError, match="the number of tokens is 8 on rank 0 and 9 on rank 1"):
        moe_mx.expert_parallel(layer, world_mesh(), capacity=2)(x, index, weights)


@pytest.mark.parametrize(("ranks", "device", "group"), [gpu(1, "cuda", "nccl")])
@on_ranks
def test_a_step_has_no_host_sync_and_replays_in_a_cuda_graph(ranks, device, group):
    layer = moe_mx.MoE(256, 128, 8, 2, shared_intermediate_size=128, balance="loss", device=device).bfloat16()
    moe_mx.set_router_loss_factor(layer, 1)
    exact, fixed = both(layer, world_mesh(device), 1.5)
    x, dy = torch.randn(2, 500, 256, device=device, dtype=torch.bfloat16)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for mode in ("default", "error", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            run_moe(fixed, x, dy)
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    # NCCL's watchdog thread polls events, which a capture in the global mode would refuse.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side, capture_error_mode="thread_local"):
        results = plain(run_moe(fixed, x, dy))
    for _ in range(2):
        x.copy_(torch.randn_like(x))
        graph.replay()
        for actual, expected in zip(results, plain(run_moe(exact, x, dy)), strict=True):
            assert_close(actual, expected, 2e-3)
    assert parallel.capacity_needed(fixed) == pytest.approx(1)
    assert {choice.kernel.backend for choice in moe_mx.kernels_used() if "wgrad" in choice.request.op} == {"cuda"}


@pytest.mark.parametrize(("ranks", "device", "group"), [(2, "cpu", "gloo"), gpu(1, "cuda", "nccl")])
@on_ranks
def test_a_compiled_pass_adds_to_main_grad_only_if_it_is_asked_to(ranks, device, group):
    layer = moe_mx.Experts(4, 64, 32, use_main_grad=True, device=device, dtype=torch.bfloat16)
    moe_mx.expert_parallel(layer, world_mesh(device), capacity=2.0)
    x, index, weights, dy = own_inputs(40, 64, 32, 4, 2, device)
    results = []
    for forward in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        for parameter in layer.parameters():
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        (dx,) = torch.autograd.grad(forward(x.requires_grad_(), index, weights), x, dy)
        sums = plain(parameter.main_grad for parameter in layer.parameters())
        assert not any(total.any() for total in sums)
        forward(x, index, weights).backward(dy)
        assert all(total.any() for total in sums)
        results.append([dx, *sums])
    assert_same(*results)
