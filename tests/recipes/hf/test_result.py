"""`finetune` loses nothing: not the user's files, not what the base model had, and not its own result."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from moe_mx.cli import main
from moe_mx.recipes.hf import result
from tests.recipes.runs import contents, losses, refusal
from tests.recipes.tuning import arguments, finetune, make_tokenizer, save_base, transformers

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def own(base, tmp_path):
    return shutil.copytree(base, tmp_path / "base")


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "tokenizer.json",
        "model.safetensors.index.json",
        "chat_template.jinja",
        "adapter_config.json",
    ],
)
def test_a_users_file_in_the_way_is_refused_before_training(base, tmp_path, capsys, name):
    (tmp_path / name).write_text("precious")
    assert f"{name} belongs to no run" in refusal(capsys, arguments(base, tmp_path))
    assert contents(tmp_path) == {name: b"precious"}


def test_and_so_is_one_that_arrives_later(base, tmp_path, capsys, monkeypatch):
    finetune(base, tmp_path, "--stop-after", 1)
    (tmp_path / "tokenizer.json").write_text("precious")
    assert "tokenizer.json belongs to no run" in refusal(capsys, arguments(base, tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    write = result.write_model
    monkeypatch.setattr(result, "write_model", lambda *a: (write(*a), (tmp_path / "tokenizer.json").write_text("mine")))
    assert "the tuned model is in" in refusal(capsys, arguments(base, tmp_path))
    assert (tmp_path / "tokenizer.json").read_text() == "mine"
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / result.DRAFT)


@pytest.mark.parametrize("changed", ["weights", "tokenizer"])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_base_model_that_has_changed_is_refused(own, tmp_path, capsys, changed, stop):
    options = tmp_path / "run", "--only", "*.experts.*"
    finetune(own, *options, "--stop-after", stop)
    before = contents(tmp_path / "run")
    if changed == "weights":
        tensors = load_file(own / "model.safetensors")
        save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2}, own / "other", {"format": "pt"})
        (own / "other").replace(own / "model.safetensors")
    else:
        make_tokenizer("{{ messages }}").save_pretrained(own)
    assert "model.files_sha256 was" in refusal(capsys, arguments(own, *options))
    assert contents(tmp_path / "run") == before


def test_a_finished_model_is_left_alone_or_trained_further(base, tmp_path):
    finetune(base, tmp_path, "--steps", 2)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 7}')
    before = contents(tmp_path)
    finetune(base, tmp_path, "--steps", 2)
    assert contents(tmp_path) == before
    (tmp_path / "model.safetensors").unlink()
    finetune(base, tmp_path, "--steps", 2)
    assert contents(tmp_path)["model.safetensors"] == before["model.safetensors"]
    assert len(finetune(base, tmp_path)) == 4 and contents(tmp_path)["model.safetensors"] != before["model.safetensors"]


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("killed", ["before the config", "after it"])
def test_a_longer_run_that_was_killed_in_its_last_save_is_not_taken_for_the_first(
    base, tmp_path, capsys, monkeypatch, killed, lora
):
    def dying(path, target, rename=Path.rename):
        is_config = Path(target).name in ("config.json", "adapter_config.json") and Path(target).parent == tmp_path
        if not is_config or killed == "after it":
            rename(path, target)
        if is_config:
            raise KeyboardInterrupt
        return Path(target)

    finetune(base, tmp_path, "--steps", 1, "--lora", lora)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying)
        assert main(arguments(base, tmp_path, "--steps", 2, "--lora", lora)) == 130
    assert "has taken 2" in refusal(capsys, arguments(base, tmp_path, "--steps", 1, "--lora", lora))
    finetune(base, tmp_path, "--steps", 2, "--lora", lora)
    (config := tmp_path / ("adapter_config.json" if lora else "config.json")).unlink()
    finetune(base, tmp_path, "--steps", 2, "--lora", lora)
    assert config.exists() and not list(tmp_path.glob(".*partial"))


def test_a_run_that_was_killed_while_it_pruned_leaves_no_litter(base, tmp_path, monkeypatch):
    def dying(path, rmtree=shutil.rmtree, **options):
        if Path(path).name == ".checkpoint.partial" and Path(path).exists():
            raise KeyboardInterrupt
        rmtree(path, **options)

    more = "--steps", 3, "--checkpoint-every", 1, "--keep-checkpoints", 2
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", dying)
        assert main(arguments(base, tmp_path, *more)) == 130
    assert list(tmp_path.glob(".*partial"))
    finetune(base, tmp_path, *more)
    assert not list(tmp_path.glob(".*partial"))


def test_what_the_base_model_had_is_kept_or_named_before_training(own, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(transformers.MixtralForCausalLM, "_keys_to_ignore_on_load_unexpected", ["^mtp"])
    (own / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9, "own_key": 1}')
    (own / "LICENSE").write_text("terms")
    tensors = load_file(own / "model.safetensors") | {"mtp.weight": torch.ones(2), "extra": torch.ones(2)}
    save_file(tensors, own / "other", {"format": "pt"})
    (own / "other").replace(own / "model.safetensors")
    finetune(own, tmp_path / "run", "--steps", 1)
    assert (tmp_path / "run" / "generation_config.json").read_bytes() == (own / "generation_config.json").read_bytes()
    assert "not copied to the result: text.txt" in capsys.readouterr().out.partition("kernels:")[0]
    saved = load_file(tmp_path / "run" / "model.safetensors")
    assert saved.keys() == tensors.keys() and saved["mtp.weight"].tolist() == saved["extra"].tolist() == [1, 1]
    assert (tmp_path / "run" / "LICENSE").read_text() == "terms"
    (tmp_path / "LICENSE").write_text("mine")
    finetune(own, tmp_path, "--steps", 1)
    assert (tmp_path / "LICENSE").read_text() == "mine"


@pytest.mark.parametrize(
    "error",
    [kind("No space left on device") for kind in (SafetensorError, Exception)]
    + [OSError(errno.ENOSPC, "No space left on device")],
)
def test_a_full_disk_at_the_end_is_named_and_costs_no_training(base, tmp_path, capsys, monkeypatch, error):
    def fail(model, folder, *_):
        folder.mkdir()
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(result, "write_model", fail)
        assert "No space left on device" in refusal(capsys, arguments(base, tmp_path, "--steps", 1))
    assert not (tmp_path / result.DRAFT).exists()
    finetune(base, tmp_path, "--steps", 1)
    assert "step 1 is already done" in capsys.readouterr().out and (tmp_path / "config.json").exists()


def test_a_disk_that_is_too_small_is_named_before_training(base, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "0.00 GB free" in refusal(capsys, arguments(base, tmp_path)) and contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("more", "copies"),
    [
        (["--trainable-codes", "--checkpoint-every", 0], 0),  # Granite's codes are saved as floats.
        (["--trainable-codes"], 1),
        ([], 1),
        (["--checkpoint-every", 1], 2),  # The old one goes only once the new one is whole.
    ],
)
def test_the_disk_must_hold_what_the_run_writes_and_no_more(tmp_path, capsys, monkeypatch, more, copies):
    base = save_base(tmp_path / "base", "granitemoe", intermediate_size=1024, num_hidden_layers=1)
    tensors = load_file(base / "model.safetensors") | {"mtp.weight": torch.ones(100_000)}
    save_file(tensors, base / "other", {"format": "pt"})
    (base / "other").replace(base / "model.safetensors")
    more = *more, "--steps", 2, "--set", "training.eval_every=0"
    finetune(base, tmp_path / "roomy", *more)
    sizes = {name: len(content) for name, content in contents(tmp_path / "roomy").items()}
    saved = sum(size for name, size in sizes.items() if name.startswith("checkpoint"))
    need, usage = max(copies * saved, sum(sizes.values())), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0.95 * need))
    assert "GB free" in refusal(capsys, arguments(base, tmp_path / "run", *more)) and contents(tmp_path / "run") == {}
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage._replace(free=1.02 * need - sum(map(len, contents(path).values())))
    )
    finetune(base, tmp_path / "run", *more, *["--stop-after", 1] * (copies == 2))
    finetune(base, tmp_path / "run", *more)


def test_a_config_nested_too_deeply(own, tmp_path, capsys):
    (own / "config.json").write_text('{"a": ' + "[" * 200_000)
    assert "cannot load the config" in refusal(capsys, arguments(own, tmp_path / "run"))


def test_a_run_of_the_first_release_goes_on_and_may_replace_its_own_model(base, tmp_path, capsys):
    def as_released():
        run = json.loads((tmp_path / "run" / "run.json").read_text())
        new = ("model.loss_on", "model.packing", "model.files_sha256", "model.lora", "model.lora_modules", "eval_data")
        new += ("model.files", "training.trainable_codes")
        run = {key: run[key] for key in ("format", "id", "settings", "device", "torch", "kernels")}
        run["settings"] = {key: value for key, value in run["settings"].items() if key not in new}
        (tmp_path / "run" / "run.json").write_text(json.dumps(run))

    whole = finetune(base, tmp_path / "whole")
    finetune(base, tmp_path / "run", "--stop-after", 2)
    as_released()
    assert "loss_on was 'all'" in refusal(capsys, arguments(base, tmp_path / "run", "--loss-on", "answers"))
    assert losses(finetune(base, tmp_path / "run")) == losses(whole)
    as_released()
    before = contents(tmp_path / "run")
    finetune(base, tmp_path / "run")
    assert contents(tmp_path / "run") == before
    assert len(finetune(base, tmp_path / "run", "--steps", 5)) == 5
