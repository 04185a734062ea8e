import pytest
import torch
import torch.nn.functional as F

import moe_mx
from moe_mx import Config
from tests import oracle
from tests.helpers import assert_close, assert_matches_oracle, backends, error, problem, run, scale_modes

RAGGED = [44, 0, 1, 300, 128, 0, 31, 129]


@backends
@scale_modes
@pytest.mark.parametrize(("k", "n"), [(256, 512), (160, 2880), (2880, 160), (37, 75)])
@pytest.mark.parametrize("layout", ["KN", "NK"])
def test_three_products_match_the_oracle(device, backend, scales, k, n, layout):
    x, w, dy, offs = problem(RAGGED, k, n, device, spare_rows=19)
    w = w if layout == "KN" else w.mT.contiguous().mT
    config = Config(scales=scales, backend=backend)
    results = run(x, w, dy, offs, config)
    assert_matches_oracle(results, x, w, dy, offs, config)
    assert results[2].stride() == w.stride()


@backends
@scale_modes
@pytest.mark.parametrize(
    ("dtype", "rounding", "wgrad"),
    [(torch.float16, "floor", "mxfp8"), (torch.float32, "rceil", "mxfp8"), (torch.bfloat16, "floor", "high")],
)
def test_options_match_the_oracle(device, backend, scales, dtype, rounding, wgrad):
    inputs = problem(RAGGED, 160, 264, device, dtype, spare_rows=5)
    config = Config(scales, rounding, wgrad, backend)
    results = run(*inputs, config)
    assert_matches_oracle(results, *inputs, config)
    assert {t.dtype for t in results} == {dtype}


@backends
def test_the_two_scale_modes_differ_where_a_region_has_an_outlier(device, backend):
    x, w, dy, offs = problem([200, 100], 256, 256, device)
    x[:, 0], w[:, 0] = 2.0**20, 0
    configs = [Config(scales=scales, backend=backend) for scales in ("strict", "shared")]
    strict, shared = (run(x, w, dy, offs, config) for config in configs)
    assert_matches_oracle(strict, x, w, dy, offs, configs[0])
    assert_matches_oracle(shared, x, w, dy, offs, configs[1])
    assert error(shared[0], strict[0]) > 0.1


@backends
@scale_modes
def test_bias_and_out_dtype(device, backend, scales):
    x, w, dy, offs = problem(RAGGED, 160, 300, device, spare_rows=7)
    bias = (20 * torch.randn(len(RAGGED), 300, device=device)).bfloat16().requires_grad_()
    config = Config(scales=scales, backend=backend)
    y = moe_mx.grouped_mm(x, w, offs=offs, bias=bias, out_dtype=torch.float32, config=config)
    y.backward(dy.float())
    expected = oracle.grouped_mm(x, w, dy, offs, scales)[0]
    assert y.dtype == torch.float32 and not y[-7:].any()
    for e, rows in enumerate(oracle.spans(offs)):
        assert_close(y[rows], expected[rows] + bias[e], 1e-3)
        assert_close(bias.grad[e], dy[rows].double().sum(0))


@backends
@scale_modes
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
@pytest.mark.parametrize("layout", ["KN", "NK"])
def test_main_grad_receives_the_weight_gradient(device, backend, scales, wgrad, layout):
    x, w, dy, offs = problem(RAGGED, 160, 264, device)
    main_grad = torch.full_like(w if layout == "KN" else w.mT.contiguous().mT, 3.0, dtype=torch.float32)
    config = Config(scales=scales, wgrad=wgrad, backend=backend)
    w.requires_grad_()
    outputs = [moe_mx.grouped_mm(x, w, offs=offs, config=config, main_grad=main_grad) for _ in range(2)]
    for y in outputs:
        y.backward(dy)
    assert w.grad is None
    for actual, expected in zip(main_grad, oracle.grouped_mm(x, w, dy, offs, scales, wgrad=wgrad)[2], strict=True):
        assert_close(actual, 3 + 2 * expected, 1e-3)


@backends
@pytest.mark.parametrize(("k", "n"), [(0, 16), (16, 0)])
def test_zero_widths_give_zeros(device, backend, k, n):
    x, w, dy, offs = problem([3, 5], k, n, device)
    for actual, like in zip(run(x, w, dy, offs, Config(backend=backend)), (dy, x, w), strict=True):
        assert torch.equal(actual, torch.zeros_like(like))


@pytest.mark.parametrize(("k", "n"), [(0, 16), (16, 0)])
def test_zero_widths_give_zeros_in_mxfp4(k, n):
    x, w, dy, offs = problem([3, 5], k, n, "cpu")
    for actual, like in zip(run(x, w, dy, offs, Config("shared", weights="e2m1")), (dy, x, w), strict=True):
        assert torch.equal(actual, torch.zeros_like(like))


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast_takes_the_other_16_bit_dtype(dtype, autocast):
    x, w, _, offs = problem([3, 5], 64, 32, "cpu")
    x, w = x.to(dtype), w.to(dtype)
    expected = moe_mx.grouped_mm(x, w, offs=offs, out_dtype=autocast)
    with torch.autocast("cpu", autocast):
        assert torch.equal(moe_mx.grouped_mm(x, w, offs=offs), expected)


def test_stands_in_for_torch_grouped_mm():
    inputs = problem([64, 32, 160], 128, 64, "cpu")
    stock = run(*inputs, fn=lambda x, w, offs, config: F.grouped_mm(x, w, offs=offs))
    for ours, theirs in zip(run(*inputs), stock, strict=True):
        assert 0.01 < error(ours, theirs) < 0.05
