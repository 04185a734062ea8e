"""Compares moe_mx with an installed torchao, and pins each difference that docs/torchao.md names."""

import pytest
import torch

import moe_mx
from tests import oracle
from tests.helpers import assert_close, error, problem, run

pytest.importorskip("torchao")

from torchao.prototype.moe_training import _to_mxfp8_then_scaled_grouped_mm
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.quantization.quantize_.common import KernelPreference

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}
roundings = pytest.mark.parametrize("rounding", ["rceil", "floor"])


def both(x, format="e4m3", rounding="rceil"):
    scales, data = to_mx(x, DTYPES[format], 32, ScaleCalculationMode(rounding))
    return moe_mx.quantize(x, -1, format, rounding), moe_mx.MXTensor(data, scales, format=format)


def emulated(x, w, offs, config):
    return _to_mxfp8_then_scaled_grouped_mm(
        x,
        w,
        offs,
        kernel_preference=KernelPreference.EMULATED,
        wgrad_with_hp=config.wgrad == "high",
        scale_calculation_mode=ScaleCalculationMode(config.rounding),
    )


@roundings
@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_to_mx_gives_the_same_bytes(rounding, format, dtype):
    ours, theirs = both((torch.randn(64, 256) * (8 * torch.randn(64, 1)).exp2()).to(dtype), format, rounding)
    assert torch.equal(ours.scales.view(torch.uint8), theirs.scales.view(torch.uint8))
    assert torch.equal(ours.data.view(torch.uint8), theirs.data.view(torch.uint8))


@roundings
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
def test_the_emulated_grouped_gemm_agrees_forward_and_backward(rounding, wgrad):
    x, w, dy, offs = problem([64, 160, 32], 256, 128, "cpu")
    inputs, config = (x, w.mT.contiguous().mT, dy, offs), moe_mx.Config("strict", rounding, wgrad)
    for name, ours, theirs in zip(("y", "dx", "dw"), run(*inputs, config), run(*inputs, config, emulated), strict=True):
        for e, rows in enumerate(oracle.spans(offs)):
            part = e if name == "dw" else rows
            assert_close(ours[part], theirs[part], 1e-3, f"{name} of expert {e}")


def test_difference_scale_byte_0_keeps_its_values():
    x = torch.full((1, 32), 2.0**-125)
    ours, theirs = both(x)
    assert torch.equal(ours.dequantize(), x) and not torch.equal(theirs.dequantize(), x)


def test_difference_rceil_is_exact_just_above_a_boundary():
    ours, theirs = both(torch.full((1, 32), 448.0 * 2**20).nextafter(torch.tensor(torch.inf)))
    assert (ours.scales.view(torch.uint8).item(), theirs.scales.view(torch.uint8).item()) == (148, 147)


@roundings
def test_difference_inf_makes_its_block_nan(rounding):
    x = torch.ones(1, 32)
    x[0, 0] = torch.inf
    ours, theirs = both(x, rounding=rounding)
    assert ours.dequantize().isnan().all() and not theirs.dequantize().isnan().all()


def test_shared_scales_agree_too_where_no_region_has_an_outlier():
    x, w, dy, offs = problem([64, 160, 32], 256, 128, "cpu")
    inputs, config = (x, w.mT.contiguous().mT, dy, offs), moe_mx.Config("shared")
    for ours, theirs in zip(run(*inputs, config), run(*inputs, config, emulated), strict=True):
        assert error(ours, theirs) < 1e-3
