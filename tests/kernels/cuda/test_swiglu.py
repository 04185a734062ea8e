"""The GEMM that also applies SwiGLU gives the bits of the separate kernels."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import moe_mx
from moe_mx import Config
from moe_mx.kernels import costs, ops, problems, registry, selfcheck
from moe_mx.kernels.activations import NAMED, SWIGLU, Activation
from moe_mx.kernels.cuda import converting, tiling
from moe_mx.kernels.operands import TILE, Region, RowWeights, StoredWeights
from tests.helpers import CASES, SEED, assert_same, layer_problem, run_layer
from tests.kernels.cuda.test_converting import (
    BF16,
    CODES,
    FP16,
    FP32,
    SIZES,
    assert_identical,
    converted,
    orientations,
    sources,
    tokens_of,
    varied,
)


def check(x, w, sizes, transposed=False, dtype=BF16, bias=None, weights=None, rounding="rceil", times=1):
    """Returns h. Weights in float64 are stored as codes."""
    a, groups = tokens_of(x, sizes)
    weights, scales = weights or RowWeights(), None
    if w.dtype == torch.float64:
        b = ops.quantize_weights(w.float(), Region.TILE, rounding, "cuda")
        w, scales = b.codes[..., : w.shape[2]], b.scales[..., 0]
    stored = StoredWeights(w.mT.contiguous().mT if transposed else w, scales)
    h = converted(converting.weights_gemm, a, stored, groups, dtype, bias, rounding)
    right = ops.activate(h, SWIGLU, weights, groups, Region.ROW, rounding, "cuda")
    rows, chunks = sum(sizes), int(groups.chunk_starts[-1])
    assert right.codes[:rows].any(1).all()
    for _ in range(times):
        out = torch.full_like(h, 7)
        ours = converting.swiglu_gemm(a, stored, rounding, groups, bias, out, SWIGLU, weights, "cuda")
        assert_identical(out, h)
        assert torch.equal(ours.codes[:rows], right.codes[:rows])
        assert torch.equal(ours.scales[:chunks], right.scales[:chunks]) and not groups.tickets
        ours.codes.fill_(255), ours.scales.fill_(255)  # the next call may get this memory
    return h


def by_slot(rows):
    return RowWeights(0.1 + torch.rand(rows, device="cuda"), torch.randperm(rows, device="cuda").int())


@pytest.mark.gpu
@sources
@orientations
def test_every_source_with_a_bias(stored, transposed):
    x, w = varied(sum(SIZES) + 130, 656, rows=1), varied(len(SIZES), 768, 656, rows=TILE) / 200
    w, bias = w.to(torch.float64 if stored == CODES else stored), torch.randn(len(SIZES), 768, device="cuda")
    check(x, w, SIZES, transposed, FP16 if stored == FP16 else BF16, bias, by_slot(len(x)), "floor")


@pytest.mark.gpu
@seed(SEED)
@settings(max_examples=CASES)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 64, 65, 128]) | st.integers(0, 1500), min_size=1, max_size=9),
    spare_rows=st.integers(1, 200),
    sixteens=st.integers(1, 150),
    tiles=st.integers(1, 10),
    blocks=st.sampled_from([2, 6, 132]),
    transposed=st.booleans(),
    form=st.sampled_from(["by slot", "by row", "ones"]),
)
def test_drawn_problems(sizes, spare_rows, sixteens, tiles, blocks, transposed, form):
    torch.manual_seed(sixteens * tiles)
    x = varied(sum(sizes) + spare_rows, 16 * sixteens, rows=1)
    w, weights = varied(len(sizes), 2 * TILE * tiles, 16 * sixteens, rows=TILE) / 200, by_slot(len(x))
    weights = {"by slot": weights, "by row": RowWeights(weights.values), "ones": None}[form]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "usable_multiprocessors", lambda device: blocks)
        check(x, w.bfloat16(), sizes, transposed, weights=weights)


@pytest.mark.gpu
def test_values_and_weights_that_are_not_finite():
    x, w, weights = varied(600, 256, rows=1), varied(3, 512, 256, rows=TILE).bfloat16() / 50, by_slot(600)
    x[5, 3], w[1, 300, 0], weights.values[:2] = torch.inf, torch.nan, torch.tensor([torch.inf, torch.nan])
    h = check(x, w, [200] * 3, weights=weights)
    assert h.isnan().sum() == 512 + 200 * TILE


@pytest.mark.gpu
def test_a_full_gpu_repeats_bit_for_bit():
    sizes = [900 + (i * 97) % 300 for i in range(32)]
    x, w = varied(sum(sizes), 2048, rows=1), varied(32, 1536, 2048, rows=TILE).bfloat16() / 200
    check(x, w, sizes, weights=by_slot(len(x)), times=30)


@pytest.mark.gpu
def test_a_layer_takes_it_and_keeps_its_bits(monkeypatch):
    layer, *inputs = layer_problem(1300, 2048, 256, 3, 2, "cuda", Config("shared"))
    moe_mx.kernels_used(reset=True)
    steps = [run_layer(layer, *inputs) for _ in range(3)]  # the last replays a plan
    assert "cuda.swiglu_gemm" in {choice.kernel.name for choice in moe_mx.kernels_used(reset=True)}
    monkeypatch.setattr(costs, "hides_activation", lambda *args: False)
    with registry.watching():
        apart = run_layer(layer, *inputs)
    assert "cuda.activate" in {choice.kernel.name for choice in moe_mx.kernels_used()}
    for step in steps:
        assert_same(step, apart)


def choice_for(**options):
    return registry.choose(selfcheck.request_for("activated_gemm", problems.activated_gemm(**options), "sm_90"))


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({"activation": NAMED["geglu"]}, "plain SwiGLU"),
        ({"activation": Activation(limit=7.0)}, "plain SwiGLU"),
        ({"activation": Activation(interleaved=True)}, "plain SwiGLU"),
        ({"width": 192}, "multiple of 128"),
        ({"dtype": FP32}, "16-bit"),
        ({"regions": problems.STRICT}, "shared scales"),
        ({"depth": 1920}, "2048 deep"),
        ({"sizes": (100, 200)}, "many rows"),
        ({"scales": CODES}, "weights to convert"),
    ],
)
def test_other_problems_run_apart_and_say_why(options, lacking):
    choice = choice_for(**options)
    assert choice.kernel.name == "cuda.activated_gemm" and lacking in choice.passed_over["cuda.swiglu_gemm"]


@pytest.mark.parametrize("op", ["weights_gemm", "activate"])
def test_it_does_not_bypass_a_users_kernel(op, monkeypatch):
    assert choice_for().kernel.name == "cuda.swiglu_gemm"
    monkeypatch.setitem(registry._kernels, "mine", registry.Kernel("mine", op, "user", print, 100))
    assert choice_for().passed_over["cuda.swiglu_gemm"] == "would bypass mine"


@pytest.mark.parametrize(("backend", "reported"), [("cuda", "cuda"), ("triton", "torch"), ("torch", "torch")])
def test_a_forced_back_end_reports_no_other_than_itself_and_torchs_glue(backend, reported):
    request = choice_for(depth=128).request._replace(backend=backend)
    assert registry.choose(request).kernel.name == f"{reported}.activated_gemm"
