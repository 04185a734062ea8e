import pytest
import torch

import moe_mx
from tests.helpers import assert_same, backends, golden

OPS = torch.ops.moe_mx


def raw(*tensors):
    return [t.view(torch.uint8).cpu() for t in tensors]


@backends
@pytest.mark.parametrize(("rowwise", "colwise"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("mode", ["floor", "rceil"])
def test_mxfp8_quantize(device, backend, rowwise, colwise, mode):
    x = torch.randn(96, 160).bfloat16()
    sides = (32 if rowwise else 1), (32 if colwise else 1)
    results = OPS.mxfp8_quantize(x.to(device), rowwise, colwise, *sides, "e4m3", mode, backend)
    assert [t.dtype for t in results] == [torch.float8_e4m3fn] * 2 + [torch.float8_e8m0fnu] * 2
    by_row, by_col = moe_mx.quantize(x, rounding=mode), moe_mx.quantize(x.T, rounding=mode)
    expected = by_row.data, by_col.data.T, by_row.scales, by_col.scales
    strides = (160, 1), (1, 96), (5, 1), (1, 160)
    for actual, right, stride, wanted in zip(results, expected, strides, (rowwise, colwise) * 2, strict=True):
        assert (actual.stride() == stride and torch.equal(*raw(actual, right))) if wanted else actual.shape == (0,)


@backends
def test_mxfp8_quantize_3d(device, backend):
    x = torch.randn(3, 64, 96)
    data, scales = OPS.mxfp8_quantize_3d(x.to(device), 32, "e4m3", "rceil", backend)
    assert (data.stride(), scales.shape, scales.is_contiguous()) == ((64 * 96, 1, 64), (3, 2, 96), True)
    expected = moe_mx.quantize(x.mT)
    assert_same(raw(data, scales), raw(expected.data.mT, expected.scales.mT))


@backends
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_mx_block_rearrange_2d_M_groups(device, backend, dtype):
    many = {"scales": torch.randint(255, (300, 3)).byte(), "offsets": torch.arange(3, 301, 3).int()}
    many["blocked"] = moe_mx.to_blocked(many["scales"], many["offsets"])
    for case in [*golden("blocked_m_groups"), many]:
        scales, offs = case["scales"].to(device).view(dtype), case["offsets"].to(device)
        blocked = OPS.mx_block_rearrange_2d_M_groups(scales, offs, 4, backend)
        assert blocked.dtype == dtype and torch.equal(*raw(blocked, case["blocked"]))


X, BYTES, OFFS = torch.randn(64, 96), torch.ones(40, 5).byte(), torch.tensor([7, 40]).int()


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (OPS.mxfp8_quantize, (X, True, True, 32, 32, "e4m3", "rceil")),
        (OPS.mxfp8_quantize, (X, False, True, 1, 32, "e5m2", "floor")),
        (OPS.mxfp8_quantize_3d, (X.view(2, 32, 96), 32, "e4m3", "rceil")),
        (OPS.mx_block_rearrange_2d_M_groups, (BYTES, OFFS, 4)),
    ],
)
def test_fake_kernels_and_compilation(op, args):
    # opcheck's other tests compare values, which torch cannot do in e8m0.
    torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor", "test_autograd_registration"))

    def call(*args):
        results = op(*args)
        return raw(*results) if isinstance(results, tuple) else raw(results)

    torch.compiler.reset()
    assert_same(torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")(*args), call(*args))


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (OPS.mxfp8_quantize, (X, False, False, 1, 1, "e4m3", "rceil"), "at least one"),
        (OPS.mxfp8_quantize, (X, True, False, 1, 32, "e4m3", "rceil"), "scale_dim_x is 1"),
        (OPS.mxfp8_quantize, (X, False, True, 1, 32, "e2m1", "rceil"), "fp8_format"),
        (OPS.mxfp8_quantize, (X, False, True, 1, 32, "e4m3", "even"), "scaling_mode"),
        (OPS.mxfp8_quantize_3d, (X, 32, "e4m3", "rceil"), "input has shape"),
        (OPS.mx_block_rearrange_2d_M_groups, (BYTES, OFFS, 3), "chunks_per_tb"),
        (OPS.mx_block_rearrange_2d_M_groups, (BYTES, OFFS + 1, 4), r"offs\[1\] is 41"),
    ],
)
def test_bad_arguments_are_named(op, args, message):
    with pytest.raises(ValueError, match=message):
        op(*args)
