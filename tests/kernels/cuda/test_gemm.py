"""Every configuration of the CUDA GEMM, forced in turn."""

import pytest
import torch

from moe_mx import Config
from moe_mx.kernels.cuda import tiling
from moe_mx.kernels.cuda.runtime import driver
from tests import oracle
from tests.helpers import assert_close, problem, run, scale_modes


@pytest.mark.gpu
@scale_modes
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize(("band", "blocks"), [(1, 2), (2, 6), (64, 132)])
@pytest.mark.parametrize(
    ("k", "n", "dtype", "layout"),
    [
        (648, 776, torch.bfloat16, "NK"),
        (648, 776, torch.float16, "KN"),
        (648, 776, torch.float32, "NK"),
        (650, 777, torch.bfloat16, "KN"),
    ],
)
@pytest.mark.parametrize("size", [1.0, 0.02])
def test_each_sixteen_columns_match_the_oracle(scales, halves, band, blocks, k, n, dtype, layout, size, monkeypatch):
    monkeypatch.setattr(tiling, "choose", lambda *work: tiling.Tiling(halves, band, blocks))
    x, w, dy, offs = problem([300, 0, 1, 64, 65, 513, 127], k, n, "cuda", dtype, spare_rows=130)
    inputs = x * size, (w if layout == "KN" else w.mT.contiguous().mT) * size, dy * size, offs
    results = run(*inputs, Config(scales, backend="cuda"))
    for actual, expected in zip(results, oracle.grouped_mm(*inputs, scales), strict=True):
        for ours, theirs in zip(actual.split(16, -1), expected.split(16, -1), strict=True):
            assert_close(ours, theirs)


def test_narrow_tiles_are_chosen_only_to_fill_the_gpu():
    assert tiling.choose(1, 512, 4096, 56, 132).halves == 2
    assert tiling.choose(1, 4, 2048, 56, 132).halves == 1
    assert tiling.choose(1, 1, 8, 1, 132) == (1, 1, 2)


def test_passes_are_shortened_only_to_fill_the_gpu():
    assert tiling.choose_passes(128, 128 * 256, 1536, 132) == (tiling.MOST_SLABS, 132)
    assert tiling.choose_passes(1, 256, 4096, 132).slabs == 1


@pytest.mark.parametrize(("kept", "left"), [(None, 132), (16, 116), (1000, 2)])
def test_torchs_carve_out_is_left_free(kept, left, monkeypatch):
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(torch._C, "_get_sm_carveout_experimental", lambda: kept)
    assert tiling.usable_multiprocessors(torch.device("cpu")) == left
