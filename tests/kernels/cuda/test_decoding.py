"""MXFP4 that the GEMM decodes gives the bits of its widened copy."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import moe_mx
from moe_mx.kernels import ops, problems, registry, selfcheck
from moe_mx.kernels.cuda import converting, tiling
from moe_mx.kernels.operands import StoredWeights
from moe_mx.kernels.reference import widen as reference
from tests.helpers import CASES, SEED
from tests.kernels.cuda.test_converting import (
    BF16,
    FP16,
    FP32,
    assert_identical,
    orientations,
    tokens_of,
    varied,
)

# Each length of pass at its ends, from half a slab on, and passes that start in the middle of a chunk.
SIZES = [300, 0, 1, 32, 33, 48, 49, 64, 65, 513, 128, 0, 129, 192, 193, 256, 321, 3000]


def drawn(experts, rows, width, least=118, spread=6):
    """Every code, under scales from `least` on."""
    codes = torch.randint(256, (experts, rows, width // 2), dtype=torch.uint8, device="cuda")
    return codes, torch.randint(least, least + spread, (experts, rows, width // 32), dtype=torch.uint8, device="cuda")


def both_ways(codes, scales, sizes, transposed, dtype=BF16, has_bias=False):
    """By the decoding GEMM, and by the GEMM for e4m3 on what the reference widens."""
    experts, rows, size = codes.shape
    depth, columns = (rows, 2 * size) if transposed else (2 * size, rows)
    a, groups = tokens_of(varied(sum(sizes) + 5, depth, rows=1), sizes)
    tiles = experts, -(-rows // 128), -(-size // 64)
    wide = StoredWeights(codes.new_zeros((experts, rows, 2 * size)), codes.new_zeros(tiles))
    reference.widen(codes, scales, groups, wide)
    bias = torch.randn(experts, columns, device="cuda") if has_bias else None
    results = torch.full((2, groups.rows, columns), 7, dtype=dtype, device="cuda")
    for w, out in zip((StoredWeights(codes, scales, 2), wide), results, strict=True):
        converting.weights_gemm(a, w.transposed() if transposed else w, "rceil", groups, bias, out, "cuda")
    assert groups.tickets.item() == 0
    return results


@pytest.mark.gpu
@orientations
@pytest.mark.parametrize(("rows", "width"), [(784, 672), (16, 4256), (2880, 2880), (264, 32)])
@pytest.mark.parametrize(("least", "spread"), [(118, 6), (100, 26), (0, 9), (200, 20)])
def test_shapes_and_ranges_of_scales(transposed, rows, width, least, spread):
    actual, expected = both_ways(*drawn(len(SIZES), rows, width, least, spread), SIZES, transposed, FP32)
    assert_identical(actual, expected)
    assert expected[: sum(SIZES)].any(1).all() and expected.isfinite().all()


@pytest.mark.gpu
@orientations
@pytest.mark.parametrize(("slabs", "blocks", "dtype"), [(1, 132, BF16), (2, 6, FP16), (3, 2, BF16), (4, 10, FP32)])
def test_no_grid_or_length_of_pass_changes_a_bit(transposed, slabs, blocks, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "choose_passes", lambda *work: tiling.Passes(slabs, blocks))
    assert_identical(*both_ways(*drawn(len(SIZES), 328, 1184), SIZES, transposed, dtype, has_bias=True))


@pytest.mark.gpu
@orientations
def test_a_scale_of_nan_spoils_its_tile_in_a_view_of_larger_tensors(transposed):
    codes, scales = drawn(6, 300, 384)
    codes, scales = codes[::2, 4:260, 16:144], scales[::2, 4:260, 1:9]
    scales[1, 130, 2] = 255
    actual, expected = both_ways(codes, scales, [100] * 3, transposed)
    assert_identical(actual, expected)
    assert actual.isnan().sum() == 100 * 128


@pytest.mark.gpu
@seed(SEED)
@settings(max_examples=CASES)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 32, 64, 320, 321]) | st.integers(0, 900), min_size=1, max_size=40),
    eights=st.integers(1, 170),
    blocks=st.integers(1, 70),
    transposed=st.booleans(),
)
def test_drawn_problems_give_the_bits_of_the_widened_copy(sizes, eights, blocks, transposed):
    torch.manual_seed(eights * blocks)
    actual, expected = both_ways(*drawn(len(sizes), 8 * eights, 32 * blocks), sizes, transposed)
    assert_identical(actual, expected)
    assert expected[: sum(sizes)].any(1).all()


def chosen(load, **options):
    args = problems.weights_gemm(packed=True, sizes=[load], **{"depth": 32, "cols": 32} | options)
    return registry.choose(selfcheck.request_for("weights_gemm", args, "sm_90")).kernel.name


@orientations
def test_only_large_loads_and_unaligned_rows_are_widened(transposed):
    assert chosen(32, transposed=transposed) == chosen(256, transposed=transposed) == "cuda.weights_gemm_decoding"
    unaligned = chosen(32, transposed=transposed, depth=48, cols=48)
    assert chosen(2048, transposed=transposed) == unaligned == "cuda.weights_gemm_widened"


def test_a_users_kernel_gets_the_widened_copy(monkeypatch):
    registry.kernels()
    monkeypatch.setattr(registry, "_kernels", dict(registry._kernels))
    monkeypatch.setattr(registry, "_choices", {})
    seen = []
    moe_mx.register_kernel("weights_gemm", "mine")(lambda a, w, *rest: seen.append((w.values.shape, w.packed)))
    ops.weights_gemm(**problems.weights_gemm(packed=True, depth=64, cols=32), backend="auto")
    assert seen == [((3, 32, 64), None)] and chosen(32) == "cuda.weights_gemm_widened"
