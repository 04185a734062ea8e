import pytest
import torch

import moe_mx
from tests import oracle
from tests.helpers import assert_same, backends, devices, error, golden
from tests.kernels.golden import assert_golden_bytes

formats = pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@backends
@pytest.mark.parametrize("case", golden("quantize"), ids=lambda case: case["name"])
def test_golden_bytes(device, backend, case):
    if backend == "cuda" and case["format"] != "e4m3":
        with pytest.raises(moe_mx.KernelUnavailable, match="takes e4m3"):
            assert_golden_bytes(case, device, backend)
    else:
        assert_golden_bytes(case, device, backend)


@formats
@pytest.mark.parametrize("case", golden("quantize")[::6], ids=lambda case: case["name"])
def test_rfloor_is_the_floor_of_the_ratio(format, case):
    x, largest = case["x"].flatten(0, -2)[:, :32], {"e4m3": 448, "e5m2": 57344, "e2m1": 6}[format]
    scales = moe_mx.quantize(x, format=format, rounding="rfloor").scales.view(torch.uint8)
    for amax, byte in zip(x.abs().amax(1).tolist(), scales.flatten().tolist(), strict=True):
        assert amax < largest * 2.0 ** (byte - 126) and (byte == 0 or largest * 2.0 ** (byte - 127) <= amax)


@pytest.mark.parametrize(("ties", "expected"), [("even", [0, 1, 1, 2, 2, 4, 4]), ("away", E2M1[1:])])
def test_e2m1_ties(ties, expected):
    midpoints = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]])
    q = moe_mx.quantize(torch.cat([midpoints, -midpoints]), format="e2m1", ties=ties)
    assert q.dequantize().tolist() == [expected, [-value for value in expected]]


def test_e2m1_packs_the_first_value_low():
    q = moe_mx.quantize(torch.tensor([[0.5, -6.0, 1.5]]), format="e2m1")
    assert (q.data.tolist(), q.shape) == ([[0xF1, 0x03]], (1, 3))
    wrapped = moe_mx.MXTensor(q.data.view(torch.float4_e2m1fn_x2), torch.tensor([[128]]).byte(), format="e2m1")
    assert wrapped.dequantize().tolist() == [[1.0, -12.0, 3.0, 0.0]]


@devices
@formats
@pytest.mark.parametrize("dim", [-1, -2])
def test_values_come_back_within_the_format_s_precision(device, format, dim):
    x = torch.randn(2, 45, 77, device=device)
    q = moe_mx.quantize(x, dim, format)
    low, high = {"e4m3": (0.02, 0.03), "e5m2": (0.04, 0.06), "e2m1": (0.09, 0.13)}[format]
    assert q.shape == x.shape and low < error(q.dequantize(), x) < high
    assert torch.equal(q.dequantize(torch.bfloat16).float(), q.dequantize())
    assert torch.equal(q.mT.dequantize(), q.dequantize().mT)
    assert torch.equal(q.to("cpu").dequantize(), q.dequantize().cpu())


@formats
def test_nan_and_inf_spoil_their_own_block_alone(format):
    x = torch.ones(1, 96)
    x[0, 3], x[0, 95] = torch.nan, -torch.inf
    assert moe_mx.quantize(x, format=format).dequantize().nan_to_num(7.0).tolist() == [[7] * 32 + [1] * 32 + [7] * 32]


@formats
def test_compiles_to_one_graph(format):
    def round_trip(x, offs):
        q = moe_mx.quantize(x, -2, format, region="row")
        return q.mT.dequantize(), moe_mx.to_blocked(q.scales, offs, dim=-1).view(torch.uint8)

    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for rows in (45, 70):
        inputs = torch.randn(rows, 40), torch.tensor([7, 40]).int()
        assert_same(compiled(*inputs), round_trip(*inputs))


CODES, SCALES = torch.zeros(4, 64, dtype=torch.uint8), torch.zeros(4, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: moe_mx.quantize(torch.ones(2, 2), format="e3m2"), ValueError, "format is 'e3m2'"),
        (lambda: moe_mx.quantize(torch.ones(2, 2), ties="away"), ValueError, "ties for e4m3"),
        (lambda: moe_mx.MXTensor(CODES, SCALES[:, :1]), ValueError, r"scales has shape \[4, 1\], but must be \[4, 2\]"),
        (lambda: moe_mx.MXTensor(CODES, SCALES.float()), TypeError, "scales has dtype"),
        (lambda: moe_mx.MXTensor(CODES.view(torch.float8_e5m2), SCALES), TypeError, "e4m3 data has dtype"),
        (lambda: moe_mx.MXTensor(CODES, SCALES.to("meta")), ValueError, "scales is on meta"),
        (lambda: moe_mx.MXTensor(CODES, SCALES, length=63), ValueError, "length is 63"),
        (lambda: moe_mx.MXTensor(CODES, SCALES).to(torch.bfloat16), TypeError, "use dequantize"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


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
