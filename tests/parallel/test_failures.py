"""A mistake on any rank is an error on every rank, and the ranks can go on afterwards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moe_mx
from moe_mx import Config, Experts, parallel
from tests.helpers import assert_same, gpu, layer_problem
from tests.parallel.ranks import on_ranks, world_mesh


@on_ranks
def test_bad_arguments_of_expert_parallel():
    mesh, rank = world_mesh(), dist.get_rank()
    cases = [
        (nn.Sequential(Experts(4, 32, 32), Experts(5, 32, 32)), {}, "cannot shard 1: its 5 experts do not divide"),
        (Experts(4 + rank, 32, 32), {}, "5 experts do not divide among 2 ranks"),
        (Experts(4 + 2 * rank, 32, 32), {}, r"gate_up_proj is \(\[4, 64, 32\].* on rank 0 and \(\[6, 64, 32\]"),
        (Experts(4, 32, 32, config=Config(rounding=("rceil", "floor")[rank])), {}, "config.*rceil.*floor.* on rank 1"),
        (Experts(4, 32, 32), {"wire": ("bf16", "mxfp8")[rank]}, "wire is 'bf16' on rank 0 and 'mxfp8' on rank 1"),
        (Experts(4, 32, 32), {"wire": ("auto", "fp4")[rank]}, "wire is 'fp4', but must be"),
        (Experts(4, 32, 32), {"chunks": 0}, "chunks is 0"),
        (Experts(4, 32, 32, config=Config(wgrad="high")), {"chunks": 2}, "chunks is 2, but must be 1"),
        (Experts(4, 32, 33), {"split_width": True}, "intermediate size, 33, does not divide"),
        (nn.Linear(2, 2), {}, "Linear holds no experts"),
    ]
    for module, options, message in cases:
        before = list(module.parameters())
        with pytest.raises(ValueError, match=message):
            moe_mx.expert_parallel(module, mesh, **options)
        assert all(a is b for a, b in zip(before, module.parameters(), strict=True))
    with pytest.raises(ValueError, match="no experts that are left"):
        moe_mx.expert_parallel(moe_mx.expert_parallel(Experts(4, 32, 32), mesh), mesh)
    with pytest.raises(ValueError, match="before fully_shard"):
        moe_mx.expert_parallel(fully_shard(Experts(4, 32, 32), mesh=mesh), mesh)
    with pytest.raises(ValueError, match="mesh has 2 dimensions"):
        moe_mx.expert_parallel(Experts(4, 32, 32), init_device_mesh("cpu", (1, 2)))
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        moe_mx.expert_parallel(Experts(4, 32, 32), dist.group.WORLD)


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_bad_layouts(ranks):
    last = dist.get_rank() == 3
    with pytest.raises(ValueError, match="ep is 3, but must divide the number of ranks, 4"):
        parallel.Layout("cpu", 3)
    with pytest.raises(ValueError, match="ep is 2 on rank 0 and 4 on rank 3"):
        parallel.Layout("cpu", 4 if last else 2)
    layout = parallel.Layout("cpu", 2)
    for wrap in (layout.fully_shard, layout.ddp):
        with pytest.raises(ValueError, match="3 experts do not divide"):
            wrap(moe_mx.MoE(32, 32, 3, 2))
        # Ranks 0 and 1 share no experts with rank 3, and must learn of it all the same.
        for difference in ({"num_experts": 6}, {"top_k": 1}, {"balance": "loss"}, {"config": Config(wgrad="high")}):
            with pytest.raises(ValueError, match=r"the model must be the same on every rank.* on rank 3"):
                wrap(moe_mx.MoE(32, 32, **{"num_experts": 4, "top_k": 2} | (difference if last else {})))
    with pytest.raises(ValueError, match=r"the run must be the same on every rank, but lr is missing on rank 0"):
        parallel.check_same("the run", {"lr": 1} if last else {})


def test_a_layout_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        parallel.Layout("cpu")


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
@on_ranks
def test_a_bad_call_on_one_rank(device):
    layer, x, index, weights, _ = layer_problem(20, 32, 32, 4, 2, device)
    other = Experts(4, 32, 32, device=device, dtype=x.dtype)
    moe_mx.expert_parallel(nn.ModuleList([layer, other]), world_mesh(device))
    expected = layer(x, index, weights)
    mistakes = {
        r"hidden has shape \[20, 16\]": lambda: layer(x[:, :16], index, weights),
        "but hidden has torch.float32": lambda: layer(x.float(), index, weights),
        "top_k_weights is a NoneType": lambda: layer(x, index, None),
        "on rank 1 holds 40 ids out of range": lambda: layer(x, index + 5, weights),
        "ids must be between 0 and 3": lambda: layer(x, index - 1, weights),
        "k is 2 on rank 0 and 1 on rank 1": lambda: layer(x, index[:, :1], weights[:, :1]),
        "the layer is 0 on rank 0 and 1 on rank 1": lambda: other(x, index, weights),
        r"is_grad_enabled\(\) is True on rank 0": torch.no_grad()(lambda: layer(x, index, weights)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake() if dist.get_rank() else layer(x, index, weights)
        assert_same([layer(x, index, weights)], [expected])

    layer.use_main_grad = True
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    if dist.get_rank():
        layer.down_proj.main_grad = torch.zeros(1, 32, 32, device=device)
    with pytest.raises(ValueError, match=r"main_grad has shape \[1, 32, 32\], but must be \[experts=2"):
        layer(x, index, weights)


@pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
@on_ranks
def test_an_overflow_reaches_its_token_alone(device):
    layer, x, index, weights, _ = layer_problem(20, 64, 32, 4, 2, device)
    x[3, 5] = torch.inf
    y = moe_mx.expert_parallel(layer, world_mesh(device))(x, index, weights)
    assert y.isnan().any(1).nonzero().tolist() == [[3]]
