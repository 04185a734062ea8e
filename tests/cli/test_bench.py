import gc
import json
from types import SimpleNamespace

import pytest
import torch

import moe_mx
from moe_mx.cli import main
from moe_mx.cli.bench import breakdown, changing, layer, measure, model, parallel, report, shapes, timing
from moe_mx.nn.baseline import Bf16Experts
from tests.helpers import assert_close, devices, problem, run


def bench(*arguments, device="cpu"):
    return main(["bench", *map(str, arguments), "--device", device, "--seconds", "0.001", "--no-peers"])


@pytest.fixture(autouse=True)
def no_inductor():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@devices
@pytest.mark.parametrize(
    ("suite", "shape", "results"),
    [
        ("op", "300,64,72,3", 1),
        ("layer", "200,64,32,4,2", 1),
        ("sweep", "1,64,32,4,2", 2),
        ("linear", "100,64,72", 1),
        ("changing", "200,64,32,4,1", 2),
        ("host", "unused", 4),
    ],
)
def test_writes_figures_and_a_chart(device, suite, shape, results, tmp_path, capsys):
    assert bench(suite, "--shape", shape, "--loads", 32, 64, "--skew", 0.5, "--out", tmp_path, device=device) == 0
    written = json.loads((tmp_path / "bench.json").read_text())
    assert written["version"] == 1 and len(written["results"]) == results
    assert all(row["ms"] > 0 and row["speedup"] > 0 and 0.02 < row["error"] < 0.11 for row in written["results"])
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert ("grouped_wgrad" in capsys.readouterr().out) == (suite not in ("sweep", "changing", "host"))


@pytest.mark.gpu
@pytest.mark.parametrize(("suite", "shape"), [("op", "300,64,72,3"), ("layer", "200,64,32,4,2")])
def test_replays_graphs(suite, shape, tmp_path):
    assert bench(suite, "--shape", shape, "--graphs", "--out", tmp_path, device="cuda") == 0
    assert json.loads((tmp_path / "bench.json").read_text())["graphs"]


def results_in(folder):
    return json.loads((folder / "bench.json").read_text())["results"]


@devices
def test_a_sweep_compiles_once_and_times_every_mode(device, tmp_path, capsys):
    torch._dynamo.utils.counters.clear()
    assert bench("sweep", "--shape", "1,64,32,4,2", "--loads", 16, 32, 100, "--out", tmp_path, device=device) == 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    modes = {"graph"} if device == "cuda" else set()
    for row in results_in(tmp_path):
        assert row.keys() & set(layer.MODES) == modes and all(0.02 < row[mode]["error"] < 0.11 for mode in modes)
    assert capsys.readouterr().out.count("geometric mean") == 1 + len(modes)


def test_the_summary_gives_the_worst_point_and_the_mean_of_the_five():
    rows = [{"suite": "sweep", "name": "a", "tokens_an_expert": n, "speedup": n / 8} for n in (16, 4, 64)]
    assert list(report.summary("sweep", rows)) == ["as it is: worst 0.500x (a x 4), geometric mean 2.000x"]
    rows = [{"name": name, "speedup": 2, "saved_bytes": 1, "bf16_saved_bytes": 3} for name in shapes.LAYERS]
    rows[5]["speedup"] = 100
    assert "five large shapes: 2.000x, 3.00x fewer" in next(report.summary("layer", rows))


@devices
def test_biases_and_clamps_are_timed_and_save_no_more(device, tmp_path, monkeypatch):
    for name in ("gpt-oss", "gpt-oss-real"):
        monkeypatch.setitem(shapes.LAYERS, name, shapes.LAYERS[name]._replace(tokens=256, hidden=64, intermediate=64))
    assert bench("layer", "--shape", "gpt-oss", "gpt-oss-real", "--out", tmp_path, device=device) == 0
    plain, real = results_in(tmp_path)
    assert real["saved"]["saved_bytes"] < real["saved_bytes"] <= plain["saved_bytes"]
    assert any(call["kernel"].endswith("bias_gradients") for call in real["kernels"])


def test_the_baseline_with_biases_is_the_plain_maths():
    experts = Bf16Experts(4, 64, 32, activation="gpt_oss", bias=True)
    for bias in (experts.gate_up_proj_bias, experts.down_proj_bias):
        torch.nn.init.normal_(bias)
    (x, dy), (weights, index) = torch.randn(2, 100, 64), torch.rand(100, 4).topk(2)
    inputs = x.requires_grad_(), weights.requires_grad_(), *experts.parameters()
    h = torch.einsum("th,tkoh->tko", x, experts.gate_up_proj[index]) + experts.gate_up_proj_bias[index]
    a = (h[..., 1::2] + 1) * h[..., ::2] * torch.sigmoid(1.702 * h[..., ::2])
    y = torch.einsum("tki,tkhi->tkh", a, experts.down_proj[index]) + experts.down_proj_bias[index]
    sides = experts(x, index, weights).float(), (y * weights[..., None]).sum(1)
    for actual, expected in zip(*((y, *torch.autograd.grad(y, inputs, dy)) for y in sides), strict=True):
        assert_close(actual, expected, 1.5e-2)


def config_in(folder, model_type, **sizes):
    pytest.importorskip("transformers").AutoConfig.for_model(model_type, **sizes).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "sizes", "activation", "bias"),
    [
        ("qwen3_moe", (2048, 768, 128, 8), "swiglu", False),
        ("gpt_oss", (2880, 2880, 128, 4), "gpt_oss", True),
        ("llama4", (5120, 8192, 16, 1), "swiglu", False),
        ("nemotron_h", (4096, 7688, 8, 2), "relu2", False),
    ],
)
def test_reads_a_models_layer_from_its_config(model_type, sizes, activation, bias, tmp_path):
    shape = model.layer_of(config_in(tmp_path, model_type), 100)
    assert (shape[1:5], str(shape.activation), shape.bias) == (sizes, activation, bias)


@pytest.mark.parametrize("hidden_act", ["silu", "mish"])
def test_times_a_models_layer(hidden_act, tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "hidden_act": hidden_act}
    assert bench("--model", config_in(tmp_path, "mixtral", **sizes), "--tokens", 64, 128, "--out", tmp_path) == 0
    assert [row["tokens_an_expert"] for row in results_in(tmp_path)] == [16, 32]
    out = capsys.readouterr().out
    assert "128 tokens, 32 per expert" in out and ("unfused" in out) == (hidden_act == "mish")


def test_names_what_is_wrong_with_a_model(tmp_path, capsys):
    dense = config_in(tmp_path / "dense", "llama", num_hidden_layers=1)
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text("raise SystemExit('the code of the folder ran')")
    for folder, message in ((dense, "has no experts"), (tmp_path, "custom code"), (tmp_path / "none", "cannot use")):
        assert bench("--model", folder) == 2
        assert message in capsys.readouterr().err


def test_changing_counts_are_new_in_every_call_and_the_same_on_both_sides(monkeypatch):
    seen = {}

    def noting(name, product):
        return lambda x, *args, **kwargs: seen.setdefault(name, []).append(len(x)) or product(x, *args, **kwargs)

    monkeypatch.setattr(changing, "grouped_mm", noting("ours", changing.grouped_mm))
    monkeypatch.setattr(changing.F, "grouped_mm", noting("bf16", changing.F.grouped_mm))
    monkeypatch.setattr(timing.Clock, "trial_ms", lambda self, steps: 100)
    setup = measure.Setup(timing.Clock(torch.device("cpu"), 0.5), moe_mx.Config())
    rows = changing.measure_changing(shapes.LayerShape(100, 64, 32, 4, 1), setup)
    assert next(rows)["what"] == "Experts"
    seen.clear()
    assert next(rows)["calls"] == 5 and seen["ours"] == seen["bf16"]
    assert len(set(seen["ours"][:10])) == 10 and all(80 <= count <= 120 for count in seen["ours"])


@pytest.mark.parametrize(
    ("module", "suite", "shape"), [(measure, "op", "300,64,72,3"), (changing, "changing", "99,64,32,4,1")]
)
def test_a_wrong_result_fails_the_run(module, suite, shape, monkeypatch, capsys):
    monkeypatch.setattr(module, "grouped_mm", lambda *args, **kwargs: 1.1 * moe_mx.grouped_mm(*args, **kwargs))
    assert bench(suite, "--shape", shape) == 1
    assert f"{shape}: the results differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "llama5"], "must be m,k,n,experts or llama4"),
        (["--shape", "64,64,64,0"], "must be m,k,n,experts"),
        (["--shape", "64,60,64,2"], "multiples of 8"),
        (["layer", "--shape", "64,64,64,2,3"], "more experts than there are"),
        (["--graphs"], "--graphs needs a GPU"),
        (["sweep", "--modes", "graph"], "--modes graph needs a GPU"),
        (["layers"], "the suite is 'layers'"),
        (["others", "--shape", "llama4"], "for others must be olmoe"),
        (["--tokens", 64], "--tokens goes with --model"),
        (["--model", ".", "--tokens", 0], "--tokens holds 0"),
        (["layer", "--model", "."], "takes no suite"),
        (["layer", "--shape", "9999999999,64,64,2,2"], "rows allowed"),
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
    flops = [(call.request.op, call.flops) for call in breakdown.record(lambda: run(*inputs)) if call.flops]
    assert flops == [(op, 2 * 150 * 160 * 72) for op in ("grouped_gemm", "grouped_gemm", "grouped_wgrad")]


def test_loads_are_ragged_or_skewed_as_asked():
    sizes = shapes.group_ends(shapes.OPS["llama4"], 0).diff(prepend=torch.zeros(1).int())
    assert sizes.sum() == 65536 and (sizes % 128).all() and sizes.max() / sizes.min() < 1.3 / 0.7
    index = shapes.choices(shapes.LAYERS["llama4"], 0.5, torch.device("cpu"))
    assert (index == 0).float().mean().item() == pytest.approx(0.5, abs=0.01)


def test_a_collection_within_a_timing_passes_over_older_objects_and_frees_new_cycles():
    older, seen, freed = [], [], []

    def step():
        cycle = []
        cycle.append(cycle)
        del cycle
        freed.append(gc.collect())
        seen.append(any(each is older for each in gc.get_objects()))

    timing.Clock(torch.device("cpu"), 1e-6).ms(step)
    assert seen and not any(seen) and all(freed)
    assert any(each is older for each in gc.get_objects())


@pytest.mark.parametrize("slow_call", range(4))
@pytest.mark.parametrize("module", [timing, parallel])
def test_a_slow_early_call_does_not_shorten_the_windows(module, slow_call, monkeypatch):
    cpu, seconds = torch.device("cpu"), []
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    monkeypatch.setattr(parallel, "_largest", lambda value, ranks: value)

    def step():
        seconds.append(0.5 if len(seconds) == slow_call else 1 / 128)

    ms = timing.Clock(cpu, 1.0).ms(step) if module is timing else parallel._ms(step, 1.0, SimpleNamespace(device=cpu))
    assert ms == 1000 / 128
    assert 2 * 128 < len(seconds) <= 2 * 128 + 6
