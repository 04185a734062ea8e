"""Inputs and comparisons that many tests share."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import moe_mx
from tests import oracle

CASES = int(os.environ.get("MOE_MX_CASES", "25"))  # that a property test draws
SEED = int(os.environ.get("MOE_MX_SEED", "0"))
TOLERANCE = 5e-3
# A last-bit difference in an intermediate can move its e4m3 code a whole step, so two products in a row agree
# less closely than one. Quantization itself moves these results by 0.05 or more.
LAYER_TOLERANCE = 1.5e-2


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


devices = pytest.mark.parametrize("device", ["cpu", gpu("cuda")])
backends = pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "torch"), gpu("cuda", "torch"), gpu("cuda", "triton"), gpu("cuda", "cuda")]
)
gpu_backends = pytest.mark.parametrize("backend", [gpu("torch"), gpu("triton"), gpu("cuda")])
scale_modes = pytest.mark.parametrize("scales", ["strict", "shared"])


def golden(*kinds):
    """The golden cases of these kinds, each a dict of its description and its tensors."""
    with np.load(Path(__file__).parent / "data" / "vectors.npz", allow_pickle=False) as file:
        cases = [case for case in json.loads(str(file["index"])) if case["kind"] in kinds]
        for case in cases:
            prefix = case["name"] + "/"
            case |= {key.removeprefix(prefix): torch.from_numpy(file[key]) for key in file if key.startswith(prefix)}
    return cases


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected, tolerance=TOLERANCE, what=""):
    """By relative error, which zeros fail. Where `expected` is all zero, `actual` must be too."""
    assert actual.shape == expected.shape, what
    if expected.any():
        assert error(actual, expected) < tolerance, f"{what}: relative error {error(actual, expected):.2e}"
    else:
        assert not actual.any(), f"{what} must be zero"


def assert_same(actual, expected):
    """Two sequences of tensors hold the same values, none of them NaN."""
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.dtype == b.dtype and torch.equal(a, b), f"result {position} differs"


def offsets(sizes, device):
    return torch.tensor(sizes).cumsum(0).int().to(device)


def problem(sizes, k, n, device, dtype=torch.bfloat16, spare_rows=0):
    """Random x [M, K], w [E, K, N], dy [M, N] and offs."""
    rows = sum(sizes) + spare_rows
    shapes = (rows, k), (len(sizes), k, n), (rows, n)
    return *(torch.randn(shape, device=device).to(dtype) for shape in shapes), offsets(sizes, device)


def run(x, w, dy, offs, config=None, fn=moe_mx.grouped_mm, **options):
    """Returns y, dx and dw."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = fn(x, w, offs=offs, config=config, **options)
    return y.detach(), *torch.autograd.grad(y, (x, w), dy)


def assert_matches_oracle(results, x, w, dy, offs, config):
    """Judges each expert on its own, and the rows past the last one."""
    expected = oracle.grouped_mm(x, w, dy, offs, config.scales, config.rounding, config.wgrad)
    for e, rows in enumerate([*oracle.spans(offs), slice(int(offs[-1]), None)]):
        for name, actual, wanted in zip(("y", "dx", "dw"), results, expected, strict=True):
            part = slice(e, e + 1) if name == "dw" else rows
            assert_close(actual[part], wanted[part], what=f"{name} of expert {e}")


def dirty(device, *like):
    """Leaves freed memory full of 0xFF, which is NaN in every float and scale format, for later tensors to reuse."""
    sizes = [t.nbytes for t in like] + [2**power for power in range(9, 24)]
    held = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes * 4]
    del held


def layer_problem(tokens, hidden, intermediate, experts, k, device, config=None, dtype=torch.bfloat16, **options):
    """An `Experts`, and random x, index, weights and dy for it."""
    layer = moe_mx.Experts(experts, hidden, intermediate, config=config, device=device, dtype=dtype, **options)
    weights, index = torch.randn(tokens, experts, device=device).softmax(1).topk(k)
    x, dy = torch.randn(2, tokens, hidden, device=device, dtype=dtype)
    for bias in list(layer.parameters())[2:]:
        torch.nn.init.normal_(bias, std=0.5)
    return layer, x, index, weights, dy


def run_layer(layer, x, index, weights, dy):
    """Returns y and the gradients of x, weights, gate_up_proj and down_proj, and of their biases if it has them."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = layer(x, index, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights, *layer.parameters()), dy)


def assert_layer_matches_oracle(results, layer, x, index, weights, dy, activation="swiglu", fused=True):
    """Judges the parameters' gradients for each expert.

    One last bit of an inner product can move a code a whole step, which in a small layer outweighs any tolerance.
    So those products are checked on their own, and the oracle goes on from the back end's.
    """
    config, (up, down, *biases) = layer.config, layer.parameters()

    def settle(product, rows, w, bias):
        offs, bias = offsets([len(rows)], x.device), None if bias is None else bias[None]
        theirs = moe_mx.grouped_mm(rows, w[None], offs=offs, bias=bias, config=config)
        assert_close(theirs, product, what="an inner product")
        return theirs

    how = {"activation": oracle.ACTIVATIONS.get(activation, activation), "biases": biases, "fused": fused}
    inputs = x, index, weights, up, down, dy
    expected = oracle.experts(*inputs, config.scales, config.rounding, settle, saved=config.saved, **how)
    names = "y", "dx", "dweights", "dup", "ddown", "dup_bias", "ddown_bias"
    for position, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        for ours, right in zip(actual, wanted, strict=True) if position > 2 else [(actual, wanted)]:
            assert_close(ours, right, what=names[position])


def _spaced(x, step, offset):
    return x.new_empty((*x.shape[:-1], x.shape[-1] * step + offset))[..., offset::step].copy_(x)


# Each returns the same values in another place in memory.
LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "reversed dimensions": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: _spaced(x, 2, 0),
    "padded rows": lambda x: _spaced(x, 1, 16),
    "odd offset": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
}


def moe_problem(tokens, device, config=None, dtype=torch.bfloat16, factor=1, **options):
    """A small `MoE`, and random x and dy for it."""
    layer = moe_mx.MoE(64, 48, 4, 2, config=config, device=device, dtype=dtype, **options)
    if factor is not None:
        moe_mx.set_router_loss_factor(layer, factor)
    return layer, *torch.randn(2, tokens, 64, device=device, dtype=dtype)


def run_moe(layer, x, dy, forward=None):
    """Returns y and the gradients of x and of every parameter."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = (layer if forward is None else forward)(x)
    y.backward(dy)
    return y.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())
