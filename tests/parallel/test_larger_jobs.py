"""`Layout` on a part of a job's mesh: HSDP and pipeline stages."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import moe_mx
from moe_mx import parallel
from moe_mx.parallel import checkpoint, layout
from tests.helpers import assert_close
from tests.parallel.models import HIDDEN, Model, batch
from tests.parallel.ranks import assert_same_gradients, on_ranks, whole, world_mesh
from tests.parallel.test_layout import TOLERANCE, compare


@pytest.mark.parametrize(("ranks", "data", "ep"), [(4, "fsdp", 2), (4, "fsdp", 1), (4, "ddp", 2)])
@on_ranks
def test_hsdp(tmp_path, ranks, data, ep):
    reference = Model(balance="loss", balance_rate=20.0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "data"))
    arranged, model = parallel.Layout(mesh=mesh, ep=ep), copy.deepcopy(reference)
    model = arranged.ddp(model) if data == "ddp" else arranged.fully_shard(model)
    compare(model, reference, [40, 30, 0, 10])
    down = getattr(model, "module", model).blocks[0].experts.down_proj
    assert down.to_local().numel() == down.numel() // 2
    expected = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()])
    assert_close(parallel.clip_grad_norm_(model.parameters(), 1.0), expected, 2e-3)
    checkpoint.save(tmp_path, model)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in reference.state_dict().items()}
    checkpoint.load(tmp_path, loaded)
    torch.testing.assert_close(loaded, reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_two_pipeline_stages_of_two_ranks(tmp_path, ranks):
    def start(block):
        stage = arranged.fully_shard(copy.deepcopy(block))
        return nn.ModuleDict({str(number): stage}), torch.optim.AdamW(stage.parameters(), 0.01 * (number + 1))

    def loss_of(y, target):
        return (y - target).square().sum(1).mean()

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    (number, column), stages = mesh.get_coordinate(), mesh["pp"].get_group()
    arranged = parallel.Layout(mesh=mesh["dp"], ep=2)
    config = moe_mx.Config(scales="strict")
    reference = nn.Sequential(*(moe_mx.MoE(HIDDEN, 32, 4 + 2 * n, 2, config=config) for n in range(2)))
    model, optimizer = start(reference[number])
    x, target = batch(0)
    for rows in torch.arange(256).view(2, 2, 64).transpose(0, 1).flatten(1):  # the two micro-batches
        (loss_of(reference(x[rows]), target[rows]) / 2).backward()

    example = x[:64].clone().requires_grad_()
    shapes = {"input_args": example if number else example.detach(), "output_args": example}
    schedule = ScheduleGPipe(PipelineStage(model[str(number)], number, 2, x.device, group=stages, **shapes), 2, loss_of)
    schedule.step(target=target.chunk(2)[column]) if number else schedule.step(x.chunk(2)[column])
    torch.testing.assert_close(model[str(number)].update_balance(), reference[number].update_balance())
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    assert_close(parallel.clip_grad_norm_(model.parameters(), 0.01, stages=stages), expected, 2e-3)
    assert_same_gradients(model, reference[number], TOLERANCE)

    optimizer.step()
    checkpoint.save(tmp_path, model, optimizer)
    other, other_optimizer = start(reference[number])
    checkpoint.load(tmp_path, other, other_optimizer)
    checkpoint.load(tmp_path, reference)
    for ours, loaded, joined in zip(*(m.parameters() for m in (model, other, reference[number])), strict=True):
        assert torch.equal(whole(loaded), whole(ours)) and torch.equal(joined, whole(ours))
        assert torch.equal(whole(other_optimizer.state[loaded]["exp_avg"]), whole(optimizer.state[ours]["exp_avg"]))


@on_ranks
def test_a_stage_without_gradients_joins_the_norm():
    parameter = nn.Parameter(torch.zeros(4))
    parameter.grad = torch.full((4,), 10.0) if dist.get_rank() else None
    assert parallel.clip_grad_norm_([parameter], 1.0, stages=dist.group.WORLD) == 20


@on_ranks
def test_tied_experts_stay_tied():
    reference = Model()
    reference.blocks[1].experts.down_proj = reference.blocks[0].experts.down_proj
    compare(parallel.Layout("cpu", 2).ddp(copy.deepcopy(reference)), reference, [40, 24])

    first, second = (moe_mx.expert_parallel(block, world_mesh()) for block in copy.deepcopy(reference).blocks)
    assert first.experts.down_proj is second.experts.down_proj
    first, second = copy.deepcopy(reference).blocks
    parallel.Layout("cpu", 2).fully_shard(first)
    for module in (second, reference):
        with pytest.raises(ValueError, match=r"down_proj is tied to another layer's parameter.*use Layout\.ddp"):
            parallel.Layout("cpu", 2).fully_shard(module)
    with pytest.raises(ValueError, match="down_proj is tied to a parameter that has been sharded in another way"):
        moe_mx.expert_parallel(second, world_mesh(), split_width=True)
    reference.stem.register_parameter("copy", reference.blocks[0].experts.down_proj)
    with pytest.raises(ValueError, match="down_proj is tied to a parameter of a Linear"):
        moe_mx.expert_parallel(reference, world_mesh())


@on_ranks
def test_experts_that_a_layout_does_not_know_are_refused():
    def own(name):
        return nn.Sequential(nn.ModuleDict({name: nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])}))

    arranged = parallel.Layout("cpu", 2)
    for wrap in (arranged.fully_shard, arranged.ddp):
        with pytest.raises(ValueError, match=r"0\.experts is a ModuleList, which Layout cannot spread"):
            wrap(own("experts"))
    with pytest.raises(ValueError, match="has found no experts in Sequential"):
        arranged.ddp(own("mixture"))
    dense = arranged.fully_shard(nn.Linear(32, 32))
    with pytest.raises(ValueError, match="has found no experts in FSDPLinear"):
        dense(torch.ones(32))
    model = arranged.fully_shard(nn.Sequential(dense, moe_mx.MoE(32, 32, 2, 1)))
    assert model(torch.ones(3, 32)).shape == (3, 32)


@on_ranks
def test_a_layout_selects_its_device_before_any_collective():
    with (
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, is_initialized=lambda: False, device_count=lambda: 8
        ),
        mock.patch.object(torch.cuda, "set_device") as set_device,
        mock.patch.object(layout, "check_same", side_effect=InterruptedError),
        mock.patch.dict("os.environ", LOCAL_RANK="5"),
        pytest.raises(InterruptedError),
    ):
        parallel.Layout("cuda")
    set_device.assert_called_once_with(5)
