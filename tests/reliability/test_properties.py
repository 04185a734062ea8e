"""Drawn problems against the float64 oracle. MOE_MX_CASES sets how many each test draws, and MOE_MX_SEED which."""

import torch
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from moe_mx import Config
from tests import oracle
from tests.helpers import (
    CASES,
    LAYOUTS,
    SEED,
    assert_layer_matches_oracle,
    assert_matches_oracle,
    backends,
    layer_problem,
    problem,
    run,
    run_layer,
)

counts = st.sampled_from([0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 256]) | st.integers(0, 400)
widths = st.integers(2, 70).map(lambda eights: 8 * eights) | st.integers(9, 300)
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
layouts = st.sampled_from([None, *LAYOUTS])
scale_modes = st.sampled_from(["shared", "strict"])
roundings = st.sampled_from(["rceil", "floor"])


def laid_out(x, layout):
    return LAYOUTS[layout](x) if layout else x


@backends
@seed(SEED)
@settings(max_examples=CASES)
@given(
    sizes=st.lists(counts, min_size=1, max_size=5),
    spare_rows=counts,
    k=widths,
    n=widths,
    dtype=dtypes,
    layouts=st.tuples(layouts, layouts, layouts),
    exponents=st.tuples(*[st.integers(-40, 40)] * 3),
    spread=st.integers(0, 6),
    options=st.tuples(scale_modes, roundings, st.sampled_from(["mxfp8", "high"])),
)
def test_grouped_mm(device, backend, sizes, spare_rows, k, n, dtype, layouts, exponents, spread, options):
    torch.manual_seed(k * n)
    *factors, offs = problem(sizes, k, n, device, torch.float32, spare_rows)
    inputs = []
    for t, layout, exponent in zip(factors, layouts, exponents, strict=True):
        # fp16 has too few exponents for the whole range.
        scale = 2.0 ** (exponent // 20 if dtype == torch.float16 else exponent)
        t = t * scale * torch.exp2(-spread * torch.rand_like(t))
        inputs.append(laid_out(t.to(dtype), layout))
    config = Config(*options, backend)
    assert_matches_oracle(run(*inputs, offs, config), *inputs, offs, config)


@backends
@seed(SEED)
@settings(max_examples=CASES // 2)
@given(
    tokens=st.integers(40, 400),
    hidden=widths,
    intermediate=widths,
    experts=st.integers(1, 5),
    k=st.integers(1, 5),
    dtype=dtypes,
    layout=layouts,
    scales=scale_modes,
    rounding=roundings,
    activation=st.sampled_from(list(oracle.ACTIVATIONS)),
    bias=st.booleans(),
)
@example(
    tokens=41,
    hidden=41,
    intermediate=9,
    experts=1,
    k=1,
    dtype=torch.float32,
    layout=None,
    scales="shared",
    rounding="rceil",
    activation="swiglu",
    bias=False,
)
def test_experts(
    device, backend, tokens, hidden, intermediate, experts, k, dtype, layout, scales, rounding, activation, bias
):
    torch.manual_seed(hidden * intermediate)
    config = Config(scales, rounding, backend=backend)
    layer, x, _, _, dy = layer_problem(
        tokens, hidden, intermediate, experts, 1, device, config, dtype, activation=activation, bias=bias
    )
    # Ids may repeat within a token, and some are the sentinel.
    index, weights = torch.randint(0, experts + 1, (tokens, k), device=device), torch.randn(tokens, k, device=device)
    results = run_layer(layer, *(laid_out(t, layout) for t in (x, index, weights, dy)))
    assert_layer_matches_oracle(results, layer, x, index, weights, dy, activation)
