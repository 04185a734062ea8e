"""The converting GEMM gives the bits of the separate quantizer and GEMM, from every source."""

import pytest
import torch

from moe_mx.kernels import costs, ops
from moe_mx.kernels.cuda import converting, tiling
from moe_mx.kernels.operands import TILE, Region, StoredWeights, Tokens
from tests.helpers import assert_close, offsets

BF16, FP16, FP32, CODES = torch.bfloat16, torch.float16, torch.float32, torch.uint8
# Every length of pass, passes that start in the middle of a chunk, and more of them than a band has.
SIZES = [300, 0, 1, 64, 65, 513, 127, 0, 190, 256, 321, 3000]

sources = pytest.mark.parametrize("stored", [BF16, FP16, FP32, CODES], ids=str)
orientations = pytest.mark.parametrize("transposed", [False, True])


def varied(*shape, rows):
    """Random values, with a size of their own for every `rows` rows and 128 columns."""
    *batch, height, width = shape
    sizes = torch.randint(-3, 4, (*batch, -(-height // rows), -(-width // TILE)), device="cuda").exp2()
    sizes = sizes.repeat_interleave(rows, -2).repeat_interleave(TILE, -1)[..., :height, :width]
    return torch.randn(shape, device="cuda") * sizes


def tokens_of(x, sizes):
    groups = ops.plan_groups(offsets(sizes, "cuda"), len(x), "cuda")
    return ops.quantize_tokens(Tokens(x), groups, Region.ROW, None, "rceil", "cuda")[0], groups


def converted(a, w, groups, dtype, bias=None, rounding="rceil"):
    out = torch.full((groups.rows, w.values.shape[1]), 7, dtype=dtype, device="cuda")
    assert costs.ADDRESSABLE in costs.traits_of(w, groups, out)
    converting.weights_gemm(a, w, rounding, groups, bias, out, "cuda")
    assert groups.tickets.item() == 0
    return out


def both_ways(x, w, sizes, stored, transposed, dtype, bias=None, rounding="rceil"):
    a, groups = tokens_of(x, sizes)
    w = w if stored == CODES else w.to(stored)
    b, expected = ops.quantize_weights(w, Region.TILE, rounding, "cuda"), x.new_empty((len(x), w.shape[1]), dtype=dtype)
    ops.grouped_gemm(a, b, groups, bias, expected, "cuda")
    values, scales = (b.codes[..., : w.shape[2]], b.scales[..., 0]) if stored == CODES else (w, None)
    w = StoredWeights(values.mT.contiguous().mT if transposed else values, scales)
    return converted(a, w, groups, dtype, bias, rounding), expected


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@sources
@orientations
@pytest.mark.parametrize(
    ("depth", "columns", "rounding"), [(656, 784, "rceil"), (160, 2880, "floor"), (4240, 16, "rceil")]
)
def test_every_source_gives_the_bits_of_the_separate_quantizer(stored, transposed, depth, columns, rounding):
    x, w = varied(sum(SIZES) + 130, depth, rows=1), varied(len(SIZES), columns, depth, rows=TILE) / 50
    actual, expected = both_ways(x, w, SIZES, stored, transposed, BF16, rounding=rounding)
    assert_identical(actual, expected)
    assert expected[: sum(SIZES)].any(1).all()


@pytest.mark.gpu
@orientations
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(("slabs", "blocks"), [(1, 132), (2, 6), (3, 2), (4, 132), (5, 10)])
def test_no_length_of_pass_or_grid_changes_a_bit(transposed, dtype, slabs, blocks, monkeypatch):
    monkeypatch.setattr(tiling, "choose_passes", lambda *work: tiling.Passes(slabs, blocks))
    x, w = varied(sum(SIZES) + 3, 392, rows=1), varied(len(SIZES), 328, 392, rows=TILE) / 50
    assert_identical(*both_ways(x, w, SIZES, BF16, transposed, dtype, torch.randn(len(SIZES), 328, device="cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[0] * 70 + [5] + [0] * 40, [i * 37 % 11 * (i % 3) * 20 for i in range(200)], [0, 0]])
def test_many_groups_and_empty_ones(sizes):
    x, w = varied(sum(sizes) + 9, 144, rows=1), varied(len(sizes), 272, 144, rows=TILE)
    assert_identical(*both_ways(x, w, sizes, BF16, False, BF16))


@pytest.mark.gpu
@sources
@orientations
def test_tiles_that_are_not_finite_zero_or_tiny(stored, transposed):
    x, w = varied(600, 256, rows=1), varied(6, 256, 256, rows=TILE)
    w[0, 5, 200], w[1, 255, 0], w[2, :TILE] = torch.nan, -torch.inf, 0
    w[3] *= 2.0 ** (-22 if stored == FP16 else -125)
    w[4] *= 2.0 ** (8 if stored == FP16 else 100)
    x[550, 3] = torch.inf
    actual, expected = both_ways(x, w, [100] * 6, stored, transposed, BF16)
    assert_identical(actual, expected)
    assert actual[:100, :TILE].isnan().all() and actual[100:200, TILE:].isnan().all() and actual[550].isnan().all()
    assert actual.isnan().sum() == 200 * TILE + 256 and not actual[200:300, :TILE].any() and actual[300:400].any()


@pytest.mark.gpu
@orientations
def test_float32_scales_are_applied_as_they_are(transposed):
    sizes, columns, depth = [700, 0, 33], 272, 400
    x = torch.randint(-8, 9, (sum(sizes), depth), device="cuda").float()  # which quantize exactly
    codes = (torch.randn(3, columns, depth, device="cuda") * 30).to(torch.float8_e4m3fn)
    scales = (torch.randn(3, 4, 3, device="cuda") * 0.5).exp().mT * torch.tensor([1e-3, 1, 40], device="cuda")[
        :, None, None
    ]
    w = codes.double() * scales.repeat_interleave(TILE, 1).repeat_interleave(TILE, 2)[:, :columns, :depth]
    values = codes.view(CODES).mT.contiguous().mT if transposed else codes.view(CODES)
    a, groups = tokens_of(x, sizes)
    actual = converted(a, StoredWeights(values, scales), groups, BF16)
    for e in (0, 2):
        for ours, theirs in zip(
            actual.split(sizes)[e].split(16, 1), (x.split(sizes)[e].double() @ w[e].T).split(16, 1), strict=True
        ):
            assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize(("of_x", "of_w"), [(-64, -72), (-120, -12), (-12, -120), (90, 90), (125, 30), (-120, 120)])
def test_scales_whose_product_leaves_float32s_range(of_x, of_w):
    """Whole numbers times powers of two, so that the exact result is known. Half the columns of it are 0."""
    x, w = (
        torch.randint(1, 4, (70, 256), device="cuda").double(),
        torch.randint(1, 4, (1, 32, 256), device="cuda").double(),
    )
    w[:, ::2] = 0
    x, w = x * 2.0**of_x, w * 2.0**of_w
    for result in both_ways(x.float(), w.float(), [70], BF16, False, FP32):
        assert_identical(result, (x @ w[0].T).float())


@pytest.mark.gpu
def test_a_full_gpu_repeats_bit_for_bit():
    sizes = [(i * 97) % 700 for i in range(32)]
    x, w = varied(sum(sizes), 1024, rows=1), varied(32, 2048, 1024, rows=TILE).bfloat16() / 50
    _, expected = both_ways(x, w, sizes, BF16, False, BF16)
    a, groups = tokens_of(x, sizes)
    assert all(torch.equal(converted(a, StoredWeights(w), groups, BF16), expected) for _ in range(30))
