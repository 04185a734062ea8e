"""The converting GEMM gives the bits of the separate quantizer and GEMM, from every source."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from moe_mx.kernels import costs, ops
from moe_mx.kernels.cuda import converting, tiling
from moe_mx.kernels.operands import TILE, Operand, Region, StoredWeights, Tokens
from moe_mx.kernels.registry import DRY_RUN, DryRun, choose
from tests.helpers import CASES, SEED, assert_close, offsets

BF16, FP16, FP32, CODES = torch.bfloat16, torch.float16, torch.float32, torch.uint8
# Every length of pass, passes that start in the middle of a chunk, and more of them than a band has.
SIZES = [300, 0, 1, 64, 65, 513, 127, 0, 190, 256, 321, 3000]

sources = pytest.mark.parametrize("stored", [BF16, FP16, FP32, CODES], ids=str)
orientations = pytest.mark.parametrize("transposed", [False, True])
kernels = pytest.mark.parametrize("kernel", [converting.weights_gemm, converting.weights_gemm_once])


def varied(*shape, rows):
    """Random values, with a size of their own for every `rows` rows and 128 columns."""
    *batch, height, width = shape
    sizes = torch.randint(-3, 4, (*batch, -(-height // rows), -(-width // TILE)), device="cuda").exp2()
    sizes = sizes.repeat_interleave(rows, -2).repeat_interleave(TILE, -1)[..., :height, :width]
    return torch.randn(shape, device="cuda") * sizes


def tokens_of(x, sizes):
    groups = ops.plan_groups(offsets(sizes, "cuda"), len(x), "cuda")
    return ops.quantize_tokens(Tokens(x), groups, Region.ROW, None, "rceil", "cuda")[0], groups


def converted(kernel, a, w, groups, dtype, bias=None, rounding="rceil"):
    out = torch.full((groups.rows, w.values.shape[1]), 7, dtype=dtype, device="cuda")
    assert costs.ADDRESSABLE in costs.traits_of(w, groups, out)
    kernel(a, w, rounding, groups, bias, out, "cuda")
    assert groups.tickets.item() == 0
    return out


def both_ways(kernel, x, w, sizes, stored, transposed, dtype, bias=None, rounding="rceil"):
    a, groups = tokens_of(x, sizes)
    w = w if stored == CODES else w.to(stored)
    b, expected = ops.quantize_weights(w, Region.TILE, rounding, "cuda"), x.new_empty((len(x), w.shape[1]), dtype=dtype)
    ops.grouped_gemm(a, b, groups, bias, expected, "cuda")
    values, scales = (b.codes[..., : w.shape[2]], b.scales[..., 0]) if stored == CODES else (w, None)
    w = StoredWeights(values.mT.contiguous().mT if transposed else values, scales)
    return converted(kernel, a, w, groups, dtype, bias, rounding), expected


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@sources
@orientations
@pytest.mark.parametrize(
    ("depth", "columns", "rounding"), [(656, 784, "rceil"), (160, 2880, "floor"), (4240, 16, "rceil")]
)
@kernels
def test_every_source_gives_the_bits_of_the_separate_quantizer(kernel, stored, transposed, depth, columns, rounding):
    x, w = varied(sum(SIZES) + 130, depth, rows=1), varied(len(SIZES), columns, depth, rows=TILE) / 50
    actual, expected = both_ways(kernel, x, w, SIZES, stored, transposed, BF16, rounding=rounding)
    assert_identical(actual, expected)
    assert expected[: sum(SIZES)].any(1).all()


@pytest.mark.gpu
@orientations
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(("slabs", "blocks"), [(1, 132), (2, 6), (3, 2), (4, 132), (5, 10)])
@kernels
def test_no_grid_lead_or_length_of_pass_changes_a_bit(kernel, transposed, dtype, slabs, blocks, monkeypatch):
    monkeypatch.setattr(tiling, "choose_passes", lambda *work: tiling.Passes(slabs, blocks))
    monkeypatch.setattr(tiling, "usable_multiprocessors", lambda device: blocks)
    monkeypatch.setattr(tiling, "lead_of", lambda *work: (slabs - 1) ** 3)
    x, w = varied(sum(SIZES) + 3, 392, rows=1), varied(len(SIZES), 328, 392, rows=TILE) / 50
    assert_identical(
        *both_ways(kernel, x, w, SIZES, BF16, transposed, dtype, torch.randn(len(SIZES), 328, device="cuda"))
    )


@pytest.mark.gpu
@kernels
@seed(SEED)
@settings(max_examples=CASES)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 64, 128, 320, 321]) | st.integers(0, 1500), min_size=1, max_size=9),
    spare_rows=st.integers(1, 200),
    sixteens=st.tuples(st.integers(1, 90), st.integers(1, 170)),
    stored=st.sampled_from([BF16, FP16, FP32, CODES]),
    transposed=st.booleans(),
    rounding=st.sampled_from(["rceil", "floor"]),
)
def test_drawn_problems_give_the_same_bits(kernel, sizes, spare_rows, sixteens, stored, transposed, rounding):
    depth, columns = (16 * count for count in sixteens)
    torch.manual_seed(depth * columns)
    x, w = varied(sum(sizes) + spare_rows, depth, rows=1), varied(len(sizes), columns, depth, rows=TILE) / 50
    actual, expected = both_ways(kernel, x, w, sizes, stored, transposed, BF16, rounding=rounding)
    assert_identical(actual, expected)
    assert expected[: sum(sizes)].any(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[0] * 70 + [5] + [0] * 40, [i * 37 % 11 * (i % 3) * 20 for i in range(200)], [0, 0]])
@kernels
def test_many_groups_and_empty_ones(kernel, sizes):
    x, w = varied(sum(sizes) + 9, 144, rows=1), varied(len(sizes), 272, 144, rows=TILE)
    assert_identical(*both_ways(kernel, x, w, sizes, BF16, False, BF16))


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [BF16, CODES], ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(128, 256), (400, 2320), (1024, 768)])
@pytest.mark.parametrize(("blocks", "lead"), [(2, 0), (4, 3), (10, 7), (132, 1), (132, 40)])
def test_slots_that_are_reused_as_soon_as_can_be(stored, depth, columns, blocks, lead, monkeypatch):
    """Runs of small and empty groups take slots of their own, between those that share."""
    monkeypatch.setattr(tiling, "SLOT_WAVES", 0)
    monkeypatch.setattr(tiling, "usable_multiprocessors", lambda device: blocks)
    monkeypatch.setattr(tiling, "lead_of", lambda *work: lead)
    sizes = [700, 1500, 0, 640, 1, 1, 0, 0, 900, 1280, 129, 2000, 513, 800, 1000, 1100] * 4
    x, w = varied(sum(sizes) + 5, depth, rows=1), varied(len(sizes), columns, depth, rows=TILE) / 50
    assert_identical(*both_ways(converting.weights_gemm_once, x, w, sizes, stored, True, BF16))


@pytest.mark.parametrize(
    ("experts", "load", "depth", "columns", "kept"),
    [(128, 1024, 2048, 1536, 3), (128, 1024, 768, 1024, 12), (8, 1024, 2048, 1536, 0), (128, 4096, 7168, 4096, 0)],
    ids=["some fit", "all fit", "too few to share", "too large for L2"],
)
def test_l2_keeps_only_small_slots_that_many_experts_share(experts, load, depth, columns, kept):
    groups = ops.plan_groups(offsets([load] * experts, "cpu"), load * experts, "torch")
    band = tiling.band_of(columns, 2)
    slots, _ = tiling.slots_of(groups, columns, 132, band, tiling.lead_of(depth // TILE, 132, band))
    assert tiling.kept_slots(slots, experts, depth * columns) == kept


@seed(SEED)
@settings(max_examples=CASES)
@given(columns=st.integers(1, 30000), lead=st.integers(0, 600), blocks=st.integers(1, 66), first=st.integers(0, 999))
def test_a_panel_waits_only_for_tiles_that_were_handed_out_before_it(columns, lead, blocks, first):
    groups, band = ops.plan_groups(offsets([1000] * 9, "cpu"), 9000, "torch"), tiling.band_of(columns, 2)
    count, gap = tiling.slots_of(groups, columns, 2 * blocks, band, lead)
    across = -(-columns // (2 * TILE))
    for width in {min(band, across - left) for left in range(0, across, band)}:
        assert count > 1 and first // 2 * width + lead < (first + 1 + gap) // 2 * width


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("depth", [128, 640])
@pytest.mark.parametrize("halves", [1, 2])
def test_chains_of_tiles_that_unusual_scales_break(dtype, depth, halves, monkeypatch):
    """One cluster takes every tile. The kernel that converts in registers has no chains, and is the reference."""
    monkeypatch.setattr(tiling, "usable_multiprocessors", lambda device: 2)
    monkeypatch.setattr(tiling, "choose", lambda *work: tiling.Tiling(halves, 2, 2))
    x, w = varied(sum(SIZES) + 3, depth, rows=1), varied(len(SIZES), 1024, depth, rows=TILE) / 50
    large = torch.rand(len(SIZES), 8, 1, depth // TILE, 1, device="cuda") < 0.15
    w.view(len(SIZES), 8, TILE, -1, TILE).mul_(torch.where(large, 2.0**20, 1.0))
    for kernel in (converting.weights_gemm, converting.weights_gemm_once):
        assert_identical(*both_ways(kernel, x, w, SIZES, BF16, False, dtype))


@pytest.mark.gpu
@sources
@orientations
@kernels
def test_tiles_that_are_not_finite_zero_or_tiny(kernel, stored, transposed):
    x, w = varied(600, 256, rows=1), varied(6, 256, 256, rows=TILE)
    w[0, 5, 200], w[1, 255, 0], w[2, :TILE] = torch.nan, -torch.inf, 0
    w[3] *= 2.0 ** (-22 if stored == FP16 else -125)
    w[4] *= 2.0 ** (8 if stored == FP16 else 100)
    x[550, 3] = torch.inf
    actual, expected = both_ways(kernel, x, w, [100] * 6, stored, transposed, BF16)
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
    actual = converted(converting.weights_gemm, a, StoredWeights(values, scales), groups, BF16)
    for e in (0, 2):
        for ours, theirs in zip(
            actual.split(sizes)[e].split(16, 1), (x.split(sizes)[e].double() @ w[e].T).split(16, 1), strict=True
        ):
            assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize(("of_x", "of_w"), [(-64, -72), (-120, -12), (-12, -120), (90, 90), (125, 30), (-120, 120)])
@kernels
def test_scales_whose_product_leaves_float32s_range(kernel, of_x, of_w):
    """Whole numbers times powers of two, so that the exact result is known. Half the columns of it are 0."""
    x, w = (
        torch.randint(1, 4, (70, 256), device="cuda").double(),
        torch.randint(1, 4, (1, 32, 256), device="cuda").double(),
    )
    w[:, ::2] = 0
    x, w = x * 2.0**of_x, w * 2.0**of_w
    for result in both_ways(kernel, x.float(), w.float(), [70], BF16, False, FP32):
        assert_identical(result, (x @ w[0].T).float())


@pytest.mark.gpu
@kernels
def test_a_full_gpu_repeats_bit_for_bit(kernel):
    """Two sets of weights take turns, so that a tile which ran ahead of its panel would read the other's codes."""
    sizes = [(i * 97) % 700 for i in range(32)]
    x, weights = varied(sum(sizes), 1024, rows=1), varied(2, 32, 2048, 1024, rows=TILE).bfloat16() / 50
    pairs = [(w, both_ways(kernel, x, w, sizes, BF16, False, BF16)[1]) for w in weights]
    a, groups = tokens_of(x, sizes)
    assert all(torch.equal(converted(kernel, a, StoredWeights(w), groups, BF16), right) for w, right in pairs * 50)


@pytest.mark.gpu
@sources
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_codes_leave_a_borrowed_stage_before_it_is_loaded_again(stored, steps):
    """Small experts make panels and tiles alternate closely, and panels end at every stage of the ring."""
    sizes = [(i * 97) % 300 for i in range(96)]
    x, w = varied(sum(sizes), steps * TILE, rows=1), varied(96, 1024, steps * TILE, rows=TILE) / 50
    for transposed in [False, True] * 5:
        actual, expected = both_ways(converting.weights_gemm_once, x, w, sizes, stored, transposed, BF16)
        assert torch.equal(actual, expected) and expected.any(1).all()


@pytest.mark.gpu
@kernels
def test_two_streams_at_once_and_a_graph_give_the_same_bits(kernel):
    """Each stream's blocks start late, and find the other's on the GPU."""
    sizes, streams = [(i * 97) % 900 for i in range(16)], [torch.cuda.Stream() for _ in range(2)]
    x, w = varied(sum(sizes), 1024, rows=1), varied(16, 2048, 1024, rows=TILE).bfloat16() / 50
    _, expected = both_ways(kernel, x, w, sizes, BF16, False, BF16)
    work = [(*tokens_of(x, sizes), torch.zeros_like(expected)) for _ in streams]

    def multiply():
        for stream, (a, groups, out) in zip(streams, work, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(3):
                    kernel(a, StoredWeights(w), "rceil", groups, None, out.zero_(), "cuda")
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply()
    for call in (multiply, graph.replay, graph.replay):
        call()
        assert all(torch.equal(out, expected) and not groups.tickets for _, groups, out in work)


def chosen(w, load, scales=None, region=Region.ROW):
    """The name of the kernel that an H100 takes."""
    experts, columns, depth = w.shape
    groups = ops.plan_groups(offsets([load] * experts, "cpu"), load * experts, "torch")
    a, out = Operand.empty_rowwise(groups, depth, region), torch.empty(groups.rows, columns, dtype=BF16)
    scales = scales and torch.empty(experts, 1, 1, dtype=scales)
    with pytest.raises(DryRun) as caught:
        ops.weights_gemm(a, StoredWeights(w, scales), "rceil", groups, None, out, DRY_RUN)
    return choose(caught.value.args[0]._replace(arch="sm_90", backend="auto")).kernel.name


def test_the_load_and_the_source_choose_the_kernel():
    w, codes = torch.empty(2, 32, 32, dtype=BF16), torch.empty(2, 32, 32, dtype=CODES)
    assert chosen(w, 256) == chosen(w.mT, 256) == chosen(codes.mT, 256, CODES) == "cuda.weights_gemm"
    assert chosen(w, 2048) == chosen(w.mT, 2048) == chosen(codes, 256, CODES) == "cuda.weights_gemm_once"
    assert chosen(codes, 16, FP32) == chosen(codes.mT, 8192, FP32) == "cuda.weights_gemm_float_scales"
    assert chosen(w, 256, region=Region.BLOCK) == "torch.weights_gemm"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda w: w[:, :, 1:],
        lambda w: w[:, :, ::2],
        lambda w: w[:, :, :31].contiguous(),
        lambda w: w[:, :31],
        lambda w: w[:1].expand(2, -1, -1),
        lambda w: w[:, :, :0],
    ],
)
def test_what_tma_cannot_address_is_quantized_apart(spoil):
    assert chosen(spoil(torch.empty(2, 32, 32, dtype=BF16)), 16) == "torch.weights_gemm"
