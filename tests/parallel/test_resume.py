"""Checkpoints of many ranks."""

import datetime
import json
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from moe_mx.parallel import checkpoint
from moe_mx.parallel.checkpoint import storage
from tests.helpers import gpu
from tests.parallel.models import Model, distribute, train_step
from tests.parallel.ranks import launch, on_ranks, whole


def start(layout, seed, device="cpu"):
    torch.manual_seed(seed)
    # Six experts shard unevenly, and leave the fourth rank none of their router.
    model = Model((4, 6), balance="bias", balance_rate=0.01).to(device)
    model = distribute(model, *layout) if layout else model
    return model, torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)


def train_and_save(folder, layout, device="cpu"):
    model, optimizer = start(layout, 0, device)
    train_step(model, optimizer, 0)
    saving = checkpoint.save(folder, model, optimizer, {"step": 1}, background=True)
    weights = {name: whole(tensor).clone() for name, tensor in model.state_dict().items()}
    # The second loss depends on the optimizer's state.
    losses = [train_step(model, optimizer, 0) for _ in range(2)]
    saving.wait()
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
        checkpoint.export(folder, folder / "model.safetensors")
        torch.testing.assert_close(load_file(folder / "model.safetensors", device), weights, rtol=0, atol=0)


def resume(folder, layouts, device="cpu"):
    for layout in layouts:
        model, optimizer = start(layout, 1, device)
        assert checkpoint.load(folder, model, optimizer) == {"step": 1}
        losses = [train_step(model, optimizer, 0, alone=not layout) for _ in range(2)]
        expected = json.loads((folder / "losses.json").read_text())
        assert losses[0] == pytest.approx(expected[0], rel=1e-4) and losses[1] == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.parametrize("layout", [("fsdp", 2), ("fsdp", 1, 2)], ids=["data x expert", "data x width"])
def test_four_ranks_resume_on_two_and_on_one(tmp_path, layout):
    launch(train_and_save, 4, folder=tmp_path, layout=layout)
    launch(resume, 2, folder=tmp_path, layouts=[("fsdp", 2), ("fsdp", 1), ("ddp", 1, 2)])
    resume(tmp_path, [None])


@pytest.mark.parametrize("device", [gpu("cuda")])
def test_two_ranks_on_a_gpu_resume_on_one(tmp_path, device):
    launch(train_and_save, 2, folder=tmp_path, layout=("fsdp", 2), device=device)
    launch(resume, 1, "nccl", folder=tmp_path, layouts=[("fsdp", 1)], device=device)


def save_and_die(folder, victim):
    model, optimizer = start(("fsdp", 2), 1)
    checkpoint.load(folder, model, optimizer)
    train_step(model, optimizer, 0)
    write_file = storage.write_file

    def die(path, *arguments):
        write_file(path, *arguments)
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        storage.write_file = die
    checkpoint.save(folder, model, optimizer, {"step": 2})


def test_a_run_killed_in_mid_save_resumes_from_the_checkpoint_before(tmp_path):
    launch(train_and_save, 2, folder=tmp_path, layout=("fsdp", 2))
    for victim in (0, 1):
        with pytest.raises(AssertionError, match="-9"):
            launch(save_and_die, 2, folder=tmp_path, victim=victim)
        assert len(list(tmp_path.glob("shards-*"))) == 2
    launch(resume, 2, folder=tmp_path, layouts=[("fsdp", 2)])


@on_ranks
def test_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    model, optimizer = start(("fsdp", 2), 0)
    rank = dist.get_rank()
    checkpoint.save(tmp_path, model, optimizer, {"step": 1})
    with pytest.raises(checkpoint.CheckpointError, match="holds no checkpoint"):
        checkpoint.load(tmp_path / "elsewhere" if rank else tmp_path, model)
    with pytest.raises(checkpoint.CheckpointError, match=r"on rank 1.*No such file"):
        checkpoint.save(tmp_path / "elsewhere" if rank else tmp_path, model, extra={"step": 2})
    assert checkpoint.load(tmp_path, model) == {"step": 1}


@on_ranks
def test_pipeline_stages(tmp_path):
    def stage(seed):
        torch.manual_seed(seed + rank)
        part = nn.Linear(4, 4)
        optimizer = (torch.optim.AdamW, torch.optim.RMSprop)[rank](part.parameters(), seed + rank + 0.5)
        return part, nn.ModuleDict({f"stage{rank}": part}), optimizer

    def step(part, optimizer):
        optimizer.zero_grad()
        part(torch.ones(4)).square().sum().backward()
        optimizer.step()
        return part.weight

    rank = dist.get_rank()
    (part, named, optimizer), (other, other_named, other_optimizer) = stage(0), stage(2)
    step(part, optimizer)
    with pytest.raises(checkpoint.CheckpointError, match="ranks 0 and 1 hold different weights under the one name"):
        checkpoint.save(tmp_path, part, optimizer)
    assert not checkpoint.exists(tmp_path)
    checkpoint.save(tmp_path, named, optimizer)
    checkpoint.load(tmp_path, other_named, other_optimizer)
    assert torch.equal(step(other, other_optimizer), step(part, optimizer))
    with pytest.raises(checkpoint.CheckpointError, match=r"stage1\.weight is \[4, 4\] there and missing here"):
        checkpoint.load(tmp_path, {} if rank else named)


def save_what_differs(folder):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.BatchNorm1d(4)
        optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)
        model(torch.randn(8, 4)).square().sum(0).sqrt().backward(torch.randn(4))
        optimizer.step()
        table = torch.ones(64, 64)
        table[1, 1] = seed
        own = {"random": torch.get_rng_state(), "cursor": torch.tensor(seed), "table": table}
        own["queue"] = torch.full((dist.get_rank(),), seed)
        return (
            [model, own],
            optimizer,
            [model.running_mean, optimizer.state[model.weight]["momentum_buffer"], *own.values()],
        )

    for background in (False, True):
        (saved, optimizer, expected), (other, other_optimizer, _) = start(dist.get_rank() + 2), start(9)
        checkpoint.save(folder, saved, optimizer, background=background)
        checkpoint.load(folder, other, other_optimizer)
        momentum = other_optimizer.state[other[0].weight]["momentum_buffer"]
        assert all(map(torch.equal, [other[0].running_mean, momentum, *other[1].values()], expected))
    if not dist.get_rank():
        torch.save(expected[0], folder / "first.pt")


def test_each_rank_gets_back_its_own_plain_tensors(tmp_path):
    launch(save_what_differs, 2, folder=tmp_path)
    model = nn.BatchNorm1d(4)
    with pytest.raises(checkpoint.CheckpointError, match=r"cursor differed between the 2 ranks.*leave it out"):
        checkpoint.load(tmp_path, {"cursor": torch.tensor(0)})
    with pytest.warns(UserWarning, match="differed between the 2 ranks.*the first one's"):
        checkpoint.load(tmp_path, model)
    assert torch.equal(model.running_mean, torch.load(tmp_path / "first.pt"))


@on_ranks
def test_a_slow_disk_outlasts_the_default_groups_timeout(tmp_path):
    def slow(path, *arguments):
        time.sleep(1.5 * dist.get_rank())
        write(path, *arguments)

    tensors, write = {f"of {dist.get_rank()}": torch.ones(2)}, storage.write_file
    checkpoint.save(tmp_path, tensors)
    set_timeout = dist.distributed_c10d._set_pg_timeout
    set_timeout(datetime.timedelta(seconds=0.5))
    with mock.patch.object(storage, "write_file", slow):
        checkpoint.save(tmp_path, tensors, extra={"step": 2})
    set_timeout(datetime.timedelta(minutes=10))
    assert checkpoint.load(tmp_path, tensors) == {"step": 2}
