"""Whole models under FSDP2, DDP and expert parallelism, against one rank with the same global batch."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import moe_mx
from moe_mx import parallel
from tests.helpers import assert_close, gpu
from tests.parallel.models import HIDDEN, Model, batch, distribute, loss_of, train_step
from tests.parallel.ranks import assert_same_gradients, my_rows, on_ranks, whole, world_mesh

# A last-bit difference can move an e4m3 code a whole step. Quantization itself moves gradients by 0.05 or more.
TOLERANCE = 1.5e-2

layouts = pytest.mark.parametrize(
    ("ranks", "data", "ep", "width", "device", "group"),
    [
        *((2, data, ep, 1, "cpu", "gloo") for data in ("fsdp", "ddp") for ep in (1, 2)),
        *((4, "fsdp", ep, width, "cpu", "gloo") for ep, width in ((1, 1), (2, 1), (4, 1), (2, 2))),
        (4, "ddp", 2, 1, "cpu", "gloo"),
        *(gpu(2, data, ep, 1, "cuda", "gloo") for data, ep in (("fsdp", 1), ("fsdp", 2), ("ddp", 2))),
        gpu(1, "fsdp", 1, 1, "cuda", "nccl"),
    ],
)


def compare(model, reference, sizes, tolerance=TOLERANCE, micro_batches=1):
    weight, rows, ranks = reference.stem.weight, my_rows(sizes), len(sizes)
    model.zero_grad()
    reference.zero_grad()
    for seed in range(micro_batches):
        x, target = batch(seed, sum(sizes), weight.device).to(weight.dtype)
        mine = x[rows].clone().requires_grad_()
        loss_of(reference, x.requires_grad_(), target, len(x)).backward()
        loss_of(model, mine, target[rows], len(x) / ranks).backward()
        assert_close(mine.grad / ranks, x.grad[rows], tolerance, "dx")
    assert_same_gradients(model, reference, tolerance)
    with torch.no_grad():
        assert_close(model(mine), reference(x)[rows], tolerance / 3, "y")
    if hasattr(model, "reshard"):
        model.reshard()  # FSDP2 leaves the root's parameters gathered until a backward pass


def blocks(model):
    return getattr(model, "module", model).blocks


@layouts
@on_ranks
def test_gradients_norm_and_load_match_one_rank(ranks, data, ep, width, device, group):
    # A large rate makes the balancing loss a good part of the router's gradient.
    reference = Model(balance="loss", balance_rate=20.0).to(device)
    model = distribute(copy.deepcopy(reference), data, ep, width)
    compare(model, reference, [256 // ranks] * ranks)
    compare(model, reference, [100, 0, 3, 41][:ranks], micro_batches=2)

    for ours, theirs in zip(blocks(model), reference.blocks, strict=True):
        assert torch.equal(ours.update_balance(), theirs.update_balance())
    for factor in (2, 0.1):
        most = factor * torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item()
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), most)
        assert_close(parallel.clip_grad_norm_(model.parameters(), most), expected, 2e-3, "the norm")
        assert_same_gradients(model, reference, TOLERANCE)


@pytest.mark.parametrize(("ranks", "data", "ep"), [(2, "fsdp", 2), (4, "fsdp", 2), (4, "ddp", 4)])
@on_ranks
def test_an_idle_rank_has_zero_gradients(ranks, data, ep):
    reference = Model(balance="bias")
    for block in reference.blocks:
        block.router.bias[:2] = 10
    model = distribute(copy.deepcopy(reference), data, ep)
    compare(model, reference, [32] * ranks)
    assert not whole(blocks(model)[0].experts.down_proj.grad)[2:].any()


@pytest.mark.parametrize(("ranks", "data", "chunks"), [(2, "ddp", 2), (4, "fsdp", 1)])
@on_ranks
def test_activation_checkpointing(ranks, data, chunks):
    reference = Model(balance="loss")
    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for options in ({}, {"use_reentrant": True}, {"context_fn": selective}):
        model = copy.deepcopy(reference)
        model.checkpointing = {"use_reentrant": False} | options
        model = distribute(model, data, 2, chunks=chunks)
        compare(model, reference, [50, 14, 0, 64][:ranks])
        assert torch.equal(blocks(model)[0].update_balance(), reference.blocks[0].update_balance())


@pytest.mark.parametrize(("ranks", "ep", "device"), [(2, 1, "cpu"), (4, 2, "cpu"), gpu(2, 2, "cuda")])
@on_ranks
def test_master_weights_stay_float32(tmp_path, ranks, ep, device):
    master = Model().to(device)
    del master.blocks[1]  # rounding to bfloat16 would change a later block's routing
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = distribute(copy.deepcopy(master), "fsdp", ep, mp_policy=policy)
    compare(model, copy.deepcopy(master).bfloat16(), [64] * ranks, 3e-2)

    parallel.checkpoint.save(tmp_path, model)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in master.state_dict().items()}
    parallel.checkpoint.load(tmp_path, loaded)
    for name, parameter in model.named_parameters():
        assert parameter.dtype == parameter.grad.dtype == torch.float32
        assert torch.equal(loaded[name], master.get_parameter(name))


@pytest.mark.parametrize(("ranks", "data", "ep"), [(4, "fsdp", 2), (4, "ddp", 2)])
@on_ranks
def test_training_follows_one_rank(ranks, data, ep):
    reference = Model(balance="bias", balance_rate=0.01)
    model = distribute(copy.deepcopy(reference), data, ep)
    kinds = dict.fromkeys(map(type, model.parameters()))
    assert len(kinds) == (1 if data == "fsdp" else 2)
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, 3e-3, **{"fused" if data == "fsdp" else "foreach": True})
    alone = torch.optim.AdamW(reference.parameters(), 3e-3)
    parallel.pool_balance(reference, alone=True)
    losses = [(train_step(model, optimizer, 0), train_step(reference, alone, 0, alone=True)) for _ in range(4)]
    assert all(ours == pytest.approx(theirs, rel=1e-3) for ours, theirs in losses), losses
    assert losses[-1][0] < 0.95 * losses[0][0]
    assert torch.equal(blocks(model)[0].router.bias, reference.blocks[0].router.bias)


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_ddp_starts_replicas_equal_and_accumulates_without_syncing(ranks):
    reference = Model()
    model = distribute(copy.deepcopy(reference) if dist.get_rank() < 2 else Model(), "ddp", 2)
    for seed, scope in enumerate((model.no_sync, contextlib.nullcontext)):
        x, target = batch(seed)
        loss_of(reference, x, target, 256).backward()
        with scope():
            loss_of(model, x[my_rows([64] * 4)], target[my_rows([64] * 4)], 64).backward()
    assert_same_gradients(model, reference, TOLERANCE)


@on_ranks
def test_stock_fsdp_needs_no_layout():
    reference = Model(balance="loss", balance_rate=20.0)
    model = copy.deepcopy(reference)
    fully_shard(model.blocks[0].router, mesh=world_mesh())
    fully_shard(model, mesh=world_mesh())
    parallel.pool_balance(model)
    compare(model, reference, [90, 38])


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_expert_parallel_composes_with_the_stock_wrappers(ranks):
    reference = Model(balance="loss", balance_rate=20.0)
    model = DistributedDataParallel(moe_mx.expert_parallel(copy.deepcopy(reference), world_mesh()))
    compare(model, reference, [40, 30, 20, 10], micro_batches=2)
    assert torch.equal(blocks(model)[0].update_balance(), reference.blocks[0].update_balance())

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "expert"))
    model = moe_mx.expert_parallel(copy.deepcopy(reference), mesh["expert"])
    # DDP would average different experts with each other, so it must not accept them.
    with pytest.raises(RuntimeError, match="DTensor"):
        DistributedDataParallel(model)
    parallel.pool_balance(model)
    for block in model.blocks:
        fully_shard(block.experts, mesh=mesh["data"])
    compare(fully_shard(model, mesh=world_mesh()), reference, [40, 30, 20, 10])


@on_ranks
def test_a_model_made_on_the_meta_device(tmp_path):
    reference = Model(balance="bias")
    parallel.checkpoint.save(tmp_path, reference)
    with torch.device("meta"):
        model = Model(balance="bias")
    parallel.Layout("cpu", 2).fully_shard(model).to_empty(device="cpu")
    parallel.checkpoint.load(tmp_path, model)
    compare(model, reference, [90, 38])


@on_ranks
def test_a_compiled_model_breaks_its_graph_at_the_experts():
    reference = Model(balance="loss")
    model = distribute(copy.deepcopy(reference), "fsdp", 2)
    model.blocks[1].compile(backend="aot_eager")
    compare(model, reference, [90, 38])


@on_ranks
def test_the_shared_expert_is_left_whole():
    layer = moe_mx.expert_parallel(moe_mx.MoE(HIDDEN, 32, 4, 2, shared_intermediate_size=32), world_mesh())
    assert type(layer.shared_expert.down_proj) is torch.nn.Parameter
    layer(torch.randn(3, 5 + dist.get_rank(), HIDDEN)).sum().backward()
    assert layer.update_balance().sum() == 2 * 3 * (5 + 6)


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_ddp_averages_the_experts_of_a_model_that_is_moved_or_copied(ranks):
    x, target = batch(0)
    for change in (
        lambda model: model.to("cpu"),
        lambda model: torch.compile(model.float(), backend="eager"),
        copy.deepcopy,
    ):
        reference = Model()
        model = change(distribute(copy.deepcopy(reference), "ddp", ep=2))
        for _ in range(2):
            loss_of(reference, x, target, len(x)).backward()
            loss_of(model, *(t.chunk(ranks)[dist.get_rank()] for t in (x, target)), len(x) / ranks).backward()
        assert_same_gradients(model, reference, TOLERANCE)
