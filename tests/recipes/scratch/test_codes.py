"""`--trainable-codes` in `train` and `fidelity`."""

import pytest
import torch
from safetensors.torch import load_file

from moe_mx.cli import main
from moe_mx.parallel import checkpoint
from moe_mx.recipes.paired import branches, gaps
from moe_mx.recipes.run.learner import Learner
from tests.helpers import devices
from tests.recipes.runs import arguments, losses, refusal, rows_of, torchrun, train

pytestmark = pytest.mark.usefixtures("no_plot")

IN_BACKWARD = "--trainable-codes", "--set", "training.max_grad_norm=0"


@devices
@pytest.mark.parametrize("options", [IN_BACKWARD, ("--trainable-codes", "--micro-batch-size", 4)])
def test_it_learns_and_resumes_to_the_same_losses(tmp_path, capsys, device, options):
    options = *options, "--device", device, "--steps", 8, "--set", "model.shared_intermediate_size=32"
    whole = train(tmp_path, *options, out="whole")
    assert whole[-1]["held_out_loss"] < 0.8 * whole[0]["initial_held_out_loss"]
    train(tmp_path, *options, "--stop-after", 3)
    assert "trainable_codes was True" in refusal(capsys, arguments(tmp_path, *options[1:]))
    assert losses(train(tmp_path, *options)) == losses(whole)
    checkpoint.export(tmp_path / "run" / "checkpoint", tmp_path / "state")
    assert load_file(tmp_path / "state")["blocks.0.moe.experts.down_proj"].dtype == torch.uint8


def test_two_ranks_continue_a_run(tmp_path):
    whole = train(tmp_path, *IN_BACKWARD, out="whole")
    train(tmp_path, *IN_BACKWARD, "--stop-after", 2)
    torchrun(2, "-m", "moe_mx", *arguments(tmp_path, *IN_BACKWARD, "--ep", 2))
    assert rows_of(tmp_path / "run")[-1]["held_out_loss"] == pytest.approx(whole[-1]["held_out_loss"], rel=2e-3)


def test_a_gradient_that_is_not_finite_stops_the_run(tmp_path, capsys, monkeypatch):
    def poisoned(learner, number, step=Learner.step):
        if number == 2:
            learner.task.model.head.weight.register_hook(lambda grad: grad * torch.nan)
        return step(learner, number)

    monkeypatch.setattr(Learner, "step", poisoned)
    assert "2 tiles is not finite at step 2" in refusal(capsys, arguments(tmp_path, *IN_BACKWARD))
    assert not (tmp_path / "run" / "checkpoint").exists()


def test_fidelity_starts_its_codes_from_the_trunk(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(branches, "NUDGE", 0)
    monkeypatch.setattr("moe_mx.recipes.paired.fidelity.plot_gaps", lambda results, path: True)
    curves = []
    for out, more in (("floats", []), ("codes", ["--trainable-codes"])):
        main(["fidelity", *arguments(tmp_path, "--trunk", 0.5, "--seeds", 0, 1, *more, out=out)[1:]])
        curves.append(gaps.read(tmp_path / out / gaps.FILE).curves)
        assert ("TileAdafactor" in capsys.readouterr().out) == bool(more)
    floats, codes = (curve["MXFP8"][0] for curve in curves)
    assert curves[0]["bf16"] == curves[1]["bf16"]
    assert codes[3] == pytest.approx(floats[3], rel=1e-6) and codes[4] != floats[4]
