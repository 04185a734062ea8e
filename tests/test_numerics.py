import contextlib
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx import Config
from tests import oracle
from tests.helpers import assert_same, devices, error, moe_problem, problem, run, run_moe, scale_modes


def holding(w):
    return torch.nn.ParameterDict({"w": torch.nn.Parameter(w)})


@devices
@scale_modes
def test_reports_the_error_that_the_products_have(device, scales):
    x, w, dy, offs = problem([100, 0, 200], 160, 96, device, torch.float32, spare_rows=9)
    x[:, 3], dy[5] = 300 * x[:, 3], 50 * dy[5]
    with moe_mx.probe(holding(w)) as report:
        results = run(x, w, dy, offs, Config(scales))
    exact = [torch.zeros_like(t) for t in results]
    for e, rows in enumerate(oracle.spans(offs)):
        exact[0][rows], exact[1][rows], exact[2][e] = x[rows] @ w[e], dy[rows] @ w[e].T, x[rows].T @ dy[rows]
    for product, actual, wanted in zip(("forward", "dgrad", "wgrad"), results, exact, strict=True):
        snr = report.as_dict()[f"numerics/w/{product}/snr_db"]
        assert snr == pytest.approx(-20 * math.log10(error(actual, wanted)), abs=0.05)


@pytest.mark.parametrize(("scales", "flushed", "changed"), [("shared", 127, 96), ("strict", 31, 0)])
def test_counts_the_values_that_an_outlier_flushes(scales, flushed, changed):
    x, w = torch.ones(1, 128), torch.ones(1, 128, 1)
    x[0, 0] = 2.0**30
    with moe_mx.probe(holding(w)) as report:
        moe_mx.grouped_mm(x, w, offs=torch.tensor([1]).int(), config=Config(scales))
    figures = report.as_dict()
    assert [256 * figures[f"numerics/w/forward/{key}"] for key in ("flushed", "changed")] == [flushed, changed]


@devices
@pytest.mark.parametrize("how", ["plain", "checkpointed", "compiled", "offloaded"])
def test_covers_a_layer_and_changes_nothing(device, how):
    layer, x, dy = moe_problem(200, device, shared_intermediate_size=32)
    forward = {
        "checkpointed": lambda x: checkpoint(layer, x, use_reentrant=False),
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }.get(how)
    expected = run_moe(layer, x, dy, forward)
    moved = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
    with moe_mx.probe(layer) as report, moved if how == "offloaded" else contextlib.nullcontext():
        assert_same(run_moe(layer, x, dy, forward), expected)
    figures = report.as_dict()
    snrs = [
        figures[f"numerics/{module}.{weight}/{product}/snr_db"]
        for module in ("experts", "shared_expert")
        for weight in ("gate_up_proj", "down_proj")
        for product in ("forward", "dgrad", "wgrad")
    ]
    assert len(figures) == 36 and all(27 < snr < 31 for snr in snrs)
    assert len(str(report).splitlines()) == 13 and "experts.down_proj" in str(report)
    run_moe(layer, x, dy)
    assert report.as_dict() == figures


def test_leaves_out_what_is_not_quantized():
    layer, x, dy = moe_problem(50, "cpu", Config(wgrad="high"))
    with moe_mx.probe(layer) as report:
        run_moe(layer, x, dy)
    assert {key.split("/")[2] for key in report.as_dict()} == {"forward", "dgrad"}


def test_an_overflow_shows():
    layer, x, _ = moe_problem(50, "cpu")
    x[0, 0] = torch.inf
    with moe_mx.probe(layer) as report:
        layer(x)
    assert math.isnan(report.as_dict()["numerics/experts.gate_up_proj/forward/snr_db"])


def test_misuse_is_named_and_leaves_no_probe_open():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match="model is a str"), moe_mx.probe("layer"):
        pass
    with pytest.raises(RuntimeError, match="already open"), moe_mx.probe(layer), moe_mx.probe(layer):
        pass
    with moe_mx.probe(layer) as report:
        layer(torch.ones(2))
    assert report.as_dict() == {} and "No MXFP8 product" in str(report)
