import json

import pytest
import torch

from moe_mx.cli import main
from moe_mx.nn.baseline import Bf16Experts
from moe_mx.recipes.paired import branches, gaps
from tests.recipes.runs import arguments, refusal, train


def fidelity(folder, *more, out="study"):
    return ["fidelity", *arguments(folder, "--trunk", 0.5, *more, out=out)[1:]]


def write_log(out, held_out):
    settings = {"training.batch_size": 2, "training.sequence_length": 5, "training.steps": 4}
    rows = [{"format": 1, "device": "CPU", "parameters": 9, "trunk": 1, "settings": settings}]
    for name, losses in held_out.items():
        for seed, loss in enumerate(losses):
            rows += [
                {"branch": name, "seed": seed} | row for row in ({"step": 4, "loss": loss}, {"held_out_loss": loss})
            ]
    (out / gaps.FILE).write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"branch": "bf')
    return ["fidelity", "--report", "--out", str(out)]


def test_without_the_nudge_a_bf16_branch_is_the_bf16_run(tmp_path, monkeypatch, no_plot):
    monkeypatch.setattr(branches, "NUDGE", 0)
    monkeypatch.setattr("moe_mx.recipes.paired.fidelity.plot_gaps", lambda results, path: True)
    main(fidelity(tmp_path, "--seeds", 0, 1))
    results, rows = gaps.read(tmp_path / "study" / gaps.FILE), train(tmp_path, "--precision", "bf16")
    assert results.held_out["bf16"] == [rows[-1]["held_out_loss"]] * 2 and results.noise_floor == 0
    assert results.curves["bf16"][1] == {row["step"]: row["loss"] for row in rows[2:]}


def test_each_branch_runs_what_it_says_in_any_process(tmp_path, capsys):
    options = "--seeds", 3, 4, "--variant", "rounding=floor"
    main(fidelity(tmp_path, *options))
    log = tmp_path / "study" / gaps.FILE
    results, rows = gaps.read(log), [json.loads(line) for line in log.read_text().splitlines()]
    assert list(results.held_out) == ["bf16", "MXFP8", "MXFP8, rounding=floor", gaps.CONTROL]
    every = [loss for losses in results.held_out.values() for loss in losses]
    assert len(set(every)) == 6 and max(every) < 1.01 * min(every)
    for row in (row for row in rows if "kernels" in row):
        assert any("wgrad" in name for name in row["kernels"]) == row["branch"].startswith("MXFP8")
    assert (tmp_path / "study" / "gaps.png").read_bytes().startswith(b"\x89PNG")
    assert "holds an earlier comparison" in refusal(capsys, fidelity(tmp_path))
    main(fidelity(tmp_path, *options, "--jobs", 2, out="parallel"))
    for name, losses in gaps.read(tmp_path / "parallel" / gaps.FILE).held_out.items():
        assert losses == pytest.approx(results.held_out[name], rel=1e-5)


@pytest.mark.gpu
def test_every_kind_of_branch_runs_on_the_gpu(tmp_path):
    main(["fidelity", "--steps", "8", "--seeds", "0", "1", "--variant", "saved=mxfp8", "--out", str(tmp_path)])
    results = gaps.read(tmp_path / gaps.FILE)
    assert len(results.held_out) == 4
    assert all(0 < abs(gap) < 0.02 for name in results.held_out for gap in results.gaps(name))
    assert "cuda." in (tmp_path / gaps.FILE).read_text()


def test_the_control_multiplies_mxfp4_values_and_passes_their_gradient_on():
    control, plain = branches.ControlExperts(2, 32, 32), Bf16Experts(2, 32, 32)
    with torch.no_grad():
        for ours, theirs in zip(control.parameters(), plain.parameters(), strict=True):
            theirs.copy_(torch.tensor([-3, -1.5, 0.5, 1, 2, 4])[torch.randint(6, theirs.shape)])[..., 0] = 4
            ours.copy_(theirs * 1.05)
    inputs = torch.randn(8, 32), torch.randint(2, (8, 1)), torch.ones(8, 1)
    outputs = [experts(*inputs) for experts in (control, plain)]
    torch.stack(outputs).sum().backward()
    assert torch.equal(*outputs) and torch.equal(control.down_proj.grad, plain.down_proj.grad)


@pytest.mark.parametrize(
    ("bf16", "mxfp8", "control", "verdict"),
    [
        ([1.9998, 2.0002], [2.001, 2.002], [2.01], "MXFP8's gap, +0.075%, is within 0.100%"),
        ([1.9998, 2.0002], [2.002, 2.004], [2.01], "MXFP8's gap, +0.150%, is outside"),
        ([1.9998, 2.0002], [2.0, 2.0], [2.0003], "No verdict: the control's gap, +0.015%"),
        ([1.998, 2.002], [2.0, 2.0], [2.1], "No verdict: the noise floor"),
        ([1.9998, 2.0002], [2.0], [], "No verdict: the comparison did not finish"),
    ],
)
def test_the_verdict(tmp_path, capsys, monkeypatch, bf16, mxfp8, control, verdict):
    monkeypatch.setattr("moe_mx.recipes.paired.fidelity.plot_gaps", lambda results, path: True)
    assert main(write_log(tmp_path, {gaps.CONTROL: control, "MXFP8": mxfp8, "bf16": bf16})) == ("within" not in verdict)
    output = capsys.readouterr().out
    assert verdict in output and f"noise floor: {(bf16[1] - bf16[0]) / 2:.3%}" in output
    assert "a trunk of 10 tokens, and branches of 30" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trunk", 0.99], "--trunk is 0.99"),
        (["--seeds", 1], "needs two or more"),
        (["--jobs", 0], "--jobs is 0"),
        (["--variant", "scale=strict"], "did you mean scales?"),
        (["--plot", "a.txt"], "must end in"),
        (["--report"], "branches.jsonl: No such file"),
    ],
)
def test_a_mistake_gets_a_message(tmp_path, capsys, options, message):
    assert message in refusal(capsys, fidelity(tmp_path, *options))
