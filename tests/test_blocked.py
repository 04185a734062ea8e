import pytest
import torch

import moe_mx
from tests import oracle
from tests.helpers import backends, golden, offsets


@backends
@pytest.mark.parametrize("case", golden("blocked_2d", "blocked_3d", "blocked_m_groups"), ids=lambda case: case["name"])
def test_golden_layouts(device, backend, case):
    offs = case["offsets"].to(device) if "offsets" in case else None
    blocked = moe_mx.to_blocked(case["scales"].to(device).view(torch.float8_e8m0fnu), offs, backend=backend)
    assert blocked.dtype == torch.float8_e8m0fnu
    assert torch.equal(blocked.view(torch.uint8).cpu(), case["blocked"])


@backends
@pytest.mark.parametrize("dim", [-2, -1])
@pytest.mark.parametrize("sizes", [[5, 0, 130, 4, 1], [3, 0, 9] * 400])
def test_groups_are_laid_out_one_after_another(device, backend, dim, sizes):
    scales = torch.randint(1, 255, (sum(sizes) + 6, 133), dtype=torch.uint8).transpose(-2, dim)
    offs = offsets(sizes, "cpu")
    parts = [scales[span] if dim == -2 else scales[:, span] for span in oracle.spans(offs)]
    expected = torch.cat([moe_mx.to_blocked(part).flatten() for part in parts])
    blocked = moe_mx.to_blocked(scales.to(device), offs.to(device), dim=dim, backend=backend).cpu()
    length = sum(sizes) + 6
    assert blocked.shape == ((length + 128 * len(sizes), 136) if dim == -2 else (256, length + 4 * len(sizes)))
    assert torch.equal(blocked.flatten()[: len(expected)], expected)
    assert not blocked.flatten()[len(expected) :].any()
