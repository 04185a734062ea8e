"""Nothing leaks into a result: not stale memory, not unused rows, not another expert, not another token."""

import pytest
import torch

from moe_mx import Config
from tests import oracle
from tests.helpers import (
    assert_matches_oracle,
    assert_same,
    backends,
    dirty,
    layer_problem,
    offsets,
    problem,
    run,
    run_layer,
    scale_modes,
)

wgrads = pytest.mark.parametrize("wgrad", ["mxfp8", "high"])


@backends
@scale_modes
@wgrads
def test_unused_rows_give_zeros_whatever_they_hold(device, backend, scales, wgrad):
    x, w, dy, offs = problem([64, 64, 64], 256, 256, device, spare_rows=64)
    config = Config(scales, wgrad=wgrad, backend=backend)
    clean = run(x, w, dy, offs, config)
    assert_matches_oracle(clean, x, w, dy, offs, config)
    x[192:] = dy[192:] = torch.nan
    dirty(device, x, w, dy)
    assert_same(run(x, w, dy, offs, config), clean)


@backends
@wgrads
def test_unused_slots_add_nothing_and_get_no_gradient(device, backend, wgrad):
    layer, x, index, weights, dy = layer_problem(256, 256, 256, 4, 2, device, Config(wgrad=wgrad, backend=backend))
    first_only = run_layer(layer, x, index[:, :1], weights[:, :1], dy)
    index[:, 1], weights[:, 1] = 4, 0
    weights[::2, 1] = torch.nan
    dirty(device, x, dy)
    y, dx, dweights, *dparameters = run_layer(layer, x, index, weights, dy)
    assert_same([y, dx, *dparameters], first_only[:2] + first_only[3:])
    assert y.any() and dweights[:, 0].all() and not dweights[:, 1].any()


@backends
@scale_modes
@pytest.mark.parametrize("width", [160, 2880])
def test_padding_is_never_taken_from_stale_memory(device, backend, scales, width):
    inputs, config = problem([96, 160], width, width, device), Config(scales, backend=backend)
    clean = run(*inputs, config)
    dirty(device, *inputs)
    assert_same(run(*inputs, config), clean)


@backends
@scale_modes
@wgrads
def test_empty_experts_get_zero_gradients(device, backend, scales, wgrad):
    inputs, config = problem([0, 96, 0, 160, 0], 256, 256, device), Config(scales, wgrad=wgrad, backend=backend)
    dirty(device, *inputs)
    results = run(*inputs, config)
    assert_matches_oracle(results, *inputs, config)
    assert not results[2][::2].any()


@backends
@wgrads
def test_no_tokens(device, backend, wgrad):
    config = Config(wgrad=wgrad, backend=backend)
    inputs = problem([0, 0, 0], 256, 256, device)
    dirty(device, *inputs)
    y, dx, dw = run(*inputs, config)
    assert y.shape == dx.shape == (0, 256) and not dw.any()
    y, dx, dweights, dgate_up, ddown = run_layer(*layer_problem(0, 64, 32, 3, 2, device, config))
    assert y.shape == dx.shape == (0, 64) and dweights.shape == (0, 2) and not dgate_up.any() and not ddown.any()


@backends
@scale_modes
@pytest.mark.parametrize("factor", [2.0**12, torch.inf, torch.nan])
def test_one_experts_rows_change_no_bit_of_the_others(device, backend, scales, factor):
    x, w, dy, offs = problem([44, 1, 31, 33, 147], 256, 256, device)
    config = Config(scales, backend=backend)
    before = run(x, w, dy, offs, config)
    x[:44] *= factor
    dy[:44] *= factor
    y, dx, dw = run(x, w, dy, offs, config)
    assert_same([y[44:], dx[44:], dw[1:]], [before[0][44:], before[1][44:], before[2][1:]])
    assert not torch.equal(y[:44], before[0][:44])


@backends
@scale_modes
def test_a_boundary_inside_a_tile(device, backend, scales):
    sizes = torch.tensor([64, 0, 200, 56], device=device)
    x = torch.ones(320, 256, device=device, dtype=torch.bfloat16)
    w = torch.arange(1, 5, device=device).bfloat16().view(4, 1, 1).repeat(1, 256, 256)
    y, dx, dw = run(x, w, x, offsets(sizes.tolist(), device), Config(scales, backend=backend))
    expected = (256 * w[:, 0]).repeat_interleave(sizes, 0)
    assert_same([y, dx, dw], [expected, expected, sizes.bfloat16().view(4, 1, 1).expand_as(w)])


@backends
@scale_modes
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("where", ["x", "w", "dy"])
def test_one_bad_value_shows_in_its_own_expert_alone(device, backend, scales, bad, where):
    x, w, dy, offs = problem([70, 140, 50], 160, 264, device)
    {"x": x[100], "w": w[1, 30], "dy": dy[100]}[where][150] = bad
    results = run(x, w, dy, offs, Config(scales, backend=backend))
    for actual, expected in zip(results, oracle.grouped_mm(x, w, dy, offs, scales), strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())
    y, dx, dw = results
    assert [bool(t.isnan().any()) for t in (y[70:210], dx[70:210], dw[1])] == [
        where != name for name in ("dy", "x", "w")
    ]
    assert all(t.isfinite().all() for t in (y[:70], y[210:], dx[:70], dx[210:], dw[0], dw[2]))


@backends
@wgrads
@pytest.mark.parametrize("where", ["x", "weights", "dy"])
def test_one_bad_token_shows_in_its_own_experts_alone(device, backend, wgrad, where):
    layer, x, index, weights, dy = layer_problem(200, 160, 72, 5, 2, device, Config(wgrad=wgrad, backend=backend))
    before = run_layer(layer, x, index, weights, dy)
    {"x": x, "weights": weights, "dy": dy}[where][7] = torch.nan
    after = run_layer(layer, x, index, weights, dy)
    tokens, experts = torch.arange(200, device=device) != 7, ~torch.isin(torch.arange(5, device=device), index[7])
    for ours, clean, others in zip(after, before, [tokens] * 3 + [experts] * 2, strict=True):
        assert_same([ours[others]], [clean[others]])
    assert after[1][7].isnan().all() and all(after[i][e].isnan().any() for i in (3, 4) for e in index[7])
    assert after[0][7].isnan().all() == (where != "dy")


@backends
@scale_modes
def test_a_tokens_results_do_not_depend_on_the_others(device, backend, scales):
    layer, x, index, weights, dy = layer_problem(300, 160, 136, 4, 2, device, Config(scales, backend=backend))
    before = run_layer(layer, x, index, weights, dy)
    x[1::2] *= 500
    dy[1::2] *= 2.0**-20
    after = run_layer(layer, x, index, weights, dy)
    assert_same([t[::2] for t in after[:3]], [t[::2] for t in before[:3]])
    assert before[0].any()
