import shutil

import pytest
import torch

from moe_mx.recipes.run import folder
from tests.recipes.runs import arguments, losses, rows_of, torchrun, train

pytestmark = pytest.mark.usefixtures("no_plot")

# On its first attempt, rank 1 dies in its second save: after it has written its shard, before the save is complete.
DIES_IN_MID_SAVE = """
import itertools, os, signal, sys
from moe_mx.cli import main
from moe_mx.parallel.checkpoint import saving

saves, write = itertools.count(1), saving.write_pieces

def write_and_die(*args):
    result = write(*args)
    if next(saves) == 2 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return result

saving.write_pieces = write_and_die
sys.exit(main())
"""

# Tries one mistake after another, each of which must stop both ranks.
MISTAKES = """
import os, sys
from moe_mx.cli import main

rank = int(os.environ["RANK"])
mistakes = [["--set", "model.num_experts=3"], ["--seed", str(rank)], ["--steps", str(1 - rank)], ["--data", "typo"]]
for attempt, mistake in enumerate(mistakes):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
    assert main(sys.argv[1:] + mistake) == 2
    import torch.distributed
    torch.distributed.destroy_process_group()
"""


# In step 3, rank 1 sends SIGTERM to torchrun, as a scheduler would, and waits until torchrun has passed it on.
PREEMPTED = """
import os, signal, sys
from moe_mx.cli import main
from moe_mx.recipes.run.learner import Learner

def step(learner, number, step=Learner.step):
    if (number, os.environ["RANK"]) == (3, "1"):
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        os.kill(os.getppid(), signal.SIGTERM)
        os.read(woken, 1)
    return step(learner, number)

Learner.step = step
sys.exit(main())
"""

# Resumes the run in one folder, and then makes the same run without a break in another.
RESUMED_AND_WHOLE = """
import sys
from moe_mx.cli import main

assert main(sys.argv[2:]) == 0 and main([*sys.argv[2:], "--out", sys.argv[1]]) == 0
"""


def assert_follows(rows, expected):
    """Ranks cut wgrad's blocks of tokens at other places, so weights drift apart by rounding."""
    assert [row["step"] for row in rows] == [row["step"] for row in expected]
    for row, wanted in zip(rows, expected, strict=True):
        for key, tolerance in (("loss", 3e-3), ("held_out_loss", 3e-3), ("grad_norm", 5e-2)):
            assert row.get(key, 0) == pytest.approx(wanted.get(key, 0), rel=tolerance), f"{key} of step {row['step']}"


def test_four_ranks_resume_on_one_and_on_two_that_lose_a_rank(tmp_path):
    options = "--steps", 6, "--checkpoint-every", 1, "--probe-every", 2
    alone = train(tmp_path, *options, out="alone")
    four = torchrun(4, "-m", "moe_mx", *arguments(tmp_path, *options, "--ep", 2, "--stop-after", 2, out="two"))
    assert four.stdout.count("kernels:") == 1 and "on CPU, 4 gloo ranks" in four.stdout
    begun = rows_of(tmp_path / "two")
    assert_follows(begun, alone[:2])
    assert begun[0]["loss"] == pytest.approx(alone[0]["loss"], rel=1e-5)
    assert begun[1].keys() == alone[1].keys()
    assert begun[0]["expert_load"] == alone[0]["expert_load"]

    shutil.copytree(tmp_path / "two", tmp_path / "one")
    one = train(tmp_path, *options, out="one")
    (script := tmp_path / "dies.py").write_text(DIES_IN_MID_SAVE)
    done = torchrun(2, "--max-restarts", 1, script, *arguments(tmp_path, *options, "--ep", 2, out="two"))
    assert "resuming after step 2" in done.stdout and "resuming after step 3" in done.stdout
    two = rows_of(tmp_path / "two")
    assert one[:2] == two[:2] == begun
    assert two[2]["loss"] == pytest.approx(one[2]["loss"], rel=1e-5)
    assert_follows(one, alone)
    assert_follows(two, alone)


def test_sigterm_leaves_a_checkpoint_from_which_two_ranks_resume_to_the_same_losses(tmp_path):
    options = arguments(tmp_path, "--steps", 5, "--checkpoint-every", 0, "--ep", 2)
    (script := tmp_path / "preempted.py").write_text(PREEMPTED)
    stopped = torchrun(2, script, *options, check=False)
    assert stopped.returncode and "Stopped, with a checkpoint" in stopped.stdout, stopped.stderr
    assert len(rows_of(tmp_path / "run")) == 3
    script.write_text(RESUMED_AND_WHOLE)
    assert "resuming after step 3" in torchrun(2, script, tmp_path / "whole", *options).stdout
    assert losses(rows_of(tmp_path / "run")) == losses(rows_of(tmp_path / "whole"))


def test_a_mistake_on_any_rank_stops_every_rank(tmp_path):
    (script := tmp_path / "mistakes.py").write_text(MISTAKES)
    errors = torchrun(2, script, *arguments(tmp_path, "--ep", 2)).stderr
    for message in (
        "--ep is 2, but must divide the model's 3 experts",
        "training.seed is 0 on rank 0 and 1 on rank 1",
        "on rank 1, training.steps is 0",
        "typo, which does not exist",
    ):
        assert errors.count(message) == 2, message


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "precision"), [(2, "mxfp8"), (1, "mxfp8"), (2, "bf16")])
def test_it_trains_through_the_cuda_kernels(tmp_path, ranks, precision):
    """With one GPU, two ranks share it through gloo, and one rank uses NCCL."""
    torchrun(ranks, "-m", "moe_mx", "train", "--ep", ranks, "--precision", precision, "--out", tmp_path)
    rows, run = rows_of(tmp_path), folder.read_run(tmp_path)
    assert rows[-1]["held_out_loss"] < 0.6 * rows[0]["initial_held_out_loss"]
    assert f"{ranks} {'nccl' if torch.cuda.device_count() >= ranks else 'gloo'} rank" in run["device"]
    products = [name for name in run["kernels"] if "gemm" in name or "wgrad" in name]
    assert all(name.startswith("cuda.") for name in products) and bool(products) == (precision == "mxfp8")
