import json
import os
import shutil
from pathlib import Path

import pytest

from moe_mx.recipes import folder
from tests.recipes.runs import TEXT, arguments, losses, python, refusal, rows_of, train

pytestmark = pytest.mark.usefixtures("no_plot")

# Forks a run for each change that it makes to its folder, kills it just before that change, and runs it again.
KILL_EVERYWHERE = """
import itertools, os, signal, sys
import torch._dynamo
from moe_mx.cli import main
from moe_mx.recipes import loop

loop.plot_losses = lambda groups, path: True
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
    done = python("-c", KILL_EVERYWHERE, tmp_path, *arguments(tmp_path), CUDA_VISIBLE_DEVICES="")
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
    record.write_text("{")
    assert "run.json is damaged" in refusal(capsys, arguments(tmp_path))
    assert rows_of(tmp_path / "run") == rows
