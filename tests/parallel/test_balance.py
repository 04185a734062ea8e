import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

import moe_mx
from moe_mx import parallel
from tests.helpers import assert_close, moe_problem, run_moe
from tests.parallel.ranks import my_rows, on_ranks, world_mesh


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks
def test_a_step_on_two_ranks_balances_like_one(compiled):
    options = {"balance": "loss", "balance_rate": 1.0, "balance_over": "step"}
    alone, *_ = moe_problem(1, "cpu", dtype=torch.float32, **options)
    parallel.pool_balance(layer := copy.deepcopy(alone))
    parallel.pool_balance(alone, alone=True)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    mine = my_rows([30, 10])
    for x in torch.randn(2, 40, 64) + torch.randn(2, 1, 64):
        mask = x[:, 0] > x[:, 0].quantile(0.3)
        *_, expected = run_moe(alone, x, 0 * x, lambda x: alone(x, mask))  # noqa: B023
        *_, gradient = run_moe(layer, x[mine], 0 * x[mine], lambda x: forward(x, mask[mine]))  # noqa: B023
        for ours, wanted in ((gradient, expected), (layer.losses()["balance"], alone.losses()["balance"])):
            dist.all_reduce(ours)
            assert_close(ours / 2, wanted, 1e-4)
    assert torch.equal(layer.update_balance(), alone.update_balance())


@on_ranks
def test_a_copy_stays_pooled_and_a_pickle_does_not():
    layer, x, dy = moe_problem(20, "cpu", balance="loss")
    parallel.pool_balance(layer)
    for twin, slots in ((copy.deepcopy(layer), 80), (pickle.loads(pickle.dumps(layer)), 40)):
        run_moe(twin, x, dy)
        assert twin.update_balance().sum() == slots and not layer.load().any()


@on_ranks
def test_a_copy_with_sharded_experts_trains_its_own_weights():
    layer, x, dy = moe_problem(20, "cpu", balance="loss")
    twin = copy.deepcopy(moe_mx.expert_parallel(layer, world_mesh()))
    y, *_ = run_moe(twin, x, dy)
    assert all(p.grad is None for p in layer.parameters()) and all(p.grad is not None for p in twin.parameters())
    assert torch.equal(y, layer(x)) and twin.update_balance().sum() == 80


@on_ranks
def test_fsdp1_with_bfloat16_buffers_keeps_the_bias_exact():
    layer, x, dy = moe_problem(40, "cpu", dtype=torch.float32, balance="bias")
    parallel.pool_balance(layer)
    layer.router.bias.copy_(torch.tensor([2.0, 2.003, 0.1003, 0]))
    policy = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    model = FullyShardedDataParallel(layer, mixed_precision=policy, device_id=torch.device("cpu"))
    for _ in range(10):
        model(x).backward(dy.bfloat16())
        layer.update_balance()
    torch.testing.assert_close(layer.router.bias, torch.tensor([1.99, 1.993, 0.1103, 0.01]))


@on_ranks
def test_biases_move_only_once_their_copies_are_known():
    def trained(layer):
        layer(x).sum().backward()
        return layer

    def assert_refused(layer):
        with pytest.raises(RuntimeError, match="pool_balance"):
            trained(layer).update_balance()
        assert layer.load().sum() == 40 and not layer.router.bias.any()

    layer, pooled, lone, chosen = (moe_mx.MoE(64, 32, 4, 2, balance="bias") for _ in range(4))
    x, own = torch.randn(2, 20, 64)[dist.get_rank()], init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "ep"))["ep"]
    assert_refused(copy.deepcopy(layer))
    assert_refused(moe_mx.expert_parallel(layer, own))  # whose mesh leaves out the other copy
    parallel.pool_balance(pooled)
    assert_refused(pickle.loads(pickle.dumps(pooled)))
    parallel.pool_balance(chosen)
    for each in (pooled, moe_mx.expert_parallel(chosen, own)):
        assert trained(each).update_balance().sum() == 80 and each.router.bias.any()
        parallel.check_same("the bias", {"bias": each.router.bias.tolist()})
    parallel.pool_balance(lone, alone=True)
    for each in (lone, moe_mx.MoE(64, 32, 4, 2)):
        assert trained(each).update_balance().sum() == 40


@on_ranks
def test_ddp_leaves_each_ranks_load_alone_whenever_it_is_pooled_and_compiled():
    wrappers = torch.nn.parallel.DistributedDataParallel, lambda model: torch.compile(model, backend="eager")
    for pool in (parallel.pool_balance, lambda model: moe_mx.expert_parallel(model, world_mesh())):
        for steps in itertools.permutations((pool, *wrappers)):
            if pool is not parallel.pool_balance and steps.index(pool) > steps.index(wrappers[0]):
                continue
            torch.compiler.reset()
            model = layer = moe_mx.MoE(64, 32, 4, 2, balance="bias")
            for step in steps:
                model = model if (made := step(model)) is None else made
            for _ in range(2):
                model(torch.randn(10 + 20 * dist.get_rank(), 64)).sum().backward()
            assert layer.update_balance().sum() == 2 * (10 + 30) * 2
