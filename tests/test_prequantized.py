import pytest
import torch

import moe_mx
from moe_mx import Config
from moe_mx.formats.codes import Codes
from tests import oracle
from tests.helpers import assert_close, assert_same, backends, devices, error, problem, run

SIZES = [44, 0, 140, 1]


def exact(x, w, offs):
    """The product of the values, unrounded."""
    y = torch.zeros(len(x), w.shape[2], dtype=torch.float64, device=x.device)
    for e, rows in enumerate(oracle.spans(offs)):
        y[rows] = x[rows].double() @ w[e].double()
    return y


@backends
@pytest.mark.parametrize("formats", [("e4m3", "e4m3"), ("e5m2", "e2m1")])
@pytest.mark.parametrize("k", [75, 256])
def test_given_values_are_multiplied_as_they_are(device, backend, formats, k):
    x, w, _, offs = problem(SIZES, k, 144, device, spare_rows=3)
    x[:, 0], w[:, :32] = 2.0**20, 0  # shared scales would flush the rest of x
    qx, qw = moe_mx.quantize(x, -1, formats[0]), moe_mx.quantize(w, -2, formats[1])
    config = Config(rounding="floor", backend=backend)
    y = moe_mx.grouped_mm(qx, qw, offs=offs, out_dtype=torch.float32, config=config)
    assert_close(y, exact(qx.dequantize(), qw.dequantize(), offs), 1e-3)
    assert moe_mx.grouped_mm(qx, qw, offs=offs, config=config).dtype == torch.bfloat16


@pytest.fixture
def auto_shares(monkeypatch):
    monkeypatch.setattr(moe_mx.config, "SHARING_ARCHS", (*moe_mx.config.SHARING_ARCHS, "cpu"))
    moe_mx.config.resolve.cache_clear()
    yield
    moe_mx.config.resolve.cache_clear()


@pytest.mark.parametrize("quantized", ["x", "w"])
def test_auto_keeps_given_scales_strict_where_it_would_share_others(quantized, auto_shares):
    x, w, _, offs = problem(SIZES, 128, 16, "cpu")
    x[:, :32], w[:, 32:64] = 0, 0
    (w[:, 0] if quantized == "w" else x[:, 32]).fill_(2.0**22)  # meets zeros, and would flush the rest of its region
    a, b = (moe_mx.quantize(x), w) if quantized == "x" else (x, moe_mx.quantize(w, -2))
    assert error(moe_mx.grouped_mm(a, b, offs=offs), exact(x, w, offs)) < 0.06
    assert error(moe_mx.grouped_mm(x, w, offs=offs), exact(x, w, offs)) > 0.5


def reads_codes(call):
    """Whether its GEMM took the weights as they are stored, and its result."""
    moe_mx.kernels_used(reset=True)
    y = call()
    return "weights_gemm" in {choice.request.op for choice in moe_mx.kernels_used()}, y


@devices
def test_auto_shares_the_scales_of_mxfp4_while_that_changes_no_weight(device, auto_shares, monkeypatch):
    x, w, _, offs = problem(SIZES, 128, 16, device)
    x[:, :32], w[:, 96:] = 0, 0
    q, reads, examine = moe_mx.quantize(w, -2, "e2m1"), [], Codes.exact_in_tiles
    monkeypatch.setattr(Codes, "exact_in_tiles", lambda codes: reads.append(1) or examine(codes))

    def product(scales="auto"):
        return moe_mx.grouped_mm(x, moe_mx.MXTensor(q.data, q.scales, -2, "e2m1"), offs=offs, config=Config(scales))

    shared, y = reads_codes(product)
    assert shared and torch.equal(y, product("shared")) and torch.equal(y, product()) and len(reads) == 1
    assert not reads_codes(lambda: product("strict"))[0]
    with torch.inference_mode():
        assert torch.equal(product(), y) and len(reads) == 1
    q.scales.view(torch.uint8)[:, 0] += 30  # meets zeros, and would flush the rest of its tile
    assert not product("shared").any()
    assert error(product(), exact(x, q.dequantize(), offs)) < 0.06
    q.scales.view(torch.uint8)[:, 0] -= 30
    assert torch.equal(product(), y)
    q.data.view(torch.uint8)[0, -1] = 0x77  # no longer zeros, under the least scale
    assert not reads_codes(product)[0]


@pytest.mark.parametrize("why", ["compiled", "inference tensor", "partial block"])
def test_auto_keeps_mxfp4_strict_where_it_cannot_follow_the_weights(why, auto_shares):
    x, w, _, offs = problem(SIZES, 80 if why == "partial block" else 64, 16, "cpu")
    with torch.inference_mode(why == "inference tensor"):
        q = moe_mx.quantize(w, -2, "e2m1")
    f = torch.compile(moe_mx.grouped_mm, fullgraph=True, backend="aot_eager", disable=why != "compiled")
    shared, y = reads_codes(lambda: f(x, q, offs=offs))
    assert not shared and error(y, exact(x, q.dequantize(), offs)) < 0.06


@pytest.mark.gpu
def test_a_graph_decodes_mxfp4_once_a_call_has_read_it():
    x, w, _, offs = problem(SIZES, 128, 32, "cuda")
    seen, unseen = (moe_mx.quantize(w, -2, "e2m1") for _ in range(2))
    strict, shared = (
        moe_mx.grouped_mm(x, seen, offs=offs, config=Config("strict")),
        moe_mx.grouped_mm(x, seen, offs=offs),
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [moe_mx.grouped_mm(x, q, offs=offs) for q in (unseen, seen)]
    graph.replay()
    assert_same(results, (strict, shared))
    assert not torch.equal(strict, shared)


@backends
@pytest.mark.parametrize(
    ("scales", "region", "format"),
    [("strict", "block", "e2m1"), ("shared", "tile", "e4m3"), ("shared", "block", "e4m3")],
)
def test_frozen_weights_pass_gradients_to_x_and_the_bias(device, backend, scales, region, format):
    x, w, dy, offs = problem(SIZES, 160, 144, device)
    q = moe_mx.quantize(w.mT, -1, format, region=region).mT
    bias = torch.zeros(len(SIZES), 144, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = moe_mx.grouped_mm(x.requires_grad_(), q, offs=offs, bias=bias, config=Config(scales, backend=backend))
    y.backward(dy)
    expected = oracle.grouped_mm(x, q.dequantize(), dy, offs, scales)
    assert_close(y, expected[0])
    assert_close(x.grad, expected[1])
    assert_close(bias.grad[0], dy[:44].double().sum(0))
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in (q.data, q.scales, offs)}


@backends
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_quantized_activations_train_the_weights(device, backend, wgrad):
    x, w, dy, offs = problem(SIZES, 160, 144, device)
    q, config = moe_mx.quantize(x), Config(wgrad=wgrad, backend=backend)
    y = moe_mx.grouped_mm(q, w.requires_grad_(), offs=offs, config=config)
    y.backward(dy)
    expected = oracle.grouped_mm(q.dequantize(), w, dy, offs, "strict", wgrad=wgrad)
    assert_close(y, expected[0])
    assert_close(w.grad, expected[2])


@devices
def test_tile_weights_give_the_bits_of_the_weights_they_came_from(device):
    x, w, dy, offs = problem(SIZES, 160, 144, device)
    config = Config("shared")
    moe_mx.kernels_used(reset=True)
    y = moe_mx.grouped_mm(x.requires_grad_(), moe_mx.quantize(w, -2, region="tile"), offs=offs, config=config)
    assert "quantize_weights" not in {choice.request.op for choice in moe_mx.kernels_used()}
    assert_same((y, *torch.autograd.grad(y, x, dy)), run(x, w, dy, offs, config)[:2])


@pytest.mark.parametrize("quantized", ["x", "w"])
def test_compiles_to_one_graph(quantized):
    x, w, dy, offs = problem(SIZES, 64, 32, "cpu")
    a, b = (moe_mx.quantize(x), w) if quantized == "x" else (x, moe_mx.quantize(w, -2, "e2m1"))
    trained = (w if quantized == "x" else x).requires_grad_()
    outputs = [
        f(a, b, offs=offs)
        for f in (torch.compile(moe_mx.grouped_mm, fullgraph=True, backend="aot_eager"), moe_mx.grouped_mm)
    ]
    assert_same(*((y, *torch.autograd.grad(y, trained, dy)) for y in outputs))
    assert error(outputs[0], exact(x, w, offs)) < 0.15


def test_bad_arguments_are_named():
    x, w, _, offs = problem(SIZES, 64, 32, "cpu")
    with pytest.raises(ValueError, match="mat_b has blocks along dim -1, but they must run along K"):
        moe_mx.grouped_mm(x, moe_mx.quantize(w), offs=offs)
    with pytest.raises(ValueError, match=r"mat_b has shape \[4, 64, 32\], but must be \[E, K=32, N\]"):
        moe_mx.grouped_mm(moe_mx.quantize(x[:, :32], format="e2m1"), w, offs=offs)
    with pytest.raises(ValueError, match="main_grad is given"):
        moe_mx.grouped_mm(x, moe_mx.quantize(w, -2), offs=offs, main_grad=w.float())
