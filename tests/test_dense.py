import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moe_mx
from tests import oracle
from tests.helpers import assert_close, assert_same, backends, devices, error, offsets, scale_modes


def run(fn, x, weight, bias, dy):
    """Returns y and the gradients of x, weight and bias."""
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y = fn(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, dy)


def problem(batch, device, k=160, n=72):
    shapes = (*batch, k), (n, k), (n,), (*batch, n)
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


@backends
@scale_modes
def test_linear_matches_the_oracle(device, backend, scales):
    config = moe_mx.Config(scales=scales, backend=backend)
    x, weight, bias, dy = problem((3, 67), device)
    y, dx, dw, dbias = run(lambda *args: moe_mx.linear(*args, config=config), x, weight, bias, dy)
    expected = oracle.grouped_mm(
        x.flatten(0, 1), weight.T[None], dy.flatten(0, 1), offsets([201], device), scales, "rceil", "mxfp8"
    )
    assert_close(y.flatten(0, 1), expected[0] + bias)
    assert_close(dx.flatten(0, 1), expected[1])
    assert_close(dw, expected[2][0].T)
    assert_close(dbias, dy.double().sum((0, 1)))


@devices
@pytest.mark.parametrize("batch", [(), (1,), (0,), (2, 0), (2, 3, 5)], ids=str)
def test_any_leading_shape(device, batch):
    inputs = problem(batch, device)
    for actual, expected in zip(run(moe_mx.linear, *inputs), run(F.linear, *inputs), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 0.07)


@devices
@pytest.mark.parametrize("bias", [True, False])
def test_module_takes_a_checkpoint_of_nn_linear_and_follows_autocast(device, bias):
    plain, layer = nn.Linear(64, 96, bias, device), moe_mx.Linear(64, 96, bias, device)
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(50, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        y, expected = layer(x).relu_(), plain(x).relu_()
    assert y.dtype == torch.bfloat16
    assert 0.01 < error(y, expected) < 0.06
    y.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


@devices
def test_compiles_as_one_graph(device):
    inputs = problem((2, 20), device)
    compiled = torch.compile(moe_mx.linear, fullgraph=True, backend="aot_eager")
    assert_same(run(compiled, *inputs), run(moe_mx.linear, *inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 5), torch.ones(3, 4)), r"input has shape \[2, 5\], but must be \[..., 4\]"),
        ((torch.ones(()), torch.ones(3, 4)), r"input has shape \[\]"),
        ((torch.ones(2, 4), torch.ones(4)), r"weight has shape \[4\]"),
        ((torch.ones(2, 4), torch.ones(3, 4), torch.ones(4)), r"bias has shape \[4\], but must be \[out=3\]"),
        ((torch.ones(2, 4), torch.ones(3, 4).half()), "weight has dtype torch.float16, but input has torch.float32"),
        ((torch.ones(2, 4).long(), torch.ones(3, 4)), "input has dtype torch.int64"),
    ],
)
def test_errors_name_the_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe_mx.linear(*arguments)
