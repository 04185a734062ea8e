import json

from moe_mx.cli import main
from tests.recipes.runs import refusal, train


def write_run(out, steps, loss, speed, memory):
    rows = [
        {"step": step, "loss": loss + 20 - step, "tokens_per_second": speed if step > 1 else 1}
        | {"peak_memory_bytes": memory * 2**30 if step == 3 else 1}
        | ({"held_out_loss": loss + 21 - step} if step % 10 == 0 else {})
        for step in range(1, steps + 1)
    ]
    out.mkdir()
    (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": ')
    return str(out)


def test_runs_are_compared_at_the_steps_they_share(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "_a", 20, 1.0, 1000, 4)
    write_run(tmp_path / r"$\b$", 30, 1.03, 1500, 3)
    assert main(["compare", "_a", r"$\b$/metrics.jsonl", "--out", "plots/both.svg"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "loss, steps 19-20 1.5000 1.5300 gap +0.0300 (+2.00%)" in lines
    assert "held-out loss, step 20 2.0000 2.0300 gap +0.0300 (+1.50%)" in lines
    assert "speed, median tokens/s 1,000 1,500 1.50x" in lines
    assert "peak memory, GiB 4.00 3.00 0.75x" in lines
    drawing = (tmp_path / "plots" / "both.svg").read_text()
    assert "A: _a" in drawing and r"B: $\b$" in drawing


def test_it_says_what_else_differs(tmp_path, capsys, monkeypatch, no_plot):
    monkeypatch.chdir(tmp_path)
    train(tmp_path, "--precision", "bf16", out="a")
    train(tmp_path, "--seed", 1, out="b")
    capsys.readouterr()
    assert main(["compare", "a", "b"]) == 0
    output = capsys.readouterr().out
    assert "A: a (bf16)" in output and "B: b (mxfp8)" in output and "held-out loss, step 4" in output
    assert output.count("note:") == 1 and "differ in training.seed: 0 and 1" in output
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_what_is_not_a_run(tmp_path, capsys):
    good, bad = write_run(tmp_path / "good", 3, 1, 1, 1), tmp_path / "metrics.jsonl"
    assert "does not exist" in refusal(capsys, ["compare", good, tmp_path])
    for content, message in (("", "no steps"), ("step,loss\n", "line 1"), ('{"step": 9, "loss": 1}', "in common")):
        bad.write_text(content)
        assert message in refusal(capsys, ["compare", good, tmp_path])
    assert "must end in" in refusal(capsys, ["compare", good, good, "--out", bad])
