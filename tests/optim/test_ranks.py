"""Trainable codes and `TileAdafactor` on several ranks, against one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import moe_mx
from moe_mx import TileAdafactor, parallel
from moe_mx.formats.gathered import local
from moe_mx.parallel import checkpoint
from tests.helpers import assert_close, assert_same
from tests.parallel.ranks import Collectives, launch, whole, world_mesh

HIDDEN, TOKENS = 256, 16


def built(experts=4, trainable=True):
    """Over 2 ranks its stem is cut between tiles, and over 4 through them."""
    torch.manual_seed(0)
    config = moe_mx.Config("strict", wgrad="high")  # so that a gradient does not depend on how the tokens are split
    model = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), moe_mx.MoE(HIDDEN, 32, experts, 2, config=config, balance=None))
    if trainable:
        moe_mx.quantize_experts(model, trainable=True)
    return model


def laid_out(model, how, ep=1, width=1):
    if how == "torch's FSDP2":
        return fully_shard(model, mesh=world_mesh())
    layout = parallel.Layout("cpu", ep, width=width)
    return layout.ddp(model) if how == "DDP" else layout.fully_shard(model, gather="floats" if width > 1 else "mxfp8")


def tensors(model):
    return [whole(x) for x in model.state_dict().values()]


def given_steps(model, optimizer, numbers):
    """On gradients that every layout has to the bit."""
    for number in numbers:
        torch.manual_seed(number)
        for p in model.parameters():
            grad = torch.randn(p.shape)
            p.grad = torch.zeros_like(p)
            (chunk,) = p.__create_chunk_list__() if isinstance(p, DTensor) else [None]
            box = (
                ()
                if chunk is None
                else tuple(slice(a, a + n) for a, n in zip(chunk.offsets, local(p).shape, strict=True))
            )
            local(p.grad).copy_(grad[box])
        optimizer.step()
        optimizer.zero_grad()
    return tensors(model)


def real_steps(model, optimizer, alone=False):
    for number in range(2):
        x = torch.randn(TOKENS * dist.get_world_size(), HIDDEN, generator=torch.Generator().manual_seed(number))
        model(x if alone else x.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def floats(model):
    return [whole(p.detach().float()).add(0) for p in model.parameters()]


def run(model, **options):
    return model, TileAdafactor(model.parameters(), 1e-3, weight_decay=0.1, **options)


def check_layout(how, ep, experts, folder):
    alone, spread = run(built(experts)), run(laid_out(built(experts), how, ep))
    assert_same(given_steps(*spread, range(2)), given_steps(*alone, range(2)))
    checkpoint.save(folder / f"{dist.get_world_size()} {how} {ep}", *spread)
    before = floats(alone[0])
    real_steps(*alone, alone=True), real_steps(*spread)
    for ours, theirs, start in zip(floats(spread[0]), floats(alone[0]), before, strict=True):
        assert_close(ours - start, theirs - start, 0.03)


def check_resuming(how, ep, experts, saved):
    resumed = run(laid_out(built(experts), how, ep))
    checkpoint.load(saved, *resumed)
    assert_same(given_steps(*resumed, [2]), given_steps(*run(built(experts)), range(3)))


def on_two_ranks(folder):
    for how, ep, experts in [("DDP", 1, 4), ("FSDP2", 2, 4), ("FSDP2", 1, 3), ("torch's FSDP2", 1, 3)]:
        check_layout(how, ep, experts, folder)

    # DDP's broadcast brings every bit, of a lone tensor too.
    for bare in (False, True):
        expected, model = built(), built()
        given_steps(*run(expected), [0]), given_steps(*run(model), [dist.get_rank()])
        expected, model = (each[1].experts if bare else each for each in (expected, model))
        if bare:
            model.gate_up_proj.data = model.gate_up_proj.data.bfloat16()  # which DDP sends apart
        assert_same(tensors(nn.parallel.DistributedDataParallel(model)), tensors(expected))
    with pytest.raises(ValueError, match=r"in_backward is True, but must be False here: on 2 ranks"):
        run(model, in_backward=True)

    for how, ep in [("DDP", 2), ("FSDP2", 1)]:
        late, early = (run(laid_out(built(), how, ep), in_backward=when) for when in (False, True))
        real_steps(*late), real_steps(*early)
        assert_same(tensors(early[0]), tensors(late[0]))
        with Collectives() as seen:
            early[0](torch.randn(4, HIDDEN)).sum().backward()
        assert [p.grad is None for name, p in early[0].named_parameters() if "experts" in name] == [True, True]
    gathered = sum(x.nbytes for x in seen.inputs("_allgather_base_") if x.dtype == torch.uint8)
    assert gathered == 16 + sum(p.numel() * (1 if p.ndim == 3 else 4) for p in early[0].parameters())  # 16 scales

    model, optimizer = late
    states, fresh = copy.deepcopy(get_state_dict(model, optimizer)), run(laid_out(built(), "FSDP2"))
    set_state_dict(*fresh, model_state_dict=states[0], optim_state_dict=states[1])
    assert_same(given_steps(*fresh, [5]), given_steps(model, optimizer, [5]))

    model, optimizer = run(built())
    with pytest.raises(RuntimeError, match="expert_parallel has replaced"):
        real_steps(laid_out(model, "DDP", 2), optimizer)

    with pytest.raises(ValueError, match="split_width needs experts of floats"):
        laid_out(built(), "FSDP2", width=2)
    assert_close(
        *(given_steps(*run(each), [0])[-1] for each in (laid_out(built(4, False), "DDP", width=2), built(4, False))),
        1e-9,
    )


def on_four_ranks(folder):
    check_layout("FSDP2", 2, 4, folder)
    check_resuming("DDP", 2, 4, folder / "2 FSDP2 2")
    check_resuming("torch's FSDP2", 1, 3, folder / "2 FSDP2 1")


def test_two_and_four_ranks_match_one_and_checkpoints_move_between_them(tmp_path):
    launch(on_two_ranks, 2, folder=tmp_path)
    launch(on_four_ranks, 4, folder=tmp_path)
    resumed = run(built())
    checkpoint.load(tmp_path / "4 FSDP2 2", *resumed)
    assert_same(given_steps(*resumed, [2]), given_steps(*run(built()), range(3)))
