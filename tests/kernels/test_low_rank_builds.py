"""Compiles the low-rank products and the kernels for published weights for cards that are not here."""

import re

import pytest
import torch

from moe_mx.kernels import problems, registry, selfcheck
from moe_mx.kernels.operands import Region
from moe_mx.kernels.triton.runtime import INTERPRETED

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

from tests.kernels.offline import compiling_for  # noqa: E402

LEAST_SHARED_MEMORY = 99 * 1024


def assembly(op, args, arch):
    kernel = registry.choose(selfcheck.request_for(op, args, arch)._replace(backend="triton")).kernel
    with compiling_for(arch) as compiled:
        kernel.run(**args | ({"backend": "triton"} if op == "weights_gemm" else {}))
    assert compiled[-1].metadata.shared <= LEAST_SHARED_MEMORY
    return compiled[-1].asm["ptx"]


@pytest.mark.parametrize("op", ["to_rank", "from_rank", "rank_wgrad"])
@pytest.mark.parametrize(("arch", "region", "rank"), [("sm_90", Region.ROW, 8), ("sm_80", Region.BLOCK, 64)])
def test_low_rank_products_use_the_tensor_cores(op, arch, region, rank):
    assert re.search(r"mma\S*\.f32\.bf16\.bf16", assembly(op, getattr(problems, op)(region=region, rank=rank), arch))


@pytest.mark.parametrize(
    ("arch", "regions", "element"), [("sm_90", problems.SHARED, "e4m3"), ("sm_120", problems.STRICT, "bf16")]
)
def test_float_scales_use_the_tensor_cores(arch, regions, element):
    args = problems.weights_gemm(scales=torch.float32, transposed=True, regions=regions)
    assert re.search(rf"mma\S*\.f32\.{element}\.{element}", assembly("weights_gemm", args, arch))


def test_widening_converts_in_hardware():
    assert "cvt.rn.satfinite.e4m3x2.f32" in assembly("widen", problems.widen(), "sm_90")
