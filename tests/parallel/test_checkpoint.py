"""Checkpoints in one process. test_resume.py has those of many ranks."""

import json
import os
import pickle
import resource
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import moe_mx
from moe_mx.parallel import checkpoint
from moe_mx.parallel.checkpoint import CheckpointError, planning, storage
from tests.helpers import assert_same, devices


def fresh(device="cpu", width=32, **options):
    model = nn.Sequential(nn.Linear(32, 32), moe_mx.MoE(32, width, 4, 2, balance="bias")).to(device)
    model.register_parameter("unused", nn.Parameter(torch.randn((), device=device)))
    return model, torch.optim.AdamW(model.parameters(), **options)


def step(model, optimizer):
    weight = model[0].weight
    loss = model(torch.arange(256.0).view(8, 32).sin().to(weight)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model[1].update_balance()
    return loss.item()


def values(model):
    return [tensor.clone() for tensor in model.state_dict().values()]


@pytest.fixture
def saved(tmp_path):
    model, optimizer = fresh()
    step(model, optimizer)
    checkpoint.save(tmp_path, model, optimizer, {"step": 1})
    return model


@devices
def test_a_resumed_run_takes_the_same_steps(tmp_path, device):
    model, optimizer = fresh(device, lr=0.02, betas=(0.8, 0.9), fused=True)
    step(model, optimizer)
    assert not checkpoint.exists(tmp_path)
    checkpoint.save(tmp_path, model, optimizer, {"step": 1, "note": "é\n"})
    other, other_optimizer = fresh(device, fused=True)
    assert checkpoint.exists(tmp_path)
    assert checkpoint.load(tmp_path, other, other_optimizer) == {"step": 1, "note": "é\n"}
    assert other_optimizer.param_groups[0]["betas"] == (0.8, 0.9)
    assert [step(other, other_optimizer) for _ in range(3)] == [step(model, optimizer) for _ in range(3)]


def test_saving_leaves_a_new_optimizer_untouched(tmp_path):
    model, optimizer = fresh()
    checkpoint.save(tmp_path, model, optimizer)
    checkpoint.load(tmp_path, model, optimizer)
    assert not optimizer.state


def test_tensors_by_name(tmp_path):
    tied = torch.randn(3, 5).T
    tensors = {"a": tied, "b": tied, "empty": torch.zeros(0, 2), "count": torch.tensor(7), "half": tied.bfloat16()}
    checkpoint.save(tmp_path, tensors)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    checkpoint.load(tmp_path, loaded)
    assert_same(loaded.values(), tensors.values())


def test_wrappers_do_not_change_the_names(tmp_path, saved):
    model, optimizer = fresh()
    model[0], model[1] = torch.compile(model[0]), checkpoint_wrapper(model[1])
    checkpoint.load(tmp_path, torch.compile(model), optimizer)
    assert_same(values(model), values(saved))


def test_export_is_a_plain_state_dict(tmp_path, saved):
    checkpoint.export(tmp_path, tmp_path / "model.safetensors")
    model, _ = fresh()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(values(model), values(saved))
    with pytest.raises(CheckpointError, match="cannot write"):
        checkpoint.export(tmp_path, tmp_path / "no folder" / "model.safetensors")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_alone_reads_the_shards(tmp_path, saved):
    state = {"model/0.weight": torch.zeros(32, 32)}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(next(tmp_path.glob("shards-*")))))
    assert torch.equal(state["model/0.weight"], saved[0].weight)


def test_loading_unpickles_nothing(tmp_path, saved, monkeypatch):
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.delattr(module, name)
    model, optimizer = fresh()
    checkpoint.load(tmp_path, model, optimizer)
    assert_same(values(model), values(saved))
    assert {path.suffix for path in tmp_path.rglob("[!.]*.*")} == {".json", ".safetensors"}


def test_format_version_1_stays_readable():
    weight = nn.Parameter(torch.zeros(2, 3))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    extra = checkpoint.load(Path(__file__).parents[1] / "data" / "checkpoint_v1", {"weight": weight}, optimizer)
    assert extra == {"step": 1}
    assert weight.tolist() == [[-0.5, 0.5, 1.5], [2.5, 3.5, 4.5]]
    assert optimizer.state[weight]["momentum_buffer"].eq(1).all() and optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_stopped_at_any_write_leaves_a_whole_checkpoint(tmp_path, saved, monkeypatch, failure):
    monkeypatch.setattr(planning, "FILE_BYTES", 40_000)
    newer, optimizer = fresh()
    writes, fsync, found = [], os.fsync, []

    def failing(descriptor):
        writes.append(descriptor)
        if len(writes) > len(found):
            raise failure
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    while 2 not in found:
        writes.clear()
        with pytest.raises(CheckpointError if isinstance(failure, OSError) else KeyboardInterrupt):
            checkpoint.save(tmp_path, newer, optimizer, {"step": 2})
        model, _ = fresh()
        found.append(checkpoint.load(tmp_path, model)["step"])
        assert_same(values(model), values(saved if found[-1] == 1 else newer))
        assert len(list(tmp_path.glob("shards-*"))) == found[-1]  # an unfinished save gives its room back
    assert len(found) > 4


def test_a_save_removes_old_shards_and_nothing_else(tmp_path, saved):
    (tmp_path / "shards-of-mine").mkdir()
    checkpoint.save(tmp_path, saved)
    assert len(list(tmp_path.glob("shards-*"))) == 2 and (tmp_path / "shards-of-mine").is_dir()


def test_a_save_keeps_an_index_that_is_not_ours(tmp_path):
    (tmp_path / "index.json").write_text("[]")
    with pytest.raises(CheckpointError, match="not a checkpoint's index"):
        checkpoint.save(tmp_path, fresh()[0])
    assert (tmp_path / "index.json").read_text() == "[]"


def flip_bit(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def zero_half_a_shard(folder):
    path = next(folder.rglob("*.safetensors"))
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)


def edit_index(change):
    def damage(folder):
        index = json.loads((folder / "index.json").read_text())
        change(index, index["tensors"]["model/0.weight"])
        (folder / "index.json").write_text(json.dumps(index))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "index.json").unlink(), "has lost its index.json"),
        (lambda folder: shutil.rmtree(folder), "holds no checkpoint"),
        (lambda folder: (folder / "index.json").write_text("[" * 5000), "is damaged"),
        (lambda folder: flip_bit(next(folder.rglob("*.safetensors")), -5), "does not match its checksum"),
        (zero_half_a_shard, "does not match its checksum"),
        (edit_index(lambda index, _: index["values"]["extra"].update(step=2)), "does not match its checksum"),
        (edit_index(lambda index, _: index.update(version=1)), "does not match its checksum"),
        (lambda folder: os.truncate(folder / "index.json", 100), "is damaged"),
        (lambda folder: next(folder.rglob("*.safetensors")).unlink(), "is missing or damaged"),
        (lambda folder: os.truncate(next(folder.rglob("*.safetensors")), 9000), "is missing or damaged"),
        (edit_index(lambda index, _: index.update(version=3)), "format version 3.*upgrade"),
        (edit_index(lambda index, _: index.update(shards="..")), "names the file"),
        (edit_index(lambda _, tensor: tensor.update(dtype="load")), "unknown dtype"),
        (edit_index(lambda _, tensor: tensor.update(pieces=[])), "do not cover"),
        (edit_index(lambda _, tensor: tensor["pieces"][0].update(offsets=[1, 0])), "lies outside"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(tmp_path, saved, damage, message):
    damage(tmp_path)
    model, optimizer = fresh()
    before = values(model)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(tmp_path, model, optimizer)
    assert_same(values(model), before)


def test_arguments_that_do_not_fit(tmp_path, saved):
    with pytest.raises(CheckpointError, match=r"gate_up_proj is \[4, 64, 32\] there and \[4, 128, 32\] here \(1 more"):
        checkpoint.load(tmp_path, fresh(width=64)[0])
    with pytest.raises(CheckpointError, match="state of AdamW, but optimizer is SGD"):
        checkpoint.load(tmp_path, saved, torch.optim.SGD(saved.parameters()))
    with pytest.raises(CheckpointError, match="that the model does not"):
        checkpoint.load(tmp_path, saved, fresh()[1])
    with pytest.raises(CheckpointError, match="meta device"):
        checkpoint.load(tmp_path, fresh("meta")[0])
    with pytest.raises(CheckpointError, match="extra holds a value that cannot be saved"):
        checkpoint.save(tmp_path, saved, extra={"path": tmp_path})
    assert checkpoint.read_extra(tmp_path) == {"step": 1}


def test_no_flipped_bit_of_the_index_changes_what_is_loaded(tmp_path):
    checkpoint.save(tmp_path, {"a": torch.ones(2, 3)}, extra={"step": 12, 3: None})
    path = tmp_path / "index.json"
    for position in range(path.stat().st_size):
        flip_bit(path, position, position % 8)
        with pytest.raises(CheckpointError):
            checkpoint.read_extra(tmp_path)
        flip_bit(path, position, position % 8)
    assert checkpoint.read_extra(tmp_path) == {"step": 12, "3": None}


def test_shards_that_lost_their_index_are_kept_and_can_be_used_again(tmp_path, saved):
    (tmp_path / "index.json").unlink()
    (shards,), (model, optimizer) = tmp_path.glob("shards-*"), fresh()
    assert checkpoint.exists(tmp_path)
    with pytest.raises(CheckpointError, match=f"kept in {shards}. To use them, copy {shards}/index.json there"):
        checkpoint.save(tmp_path, model)
    shutil.copy(shards / "index.json", tmp_path)
    assert checkpoint.load(tmp_path, model, optimizer) == {"step": 1}
    assert_same(values(model), values(saved))


def test_shards_of_version_1_that_lost_their_index_are_kept(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "checkpoint_v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "index.json").unlink()
    with pytest.raises(CheckpointError, match=r"kept in .*shards-15e4.*from a backup"):
        checkpoint.save(tmp_path, fresh()[0])
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


@pytest.fixture
def paused(monkeypatch):
    """Saves on other threads stop after their first file until `go` is set."""
    reached, go, write_file = threading.Event(), threading.Event(), storage.write_file

    def write_and_wait(*arguments):
        write_file(*arguments)
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            assert go.wait(60)

    monkeypatch.setattr(storage, "write_file", write_and_wait)
    yield reached, go
    go.set()


def test_of_two_saves_at_once_the_second_fails(tmp_path, paused):
    (reached, go), (model, _), folder = paused, fresh(), tmp_path / "checkpoint"
    first = threading.Thread(target=checkpoint.save, args=(folder, model, None, {"step": 1}))
    first.start()
    assert reached.wait(60)
    with pytest.raises(CheckpointError, match="another save is writing"):
        checkpoint.save(folder, fresh()[0], extra={"step": 2})
    # This is what a kill during a run's first save leaves, and it is no lost index.
    killed = shutil.copytree(folder, tmp_path / "killed")
    assert not checkpoint.exists(killed)
    checkpoint.save(killed, model)
    assert len(list(killed.glob("shards-*"))) == 1
    go.set()
    first.join()
    other, _ = fresh()
    assert checkpoint.load(folder, other) == {"step": 1}
    assert_same(values(other), values(model))


def test_a_write_that_finds_no_room_names_the_cause_and_keeps_the_checkpoint(tmp_path, saved):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    larger = {"weight": torch.zeros(1 << 22)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot save to .*File too large"):
            checkpoint.save(tmp_path, larger)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint.load(tmp_path, saved) == {"step": 1} and len(list(tmp_path.glob("shards-*"))) == 1


def test_a_background_save_holds_the_state_at_its_call(tmp_path, saved, paused, monkeypatch):
    monkeypatch.setattr(planning, "FILE_BYTES", 1)
    (reached, go), (model, optimizer), extra = paused, fresh(), {"steps": [2]}
    step(model, optimizer)
    saving = checkpoint.save(tmp_path, model, optimizer, extra, background=True)
    assert reached.wait(60)
    losses = [step(model, optimizer) for _ in range(2)]
    extra["steps"].append(3)
    assert not saving.done() and checkpoint.read_extra(tmp_path) == {"step": 1}
    go.set()
    assert checkpoint.load(tmp_path, model, optimizer) == {"steps": [2]}
    assert saving.done() and [step(model, optimizer) for _ in range(2)] == losses


def test_a_failed_background_save_is_raised_once(tmp_path, saved):
    no_folder = tmp_path / "index.json" / "below"
    with pytest.raises(CheckpointError, match="Not a directory"):
        checkpoint.save(no_folder, saved, background=True).wait()
    checkpoint.save(no_folder, saved, background=True)
    with pytest.raises(CheckpointError, match="Not a directory"):
        checkpoint.save(tmp_path, saved)
    checkpoint.save(tmp_path, saved)


def test_several_optimizers_and_parts(tmp_path):
    def start(lr):
        model, _ = fresh()
        return model, [torch.optim.SGD(model[0].parameters(), lr, 0.9), torch.optim.AdamW(model[1].parameters(), lr)]

    def losses(model, optimizers):
        both = mock.Mock(step=lambda: [each.step() for each in optimizers], zero_grad=model.zero_grad)
        return [step(model, both) for _ in range(3)]

    (model, optimizers), (other, others) = start(0.02), start(0.5)
    losses(model, optimizers)
    checkpoint.save(tmp_path, [model[:1], model[1:], {"unused": model.unused}], optimizers)
    checkpoint.load(tmp_path, other, others[::-1])
    assert losses(other, others) == losses(model, optimizers)
    with pytest.raises(CheckpointError, match=r"two optimizers train 0\.weight"):
        checkpoint.save(tmp_path, model, [*optimizers, torch.optim.SGD(model.parameters())])
    with pytest.raises(CheckpointError, match="two parts of the model have a tensor named"):
        checkpoint.save(tmp_path, [model, other])
