import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from moe_mx.cli import main
from moe_mx.recipes.run import folder
from moe_mx.recipes.run.learner import Learner
from tests.recipes.runs import TEXT, arguments, contents, losses, python, refusal, rows_of, train

pytestmark = pytest.mark.usefixtures("no_plot")

# Forks a run for each change that it makes to its folder, kills it just before that change, and runs it again.
KILL_EVERYWHERE = """
import itertools, os, signal, sys
import torch._dynamo
from moe_mx.cli import main
from moe_mx.recipes.run import recipe

recipe.plot_losses = lambda groups, path: True
root, *argv = sys.argv[1:]

def run(out, fatal):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    changes = itertools.count()

    def watch(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and next(changes) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    os._exit(main([*argv, "--out", out]))

assert main([*argv, "--out", f"{root}/whole"]) == 0
for moment in itertools.count():
    status = run(f"{root}/killed-{moment}", moment)
    assert status in (0, -signal.SIGKILL) and main([*argv, "--out", f"{root}/killed-{moment}"]) == 0
    if status == 0:
        break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_killed_at_any_moment_resumes_to_the_same_losses(tmp_path):
    done = python(
        "-c", KILL_EVERYWHERE, tmp_path, *arguments(tmp_path, "--keep-checkpoints", 2), CUDA_VISIBLE_DEVICES=""
    )
    whole, killed = losses(rows_of(tmp_path / "whole")), list(tmp_path.glob("killed-*"))
    assert len(whole) == 4 and len(killed) > 15 and done.stdout.count("resuming after step 2") >= 3
    for out in killed:
        assert losses(rows_of(out)) == whole, out.name


@pytest.mark.parametrize("balance", ["bias", "loss"])
def test_rows_past_the_checkpoint_are_replaced_even_if_torn(tmp_path, capsys, balance):
    options = "--set", f"model.balance={balance}", "--steps", 6
    whole = train(tmp_path, *options, out="whole")
    assert len(train(tmp_path, *options, "--stop-after", 3)) == 3
    with open(tmp_path / "run" / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "loss": 9.0}\n{"step": 5, "lo')
    assert losses(train(tmp_path, *options)) == losses(whole)
    assert "resuming after step 3 of 6" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_run_on_the_gpu_resumes_to_the_same_losses(tmp_path, capsys):
    """The sequences fit one block of attention, so its backward sums in a fixed order."""
    options = "--device", "cuda", "--steps", 6
    whole = train(tmp_path, *options, out="whole")
    assert len(train(tmp_path, *options, "--stop-after", 3)) == 3
    assert losses(train(tmp_path, *options)) == losses(whole)
    assert "resuming after step 3 of 6" in capsys.readouterr().out


def test_a_run_stored_in_format_1_resumes(tmp_path, capsys):
    """The folder is as the first release wrote it. It must never be written again."""
    shutil.copytree(Path(__file__).parent / "run-format-1", tmp_path / "run")
    rows = train(tmp_path, "--set", "model.hidden_size=4", "--set", "model.intermediate_size=8")
    assert "resuming after step 2" in capsys.readouterr().out
    assert [row["loss"] for row in rows[2:]] == pytest.approx([5.7435, 5.6778], rel=1e-3)


def test_a_run_of_the_first_release_keeps_its_reading_and_its_defaults(tmp_path, capsys):
    """That release read a CSV file as text."""
    shutil.copytree(Path(__file__).parent / "run-format-1", tmp_path / "run")
    (tmp_path / "text.csv").write_text(TEXT, encoding="utf-8")
    options = "--set", "model.hidden_size=4", "--set", "model.intermediate_size=8", "--data", tmp_path / "text.csv"
    cosine = arguments(tmp_path, *options, "--set", "training.schedule=cosine")
    assert "training.schedule was 'linear'" in refusal(capsys, cosine)
    train(tmp_path, *options, "--stop-after", 3)
    assert [row["loss"] for row in train(tmp_path, *options)[2:]] == pytest.approx([5.7435, 5.6778], rel=1e-3)
    assert "text.csv, line 1" in refusal(capsys, arguments(tmp_path, *options, out="new"))


@pytest.mark.parametrize(
    ("signals", "status"), [(["SIGTERM"], 143), (["SIGTERM"] * 2, 143), (["SIGINT"], 130), (["SIGINT"] * 2, 130)]
)
def test_a_signal_saves_and_stops_unless_it_is_a_second_ctrl_c(tmp_path, capsys, monkeypatch, signals, status):
    def interrupted(learner, number, step=Learner.step):
        for name in signals if number == 3 else ():
            signal.raise_signal(getattr(signal, name))
        return step(learner, number)

    options, handler = ("--checkpoint-every", 0), signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", interrupted)
        assert main(arguments(tmp_path, *options)) == status
    assert signal.getsignal(signal.SIGTERM) == handler
    assert losses(train(tmp_path, *options)) == losses(train(tmp_path, out="whole"))
    assert ("resuming after step 3" in capsys.readouterr().out) == (signals != ["SIGINT"] * 2)


def test_stop_after_saves_even_at_the_last_step(tmp_path, capsys):
    first = train(tmp_path, "--checkpoint-every", 0, "--stop-after", 4)
    assert train(tmp_path, "--steps", 5)[:4] == first and "resuming after step 4" in capsys.readouterr().out


@pytest.mark.parametrize("stale_checkpoint", [False, True])
def test_a_finished_run_without_a_checkpoint_is_never_begun_again(tmp_path, capsys, stale_checkpoint):
    if stale_checkpoint:
        train(tmp_path, "--stop-after", 2)
    train(tmp_path, "--checkpoint-every", 0)
    before = contents(tmp_path / "run")
    train(tmp_path, "--checkpoint-every", 0)
    train(tmp_path, "--stop-after", 3)
    assert "no checkpoint of that step" in refusal(capsys, arguments(tmp_path, "--steps", 5))
    assert contents(tmp_path / "run") == before


def test_the_last_checkpoints_are_kept_and_an_earlier_one_resumes(tmp_path, capsys):
    options = "--steps", 12, "--checkpoint-every", 1, "--keep-checkpoints", 3
    rows = train(tmp_path, *options, "--stop-after", 11)
    kept = {path.name for path in (tmp_path / "run").glob("*checkpoint*")}
    assert kept == {"checkpoint", "checkpoint-step-9", "checkpoint-step-10"}
    shutil.rmtree(tmp_path / "run" / "checkpoint")
    assert losses(train(tmp_path, *options, "--keep-checkpoints", 1))[:11] == losses(rows)
    assert "resuming after step 10" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "run").glob("*checkpoint*")} == kept


@pytest.mark.parametrize("damage", ["a flipped bit", "half zeroed", "another step", "no index"])
def test_a_damaged_checkpoint_stops_the_run_and_nothing_changes(tmp_path, capsys, damage):
    train(tmp_path, "--stop-after", 2)
    index, shard = (next((tmp_path / "run" / "checkpoint").rglob(name)) for name in ("index.json", "*.safetensors"))
    stored, half = shard.read_bytes(), shard.stat().st_size // 2
    if damage == "no index":
        index.unlink()
    elif damage == "another step":
        index.write_text(re.sub(r'("step": ?)2', r"\g<1>1", index.read_text()))
    else:
        shard.write_bytes(stored[:-half] + bytes(half) if "half" in damage else stored[:-1] + bytes([stored[-1] ^ 1]))
    before = contents(tmp_path / "run")
    assert (index if damage in ("no index", "another step") else shard).name in refusal(capsys, arguments(tmp_path))
    assert contents(tmp_path / "run") == before


def test_a_finished_run_is_left_alone_or_extended(tmp_path, capsys):
    first = train(tmp_path)
    assert train(tmp_path) == first and "step 4 is already done" in capsys.readouterr().out
    longer = train(tmp_path, "--steps", 6)
    assert longer[:4] == first and len(longer) == 6


def test_another_run_is_refused_and_nothing_is_lost(tmp_path, capsys):
    before = train(tmp_path, "--stop-after", 2)
    (tmp_path / "other.txt").write_text(TEXT.upper(), encoding="utf-8")
    for options, message in (
        (["--precision", "bf16"], "precision was 'mxfp8' and is now 'bf16'"),
        (["--set", "model.layers=2"], "model.layers was 1 and is now 2"),
        (["--data", tmp_path / "other.txt"], "data was"),
        (["--steps", 1], "has taken 2"),
    ):
        assert message in refusal(capsys, arguments(tmp_path, *options))
    assert train(tmp_path)[:2] == before


def test_a_run_that_never_took_a_step_gives_way(tmp_path, capsys):
    refusal(capsys, arguments(tmp_path, "--set", "mxfp8.backend=cuda", "--seed", 1))
    assert len(train(tmp_path)) == 4


def test_a_folder_that_is_not_ours_to_write(tmp_path, capsys):
    assert "is a file" in refusal(capsys, arguments(tmp_path, out="text.txt"))
    assert "text.txt" in refusal(capsys, arguments(tmp_path, out="text.txt/run"))
    (tmp_path / "metrics.jsonl").write_text("precious")
    assert "belongs to no run" in refusal(capsys, arguments(tmp_path, out="."))
    assert (tmp_path / "metrics.jsonl").read_text() == "precious"
    with folder.claim(tmp_path / "run"):
        assert "another run is writing" in refusal(capsys, arguments(tmp_path))


def test_damaged_and_newer_files_are_named(tmp_path, capsys):
    rows = train(tmp_path, "--stop-after", 2)
    shard = next((tmp_path / "run" / "checkpoint").rglob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:100])
    assert shard.name in refusal(capsys, arguments(tmp_path))
    record = tmp_path / "run" / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    assert "has format 2" in refusal(capsys, arguments(tmp_path))
    record.write_text("[" * 200_000)
    assert "run.json is nested too deeply" in refusal(capsys, arguments(tmp_path))
    record.write_text("{")
    assert "run.json is damaged" in refusal(capsys, arguments(tmp_path))
    assert rows_of(tmp_path / "run") == rows
