import pytest
import torch

import moe_mx
from tests import oracle
from tests.helpers import backends, golden

E4M3_CASES = [case for case in golden("quantize") if case["format"] == "e4m3"]


@backends
@pytest.mark.parametrize("case", E4M3_CASES, ids=lambda case: case["name"])
def test_golden_bytes(device, backend, case):
    x = case["x"].to(getattr(torch, case["source_dtype"])).to(device)
    q = moe_mx.quantize(x, case["axis"], case["format"], case["mode"], backend=backend)
    assert torch.equal(q.scales.view(torch.uint8).cpu(), case["scales"])
    assert torch.equal(q.data.view(torch.uint8).cpu(), case["data"])


@backends
@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize(("region", "shape"), [("block", (1, 32)), ("row", (1, 128)), ("tile", (128, 128))])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:, 3:], lambda x: x[:, ::2, ::3].mT])
def test_regions_and_strides_match_the_oracle(device, backend, dim, region, shape, view):
    x = view((torch.randn(2, 272, 400, device=device) * 3).exp().bfloat16())
    x[0, 5, 7], x[1, 130, 2] = torch.nan, -torch.inf
    actual = moe_mx.quantize(x, dim, region=region, backend=backend).dequantize().double()
    expected = torch.stack([oracle.fake_quantize(m.transpose(dim, -1), *shape, "rceil").transpose(dim, -1) for m in x])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@backends
@pytest.mark.parametrize(("shape", "scales"), [((0, 40), (0, 2)), ((3, 0), (3, 0)), ((0, 3, 5), (0, 3, 1))])
def test_empty_input(device, backend, shape, scales):
    q = moe_mx.quantize(torch.empty(shape, device=device), backend=backend)
    assert (q.data.shape, q.scales.shape, q.dequantize().shape) == (shape, scales, shape)
