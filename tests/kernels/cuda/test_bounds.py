"""What scripts/sanitize.sh runs under memcheck."""

import pytest

from moe_mx.kernels.cuda import tiling
from tests.kernels.cuda.exercise import exercise

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("halves", [1, 2])
def test_ragged_shapes(halves, monkeypatch):
    monkeypatch.setattr(tiling, "choose", lambda *work: tiling.Tiling(halves, 2, 6))
    monkeypatch.setattr(tiling, "kept_slots", lambda slots, groups, size: min(slots, groups))
    assert all(t.isfinite().all() and t.any() for t in exercise("cuda"))


@pytest.mark.parametrize("spoil", [lambda offs: offs.flip(0), lambda offs: offs + 2**30, lambda offs: offs - 50])
def test_bad_offsets_and_ids(spoil):
    results = exercise("cuda", spoil, lambda ids: 1000 * ids - 1000)
    assert all(t.isnan().all() for t in results[:9] + results[-9:]) and results[9].isnan().any()
