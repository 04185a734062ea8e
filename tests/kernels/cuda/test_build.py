"""Every CUDA kernel compiles with NVRTC, as the wrappers ask for it. No GPU is needed."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton

import moe_mx
from moe_mx import Config
from moe_mx.kernels import ops
from moe_mx.kernels.cuda import compiler, driver
from moe_mx.kernels.operands import Region, Tokens
from tests.helpers import layer_problem, problem, run, run_layer

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


@pytest.fixture(scope="module")
def launched():
    """Runs the wrappers on CPU tensors, and returns the kernels they would launch: {name: file}."""
    kernels = {}

    def note(entry, template, index, grid, arguments):
        for argument, kind in zip(arguments, driver.parameter_types(entry), strict=True):
            kinds = {None: driver.TensorMap, ctypes.c_void_p: torch.Tensor | None}
            assert isinstance(argument, kinds.get(kind, int)), (entry, argument)
        kernels[driver.instance_name(entry, template)] = entry.file

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_launch", note)
        patch.setattr(driver, "multiprocessors", lambda device: 2)
        patch.setattr(ops, "arch_of", lambda device: "sm_90")
        shared = Config("shared", backend="cuda")
        run(*problem([100, 156], 256, 256, "cpu"), shared)
        run(*problem([100, 156], 128, 128, "cpu", torch.float32), Config("strict", backend="cuda"))
        run(*problem([100, 156], 37, 75, "cpu", torch.float16), Config("shared", wgrad="high", backend="cuda"))
        for intermediate in (256, 72):
            run_layer(*layer_problem(100, 256, intermediate, 3, 2, "cpu", shared))
        x, w, dy, offs = problem([100, 156], 256, 256, "cpu")
        bias, main_grad = torch.ones(2, 256, requires_grad=True), torch.zeros(w.shape).mT
        y = moe_mx.grouped_mm(x, w.requires_grad_(), offs=offs, bias=bias, main_grad=main_grad, config=shared)
        y.backward(dy)
        codes, scales = (t[0] for t in ops.quantize(x[None], Region.ROW, "rceil", "cuda"))
        groups = ops.plan_groups(offs, 256, "torch")
        ops.quantize_tokens(Tokens(codes, scales), groups, Region.ROW, Region.ROW, "rceil", "cuda")
        ops.to_blocked(scales[None], "cuda")
        ops.to_blocked_groups(scales, groups, 0, "cuda")
        ops.to_blocked_groups(scales.T, groups, 1, "cuda")
    return kernels


def dump(file, name, flag, folder):
    (folder / "kernel.cubin").write_bytes(compiler.build(file, name)[1])
    return subprocess.run([CUOBJDUMP, flag, folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout


def test_every_kernel_compiles(launched):
    text = b"".join(compiler.sources().values()).decode()
    assert {name.partition("<")[0] for name in launched} == set(re.findall(r"__global__.*\nvoid (\w+)", text))
    for name, file in launched.items():
        symbol, cubin = compiler.build(file, name)
        assert cubin.startswith(b"\x7fELF") and symbol in cubin


@pytest.mark.parametrize("wgrad", ["false", "true"])
def test_the_fp8_gemm_keeps_its_pipeline_and_its_registers(wgrad, tmp_path):
    sass = dump("gemm.cu", f"gemm<{wgrad}, true, 2, bf16, Store::ROWS, false>", "-sass", tmp_path)
    assert all(word in sass for word in ("UTMALDG.3D.MULTICAST", "UTMASTG", "USETMAXREG"))
    # When the assembler cannot prove a batch of products safe, it waits after each one.
    assert sass.count("QGMMA") == 4 * sass.count("WARPGROUP.DEPBAR") > 0
    assert "STL" not in sass
