"""A token's output and input gradient do not depend on the other tokens of its batch, to the bit."""

import pytest
import torch

import moe_mx
from tests.helpers import assert_same, gpu, layer_problem, offsets, problem, run, scale_modes
from tests.recipes.runs import python

KEPT = 5  # tokens that are in every batch


def results_in_batches(layer, x, index, weights, dy, counts):
    """Checks the first tokens among others, in new places each time. Returns the GEMMs that each count selects."""
    x[KEPT::7] *= 4096  # a scale that a neighbour shared would show
    dy[KEPT::5] *= 4096
    alone, gemms = None, []
    for count in (KEPT, *counts):
        order = torch.randperm(count, device=x.device)
        for _ in range(3 if x.is_cuda else 1):  # the later calls replay a launch plan
            moe_mx.kernels_used(reset=True)
            y = layer(some := x[order].requires_grad_(), index[order], weights[order])
            results = [t[order.argsort()[:KEPT]] for t in (y.detach(), *torch.autograd.grad(y, some, dy[order]))]
            alone = alone or results
            assert_same(results, alone)
        gemms.append({choice.kernel.name for choice in moe_mx.kernels_used() if "gemm" in choice.request.op})
    assert all(result.any() for result in alone)
    return gemms


@scale_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "gpt_oss", "bias": True}, {"activation": "silu"}, {"activation": torch.relu}],
    ids=["swiglu", "gpt_oss", "ungated", "unfused"],
)
def test_the_reference_layer(scales, dtype, options):
    results_in_batches(*layer_problem(301, 160, 75, 3, 2, "cpu", moe_mx.Config(scales), dtype, **options), [6, 301])


def row_by_row(a, b, dtype):
    """The interpreter multiplies with numpy, whose BLAS sums a row in an order that depends on the row's place."""
    return (a[..., None].astype("float64") * b[..., None, :, :].astype("float64")).sum(-2).astype(dtype)


def test_the_triton_layer_in_its_interpreter():
    pytest.importorskip("triton")
    program = (
        "from tests.reliability.test_batch_invariance import *\n"
        "import numpy; numpy.matmul = row_by_row; torch.manual_seed(2)\n"
        "inputs = layer_problem(40, 32, 32, 2, 2, 'cpu', moe_mx.Config('shared', backend='triton'), torch.float32)\n"
        "print(results_in_batches(*inputs, [40]))"
    )
    assert "triton.grouped_gemm" in python("-c", program, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="").stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "codes", "options"),
    [
        (moe_mx.Config(), None, {}),
        (moe_mx.Config(), None, {"activation": "gpt_oss", "bias": True}),
        (moe_mx.Config(), "e4m3", {}),
        (moe_mx.Config(), "e2m1", {}),
        (moe_mx.Config("strict"), None, {}),
        (moe_mx.Config(backend="triton"), None, {}),
    ],
    ids=str,
)
def test_whichever_gemm_the_load_selects(config, codes, options):
    layer, *inputs = layer_problem(8192, 2048, 512, 4, 2, "cuda", config, **options)
    if codes:
        moe_mx.quantize_experts(layer, codes)
    few, *_, many = results_in_batches(layer, *inputs, [32, 500, 1200, 2500, 8192])  # loads of 16 to 4,096
    assert few != many or config != moe_mx.Config() or codes == "e2m1"


@scale_modes
@pytest.mark.parametrize(("device", "k", "others"), [("cpu", 160, 200), gpu("cuda", 2048, 4000)])
def test_grouped_mm(scales, device, k, others):
    x, w, dy, offs = problem([others + KEPT, others], k, 256, device)
    x[:others:3] *= 4096
    rows, config = slice(others, others + KEPT), moe_mx.Config(scales)
    alone = run(x[rows], w, dy[rows], offsets([KEPT, 0], device), config)
    assert_same([result[rows] for result in run(x, w, dy, offs, config)[:2]], alone[:2])
    assert alone[0].any() and alone[1].any()
