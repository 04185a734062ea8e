"""Quantizing each token once gives the bits of quantizing each row."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from moe_mx import Config
from moe_mx.kernels import ops
from moe_mx.kernels.cuda import quantize
from moe_mx.kernels.operands import Region, RoutedTokens, Tokens
from tests.helpers import CASES, SEED, assert_same, layer_problem, run_layer
from tests.kernels.cuda.test_converting import BF16, FP16, FP32, varied

pytestmark = pytest.mark.gpu


def check(x, ids, experts, rounding="rceil", cut=False, times=1):
    """With `cut`, the rows end with the last group, as a sharded layer's do."""
    routing = ops.route(ids, experts, "cuda")
    used = int(routing.offs[-1])
    gather = routing.tokens[:used] if cut else routing.tokens
    groups, tokens = (
        ops.plan_groups(routing.offs, len(gather), "cuda"),
        RoutedTokens.of(Tokens(x), gather, routing.rows),
    )
    right, _ = ops.quantize_tokens(tokens, groups, Region.ROW, None, rounding, "torch")
    chunks = int(groups.chunk_starts[-1])
    assert right.codes[:used].any(1).all()
    for _ in range(times):
        ours = quantize.scatter(tokens, groups, rounding)
        assert torch.equal(ours.codes[:used], right.codes[:used])
        assert torch.equal(ours.scales[:chunks], right.scales[:chunks])
        ours.codes.fill_(255), ours.scales.fill_(255)  # the next call may get this memory


@seed(SEED)
@settings(max_examples=CASES)
@given(
    tokens=st.integers(1, 400),
    top_k=st.integers(1, 19),
    experts=st.integers(1, 20),
    eights=st.integers(1, 300),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    rounding=st.sampled_from(["rceil", "floor"]),
    cut=st.booleans(),
)
def test_drawn_problems(tokens, top_k, experts, eights, dtype, rounding, cut):
    """Some slots are unused and some are bad, and the tokens are columns of a wider matrix."""
    torch.manual_seed(tokens * eights)
    ids = torch.randint(-1, experts + 2, (tokens, top_k), device="cuda")
    ids[0, 0] = 0
    check(varied(tokens, 8 * eights + 16, rows=1).to(dtype)[:, 8:-8], ids, experts, rounding, cut)


def test_values_at_the_ends_of_the_range():
    x = varied(50, 384, rows=1).bfloat16()
    x[3, 5], x[4, 200], x[5, :128], x[6, 128:256], x[7, 300] = torch.inf, torch.nan, 0, 1e-39, 3e38
    check(x, torch.randint(3, (50, 4), device="cuda"), 3)


def test_a_full_gpu_repeats_bit_for_bit():
    check(varied(4096, 2048, rows=1).bfloat16(), torch.randint(32, (4096, 8), device="cuda"), 32, times=20)


def test_a_large_layer_takes_it_and_keeps_its_bits(monkeypatch):
    layer, *inputs = layer_problem(4096, 2048, 128, 16, 8, "cuda", Config("shared"))
    calls, scatter = [], quantize.scatter
    with monkeypatch.context() as patch:
        patch.setattr(quantize, "MANY_ROWS", 9)
        gathered = run_layer(layer, *inputs)
    monkeypatch.setattr(quantize, "scatter", lambda *args: calls.append(args) or scatter(*args))
    for _ in range(2):
        assert_same(run_layer(layer, *inputs), gathered)
    assert len(calls) == 1  # the last call replays a plan
