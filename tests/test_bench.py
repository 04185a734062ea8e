import json

import pytest
import torch

from moe_mx.cli import main
from moe_mx.cli.bench import breakdown, measure, shapes
from tests.helpers import devices, problem, run


def bench(*arguments, device="cpu"):
    return main(["bench", *map(str, arguments), "--device", device, "--seconds", "0.001", "--no-peers"])


@pytest.fixture(autouse=True)
def no_inductor():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@devices
@pytest.mark.parametrize(
    ("suite", "shape", "results"),
    [("op", "300,64,72,3", 1), ("layer", "200,64,32,4,2", 1), ("sweep", "1,64,32,4,2", 2)],
)
def test_writes_figures_and_a_chart(device, suite, shape, results, tmp_path, capsys):
    assert bench(suite, "--shape", shape, "--loads", 32, 64, "--skew", 0.5, "--out", tmp_path, device=device) == 0
    written = json.loads((tmp_path / "bench.json").read_text())
    assert written["version"] == 1 and len(written["results"]) == results
    assert all(row["ms"] > 0 and row["speedup"] > 0 and 0.02 < row["error"] < 0.11 for row in written["results"])
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert ("grouped_wgrad" in capsys.readouterr().out) == (suite != "sweep")


@pytest.mark.gpu
@pytest.mark.parametrize(("suite", "shape"), [("op", "300,64,72,3"), ("layer", "200,64,32,4,2")])
def test_replays_graphs(suite, shape, tmp_path):
    assert bench(suite, "--shape", shape, "--graphs", "--out", tmp_path, device="cuda") == 0
    assert json.loads((tmp_path / "bench.json").read_text())["graphs"]


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    real = measure.grouped_mm
    monkeypatch.setattr(measure, "grouped_mm", lambda *args, **kwargs: 1.1 * real(*args, **kwargs))
    assert bench("--shape", "300,64,72,3") == 1
    assert "300,64,72,3: the results differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "llama5"], "must be m,k,n,experts or llama4"),
        (["--shape", "64,64,64,0"], "must be m,k,n,experts"),
        (["--shape", "64,60,64,2"], "multiples of 8"),
        (["layer", "--shape", "64,64,64,2,3"], "more experts than there are"),
        (["--graphs"], "--graphs needs a GPU"),
        (["--skew", 2], "--skew is 2.0"),
        (["sweep", "--loads", 0], "--loads holds 0"),
        (["--shape", "64,64,64,2", "--backend", "cuda"], "only on sm_90"),
    ],
)
def test_names_a_bad_argument(arguments, message, capsys):
    assert bench(*arguments) == 2
    assert message in capsys.readouterr().err


def test_padding_is_not_counted_as_work():
    inputs = problem([100, 50], 160, 72, "cpu")
    flops = [call.flops for call in breakdown.record(lambda: run(*inputs)) if call.flops]
    assert flops == [2 * 150 * 160 * 72] * 3


def test_loads_are_ragged_or_skewed_as_asked():
    sizes = shapes.group_ends(shapes.OPS["llama4"], 0).diff(prepend=torch.zeros(1).int())
    assert sizes.sum() == 65536 and (sizes % 128).all() and sizes.max() / sizes.min() < 1.3 / 0.7
    index = shapes.choices(shapes.LAYERS["llama4"], 0.5, torch.device("cpu"))
    assert (index == 0).float().mean().item() == pytest.approx(0.5, abs=0.01)
