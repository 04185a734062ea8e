import pytest
import torch
import torch.nn.functional as F

import moe_mx
from moe_mx import Activation, Config
from moe_mx.cli.bench.measure import saved_bytes
from moe_mx.functional.mlp import sorted_expert_mlp
from moe_mx.nn.baseline import Bf16Experts
from tests import oracle
from tests.helpers import (
    LAYER_TOLERANCE,
    assert_close,
    assert_layer_matches_oracle,
    assert_same,
    backends,
    devices,
    error,
    layer_problem,
    offsets,
    run_layer,
    scale_modes,
)


@backends
@scale_modes
@pytest.mark.parametrize(
    ("hidden", "intermediate", "k", "dtype"),
    [(256, 256, 2, torch.bfloat16), (160, 328, 3, torch.bfloat16), (70, 45, 1, torch.float32), (64, 72, 2, torch.half)],
)
def test_fused_layer_matches_the_oracle(device, backend, scales, hidden, intermediate, k, dtype):
    config = Config(scales=scales, backend=backend)
    layer, x, index, weights, dy = layer_problem(600, hidden, intermediate, 5, k, device, config, dtype)
    index[index == 2] = 5
    results = run_layer(layer, x, index, weights, dy)
    expected = oracle.experts(x, index, weights, layer.gate_up_proj, layer.down_proj, dy, scales)
    for name, actual, wanted in zip(("y", "dx", "dweights"), results, expected, strict=False):
        assert_close(actual, wanted, LAYER_TOLERANCE, name)
    for e in range(5):
        assert_close(results[3][e], expected[3][e], LAYER_TOLERANCE, f"dgate_up of expert {e}")
        assert_close(results[4][e], expected[4][e], LAYER_TOLERANCE, f"ddown of expert {e}")
    assert not results[2][index == 5].any()


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_both_routes_are_close_to_bf16(device, wgrad):
    layer, *inputs = layer_problem(300, 128, 96, 4, 2, device, Config(wgrad=wgrad))
    baseline = Bf16Experts(4, 128, 96, device=device, dtype=torch.bfloat16)
    baseline.load_state_dict(layer.state_dict())
    for ours, theirs in zip(run_layer(layer, *inputs), run_layer(baseline, *inputs), strict=True):
        assert 0.01 < error(ours, theirs) < 0.09


def ragged_problem(width, device, config, dtype=torch.bfloat16, tokens=150, **options):
    """One expert has no rows and one has two chunks. h is large enough to pass every clamp."""
    layer, x, index, weights, dy = layer_problem(tokens, 160, width, 4, 2, device, config, dtype, **options)
    index[index == 2], index[:135, 0] = 4, 1
    return layer, 10 * x, index, weights, dy


def ops_run():
    return {choice.request.op for choice in moe_mx.kernels_used(reset=True)}


@backends
@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize(
    ("bias", "width", "scales"), [(False, 160, "shared"), (True, 2880, "shared"), (True, 160, "strict")]
)
def test_each_activation_runs_fused_and_matches_the_oracle(device, backend, activation, bias, width, scales):
    inputs = ragged_problem(width, device, Config(scales, backend=backend), activation=activation, bias=bias)
    ops_run()
    results = run_layer(*inputs)
    assert {"activate", "activate_backward"} <= ops_run()
    assert_layer_matches_oracle(results, *inputs, activation)


def mish_glu(h):
    return F.mish(h[:, ::2]) * h[:, 1::2]


@backends
@pytest.mark.parametrize(
    ("function", "bias", "width"), [(mish_glu, True, 2880), (torch.tanh, False, 160), (F.softsign, True, 45)]
)
def test_any_callable_takes_the_generic_route_and_matches_the_oracle(device, backend, function, bias, width):
    def activation(h):  # rounded once, like the oracle's
        return function(h.double()).to(h.dtype)

    inputs = ragged_problem(width, device, Config("shared", backend=backend), activation=activation, bias=bias)
    ops_run()
    results = run_layer(*inputs)
    assert "activate" not in ops_run()
    assert_layer_matches_oracle(results, *inputs, function, fused=False)


@backends
@pytest.mark.parametrize("activation", ["gpt_oss", "relu2", mish_glu])
@pytest.mark.parametrize("weighted", [True, False])
def test_sorted_rows_give_the_bits_of_routed_ones(device, backend, activation, weighted):
    config = Config("shared", backend=backend)
    layer, x, _, weights, dy = layer_problem(200, 160, 72, 3, 1, device, config, activation=activation, bias=True)
    index = torch.tensor([0] * 140 + [2] * 50 + [3] * 10, device=device)[:, None]
    x[190:], dy[190:] = torch.nan, torch.nan
    y, dx, dweights, *rest = run_layer(layer, x, index, weights if weighted else torch.ones_like(weights), dy)
    row_weights = weights[:, 0].requires_grad_() if weighted else None
    ops_run()
    ours = sorted_expert_mlp(x.requires_grad_(), offsets([140, 0, 50], device), row_weights, layer.mlp())
    gradients = torch.autograd.grad(ours, (x, *layer.parameters(), *[row_weights] * weighted), dy)
    assert not {"route", "combine"} & ops_run()
    assert_same((ours, *gradients), (y, dx, *rest, *[dweights[:, 0]] * weighted))


@backends
@pytest.mark.parametrize(("activation", "width"), [("swiglu", 256), ("gpt_oss", 45)])
def test_the_pre_activation_can_be_saved_in_mxfp8(device, backend, activation, width):
    options = {"activation": activation, "bias": True, "tokens": 152}  # the top of a class of counts
    layer, *inputs = ragged_problem(width, device, Config("shared", backend=backend), **options)
    default, default_bytes = run_layer(layer, *inputs), saved_bytes(lambda: layer(*inputs[:3]), [*layer.parameters()])
    layer.config = Config("shared", backend=backend, saved="mxfp8")
    results, fewer_bytes = run_layer(layer, *inputs), saved_bytes(lambda: layer(*inputs[:3]), [*layer.parameters()])
    assert_same(results[:1], default[:1])
    assert_layer_matches_oracle(results, layer, *inputs, activation)
    assert default_bytes - fewer_bytes == 304 * (2 * width - -(-2 * width // 32))


@devices
def test_biases_and_clamps_save_no_more_than_swiglu(device):
    layer, *inputs, _ = layer_problem(100, 64, 40, 4, 2, device, activation="gpt_oss", bias=True)
    plain = moe_mx.Experts(4, 64, 40, device=device, dtype=torch.bfloat16)
    assert saved_bytes(lambda: layer(*inputs), [*layer.parameters()]) == saved_bytes(
        lambda: plain(*inputs), [*plain.parameters()]
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: moe_mx.Experts(2, 8, 8, activation="swish"), "activation is 'swish', but must be one of 'swiglu'"),
        (lambda: moe_mx.Experts(2, 8, 8, activation=torch.nn.GELU), "must be a name, a moe_mx.Activation or a func"),
        (lambda: moe_mx.Experts(2, 8, 8, activation=lambda h: h[:, :3]), r"maps \[2, 16\] to \[2, 3\]"),
        (lambda: Activation("gelu", alpha=2.0), "alpha is 2.0, but must be 1 unless"),
        (lambda: Activation(limit=0), "limit is 0, but must be a number above 0"),
        (lambda: Activation(gated=False, offset=1.0), "need a gate"),
    ],
)
def test_a_bad_activation_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@devices
@pytest.mark.parametrize("wanted", range(6))
def test_each_gradient_alone_equals_its_value_among_all(device, wanted):
    layer, x, index, weights, dy = layer_problem(150, 64, 72, 3, 2, device, bias=True)
    expected = run_layer(layer, x, index, weights, dy)[1 + wanted]
    leaf = (x, weights, *layer.parameters())[wanted]
    layer.requires_grad_(False)
    leaf.requires_grad_()
    assert_same(torch.autograd.grad(layer(x, index, weights), leaf, dy), [expected])


@devices
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_main_grad_sums_micro_batches(device, wgrad):
    layer, x, index, weights, dy = layer_problem(150, 64, 72, 3, 2, device, Config(wgrad=wgrad))
    expected = run_layer(layer, x, index, weights, dy)[3:]
    layer.use_main_grad = True
    with pytest.raises(ValueError, match="gate_up_proj has no main_grad"):
        layer(x, index, weights)
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    for _ in range(3):
        layer(x, index, weights).backward(dy)
    for parameter, once in zip(layer.parameters(), expected, strict=True):
        assert parameter.grad is None
        assert_close(parameter.main_grad, 3 * once.float())
