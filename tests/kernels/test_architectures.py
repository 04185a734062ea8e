"""Compiles the Triton kernels for cards that are not here, and reads what the compiler made."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from moe_mx.kernels import problems, registry, selfcheck
from moe_mx.kernels.triton.runtime import INTERPRETED

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

from tests.kernels.offline import compiling_for  # noqa: E402

BF16_MMA = r"mma\.sync\.aligned\.m16n8k16\S*\.f32\.bf16\.bf16"
INSTRUCTIONS = {
    ("sm_80", "STRICT"): BF16_MMA,
    ("sm_89", "STRICT"): BF16_MMA,
    ("sm_89", "SHARED"): r"mma\.sync\.aligned\.m16n8k32\S*\.f32\.e4m3\.e4m3",
    ("sm_90", "STRICT"): r"wgmma\.mma_async\S*\.f32\.bf16\.bf16",
    ("sm_90", "SHARED"): r"wgmma\.mma_async\S*\.f32\.e4m3\.e4m3",
    ("sm_100", "STRICT"): r"tcgen05\.mma\S*\.kind::mxf8f6f4\.block_scale",
    ("sm_120", "STRICT"): r"mma\.sync\S*\.kind::mxf8f6f4\.block_scale\S*\.e4m3\.e4m3",
    ("gfx950", "STRICT"): r"v_mfma_scale_f32_\w+_f8f6f4",
}
WIDE_LOADS = r"cp\.async\.(cg|bulk\.tensor)|(global|buffer)_load\w*_dwordx4"
SHARED_MEMORY_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx950": 160}


def compile_choice(op, args, arch):
    """Compiles what backend="triton" would run, and returns its last program."""
    kernel = registry.choose(selfcheck.request_for(op, args, arch)._replace(backend="triton")).kernel
    with compiling_for(arch) as compiled:
        kernel.run(**args)
    assert all(program.metadata.shared <= SHARED_MEMORY_KIB[arch] * 1024 for program in compiled)
    return compiled[-1].asm["amdgcn" if "gfx" in arch else "ptx"]


@pytest.mark.parametrize("op", ["grouped_gemm", "grouped_wgrad"])
@pytest.mark.parametrize(("arch", "scales"), INSTRUCTIONS)
def test_products_use_the_tensor_cores(op, arch, scales):
    assembly = compile_choice(op, getattr(problems, op)(getattr(problems, scales)), arch)
    assert re.search(INSTRUCTIONS[arch, scales], assembly)
    assert re.search(WIDE_LOADS, assembly)


@pytest.mark.parametrize("arch", SHARED_MEMORY_KIB)
def test_the_quantizer_converts_in_hardware_where_that_rounds_once(arch):
    assembly = compile_choice("quantize_tokens", problems.quantize_tokens(), arch)
    assert ("cvt.rn.satfinite.e4m3x2.f32" in assembly) == (arch in ("sm_90", "sm_100", "sm_120"))


def test_the_epilogue_example_compiles_and_a_wrong_format_does_not():
    program = runpy.run_path(Path(__file__).parents[2] / "scripts" / "epilogue_example.py")["_relu_squared"]
    args = torch.float32, torch.uint8, torch.uint8, 256, 256
    with compiling_for("sm_90"):
        assert "e5m2x2" in program.warmup(*args, "e5m2", grid=(1,)).asm["ptx"]
        with pytest.raises(triton.CompilationError) as failure:
            program.warmup(*args, "e3m2", grid=(1,))
    assert "format must be" in str(failure.value.__cause__)
