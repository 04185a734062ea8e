"""What scripts/sanitize.sh runs under memcheck."""

import pytest
import torch

from moe_mx.kernels.cuda import quantize, tiling
from tests.kernels.cuda.exercise import exercise
from tests.kernels.cuda.test_plans import kinds, steps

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


@kinds
def test_plans_read_nothing_past_the_true_count(kind, monkeypatch):
    """Saved tensors come back as copies, without the room that a plan gave them."""
    monkeypatch.setattr(quantize, "MANY_ROWS", 2)
    monkeypatch.setattr(quantize, "MANY_CODES", 1)
    step_of = steps("cuda", 264)[kind]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        for count in (2170, 2049, 2050):
            assert all(t.isfinite().all() and t.any() for t in step_of(count)())
