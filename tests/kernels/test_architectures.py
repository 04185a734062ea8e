"""Compiles the Triton kernels for cards that are not here, and reads what the compiler made."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from moe_mx.kernels import ops, problems, registry, selfcheck
from moe_mx.kernels.triton import gemm
from moe_mx.kernels.triton.runtime import INTERPRETED
from tests.recipes.runs import python

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

from tests.kernels.offline import compiling_for  # noqa: E402

OLD_TRITON = triton.__version__.startswith(("3.6", "3.7"))
BF16_MMA = r"mma\.sync\.aligned\.m16n8k16\S*\.f32\.bf16\.bf16"
INSTRUCTIONS = {
    ("sm_80", "STRICT"): BF16_MMA,
    ("sm_89", "STRICT"): BF16_MMA,
    ("sm_89", "SHARED"): r"mma\.sync\.aligned\.m16n8k32\S*\.f32\.e4m3\.e4m3",
    ("sm_90", "STRICT"): r"wgmma\.mma_async\S*\.f32\.bf16\.bf16",
    ("sm_90", "SHARED"): r"wgmma\.mma_async\S*\.f32\.e4m3\.e4m3",
    ("sm_100", "STRICT"): r"tcgen05\.mma\S*\.kind::mxf8f6f4\.block_scale",
    ("sm_103", "STRICT"): r"tcgen05\.mma\S*\.kind::mxf8f6f4\.block_scale",
    ("sm_120", "STRICT"): r"mma\.sync\S*\.kind::mxf8f6f4\.block_scale\S*\.e4m3\.e4m3",
    ("gfx950", "STRICT"): r"v_mfma_scale_f32_\w+_f8f6f4",
}
WIDE_LOADS = r"cp\.async\.(cg|bulk\.tensor)|(global|buffer)_load\w*_dwordx4"
SHARED_MEMORY_KIB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_103": 227, "sm_120": 99, "gfx950": 160}


def compile_choice(op, args, arch, stage=None):
    """Compiles what backend="triton" would run, and returns its last program."""
    kernel = registry.choose(selfcheck.request_for(op, args, arch)._replace(backend="triton")).kernel
    with compiling_for(arch) as compiled:
        kernel.run(**args)
    assert all(program.metadata.shared <= SHARED_MEMORY_KIB[arch] * 1024 for program in compiled)
    return compiled[-1].asm[stage or ("amdgcn" if "gfx" in arch else "ptx")]


@pytest.mark.parametrize("op", ["grouped_gemm", "grouped_wgrad"])
@pytest.mark.parametrize(("arch", "scales"), INSTRUCTIONS)
def test_products_use_the_tensor_cores(op, arch, scales):
    assembly = compile_choice(op, getattr(problems, op)(getattr(problems, scales)), arch)
    assert re.search(INSTRUCTIONS[arch, scales], assembly)
    assert re.search(WIDE_LOADS, assembly)


def main_loop(op, arch):
    """The program in Triton's GPU dialect, and the lines of its loop over the depth."""
    program = compile_choice(op, getattr(problems, op)(problems.STRICT), arch, "ttgir")
    return program, re.search(r"scf\.for.*?scf\.yield", program, re.DOTALL)[0]


@pytest.mark.parametrize("op", ["grouped_gemm", "grouped_wgrad"])
@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
def test_tcgen05_takes_its_scales_from_shared_memory_and_runs_ahead(op, arch):
    assert "tcgen05.cp" in compile_choice(op, getattr(problems, op)(problems.STRICT), arch)
    program, loop = main_loop(op, arch)
    assert loop.count("tmem_copy") == 2 and "local_load" not in loop
    assert "memdesc<4x256x128xf8E4M3FN" in program
    own_barrier = re.search(r"tc_gen5_mma_scaled .* (%[\w.]+)\[%\w+\] \{is_async", loop)[1]
    assert f"wait_barrier {own_barrier}," not in loop


@pytest.mark.parametrize("op", ["grouped_gemm", "grouped_wgrad"])
def test_sm_120_loads_operands_and_scales_a_step_ahead(op):
    program, loop = main_loop(op, "sm_120")
    assert "memdesc<2x128x128xf8E4M3FN" in program and "memdesc<2x1x2x256xi8" in program
    assert "tt.load" not in loop


def test_sm_121_multiplies_with_block_scales_or_says_why_not(monkeypatch):
    args = problems.grouped_gemm(problems.STRICT)
    if not OLD_TRITON:
        monkeypatch.setitem(SHARED_MEMORY_KIB, "sm_121", 99)
        assert re.search(INSTRUCTIONS["sm_120", "STRICT"], compile_choice("grouped_gemm", args, "sm_121"))
    monkeypatch.setattr(triton, "__version__", "3.7.0")
    with pytest.raises(registry.KernelUnavailable, match=r"Triton before 3\.8 has no block-scaled product"):
        compile_choice("grouped_gemm", args, "sm_121")


IN_THE_INTERPRETER = """
import dataclasses, torch
from moe_mx.kernels import ops, problems, registry, selfcheck
from moe_mx.kernels.triton import gemm, runtime

for arch in ("sm_100", "gfx950"):  # wide tiles through TMA, and narrow ones without it
    gemm.arch_of = runtime.arch_of = lambda device: arch
    for op in ("grouped_gemm", "grouped_wgrad"):
        name = f"triton.{op}_block_scaled"
        registry._kernels[name] = dataclasses.replace(registry._kernels[name], archs=None)
        selfcheck.compare(registry._kernels[name], getattr(problems, op)(problems.STRICT), torch.device("cpu"))

for sizes, rows in (((3, 4), 7), ((3, 4), 4000), ((4, -1), 9)):
    out = torch.ones(rows, 144, dtype=torch.bfloat16)
    gemm.fill_tail(out, ops.plan_groups(torch.tensor(sizes).cumsum(0).int(), rows, "torch"))
    assert out.isnan().all() if min(sizes) < 0 else out[:7].eq(1).all() and out[7:].eq(0).all()
"""


@pytest.mark.skipif(OLD_TRITON, reason="its interpreter has no block-scaled product")
def test_the_programs_of_blackwell_are_right_in_the_interpreter():
    python("-c", IN_THE_INTERPRETER, TRITON_INTERPRET="1")


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
def test_torch_s_grouped_kernel_serves_only_what_it_can(arch):
    def chosen(sizes):
        args = problems.grouped_gemm(problems.STRICT, (1,), depth=32, cols=16)
        args["groups"] = ops.plan_groups(torch.tensor(sizes).cumsum(0).int(), sum(sizes), "torch")
        return registry.choose(selfcheck.request_for("grouped_gemm", args, arch)).kernel, args

    assert chosen([1] * 1025)[0].name == chosen([1, 0])[0].name == "triton.grouped_gemm_block_scaled"
    kernel, args = chosen([1] * 1024)
    assert kernel.name == "aten.scaled_grouped_mm"
    with compiling_for(arch) as compiled:
        gemm.fill_tail(args["out"], args["groups"])
    assert "st.global" in compiled[0].asm["ptx"]


def test_the_first_use_check_of_torch_s_grouped_kernel_has_groups_of_a_training_run(monkeypatch):
    def wrong_on_large_groups(kernel, args, device):
        if args["groups"].rows > 1024 * args["groups"].num_groups:
            raise selfcheck.Mismatch("other values")

    monkeypatch.setattr(selfcheck, "compare", wrong_on_large_groups)
    monkeypatch.setattr(selfcheck, "arch_of", lambda device: "sm_100")
    (kernel,) = (kernel for kernel in registry.kernels("grouped_gemm") if kernel.backend == "aten")
    assert selfcheck.fault_of(kernel, torch.device("cpu")).endswith("on sm_100: other values")


@pytest.mark.parametrize("arch", SHARED_MEMORY_KIB)
def test_the_quantizer_converts_in_hardware_where_that_rounds_once(arch):
    assembly = compile_choice("quantize_tokens", problems.quantize_tokens(), arch)
    assert ("cvt.rn.satfinite.e4m3x2.f32" in assembly) == (arch in ("sm_90", "sm_100", "sm_103", "sm_120"))


def test_the_epilogue_example_compiles_and_a_wrong_format_does_not():
    program = runpy.run_path(Path(__file__).parents[2] / "scripts" / "examples" / "epilogue.py")["_relu_squared"]
    args = torch.float32, torch.uint8, torch.uint8, 256, 256
    with compiling_for("sm_90"):
        assert "e5m2x2" in program.warmup(*args, "e5m2", grid=(1,)).asm["ptx"]
        with pytest.raises(triton.CompilationError) as failure:
            program.warmup(*args, "e3m2", grid=(1,))
    assert "format must be" in str(failure.value.__cause__)
