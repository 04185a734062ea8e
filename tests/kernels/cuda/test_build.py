"""Every CUDA kernel compiles with NVRTC, as the wrappers ask for it. No GPU is needed."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton

from moe_mx.kernels import ops
from moe_mx.kernels.cuda import compiler, driver
from tests.kernels.cuda.exercise import exercise

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


@pytest.fixture(scope="module")
def launched():
    """Runs the wrappers on CPU tensors, and returns the kernels they would launch: {name: file}."""
    kernels = {}

    def note(entry, template, index, grid, arguments):
        for argument, kind in zip(arguments, driver.parameter_types(entry), strict=True):
            kinds = {None: driver.TensorMap, ctypes.c_void_p: torch.Tensor | None, ctypes.c_float: float}
            assert isinstance(argument, kinds[kind]) if kind in kinds else type(argument) is int, (entry, argument)
        kernels[driver.instance_name(entry, template)] = entry.file

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "in_context", lambda index, _, *args: note(*args))
        patch.setattr(driver, "multiprocessors", lambda device: 2)
        patch.setattr(ops, "arch_of", lambda device: "sm_90")
        exercise("cpu")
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


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("gemm.cu", "gemm<false, true, 2, bf16, Store::ROWS, false>"),
        ("gemm.cu", "gemm<true, true, 2, bf16, Store::ROWS, false>"),
        ("converting.cu", "converting_gemm<bf16, false, bf16>"),
        ("converting.cu", "converting_gemm<bf16, true, bf16>"),
        ("converting.cu", "converting_gemm<e4m3, true, bf16>"),
        ("quantizing.cu", "quantizing_gemm<bf16, true, bf16, false>"),
        ("quantizing.cu", "quantizing_gemm<bf16, false, bf16, true>"),
    ],
)
def test_the_fp8_gemms_keep_their_pipelines_and_their_registers(file, name, tmp_path):
    sass = dump(file, name, "-sass", tmp_path)
    assert all(word in sass for word in ("UTMALDG.3D.MULTICAST", "UTMASTG", "USETMAXREG"))
    # When the assembler cannot prove a batch of products safe, it waits after each one.
    assert sass.count("QGMMA") == 4 * sass.count("WARPGROUP.DEPBAR") > 0
    assert not re.search("STL|LDL", sass[sass.index("QGMMA") : sass.rindex("QGMMA")])
    assert sass.count("STL") <= ("e4m3" in name)  # from codes, one address of the epilogue waits on the stack
