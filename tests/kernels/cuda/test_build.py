"""Every CUDA kernel compiles with NVRTC, as the wrappers ask for it. No GPU is needed."""

import re
import subprocess
from pathlib import Path
from struct import calcsize

import pytest
import torch
import triton

from moe_mx.kernels import ops
from moe_mx.kernels.cuda.runtime import arguments, compiler, driver
from tests.kernels.cuda.exercise import exercise

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


@pytest.fixture(scope="module")
def launched():
    """Runs the wrappers on CPU tensors, and returns the kernels they would launch: {name: file}."""
    kernels = {}

    def note(entry, template, index, grid, fields):
        layout = arguments.layout_of(entry.file, entry.function)
        kinds = {arguments.MAP: driver.TensorMap, arguments.POINTER: torch.Tensor | None, "f": float}
        for leaf, value in zip(layout.leaves, layout.flatten(fields), strict=True):
            is_absent = "." in leaf.path and fields[leaf.path.partition(".")[0]] is None
            assert is_absent or isinstance(value, kinds.get(leaf.code, int)), (entry, leaf)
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


@pytest.mark.parametrize("file", [file for file in compiler.sources() if file.endswith(".cu")])
def test_structs_are_packed_as_the_compiler_lays_them_out(file, monkeypatch):
    text = compiler.sources()[file].decode()
    checks = [f'#include "{file}"', "__global__ void probe() {}"]
    for function, kind in re.findall(r"\nvoid (\w+)\(const __grid_constant__ (.*) args\)", text):
        layout, kind = arguments.layout_of(file, function), re.sub(r"\w+(?=[,>])", "float", kind)
        checks.append(f"using {function}_t = {kind}; static_assert(sizeof({function}_t) == {layout.packer.size});")
        for path, code, offset in layout.leaves:
            field = f"(({function}_t*)0)->{path}"
            checks.append(f"static_assert(__INTADDR__(&{field}) == {offset} && sizeof({field}) == {calcsize(code)});")
    assert len(checks) > 4
    sources = compiler.sources() | {"probe.cu": "\n".join(checks).encode()}
    monkeypatch.setattr(compiler, "sources", lambda: sources)
    compiler.build("probe.cu", "probe")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(x=None, groups=None, out=None, width=1), r"missing: \['strides'\], unknown: \[\]"),
        (dict(x=None, strides=(1, 1), groups=None, out=None, width=1, rows=1), r"unknown: \['rows'\]"),
        (dict(x=None, strides=(1,), groups=None, out=None, width=1), r"GroupSumsArgs.strides has 1 values"),
    ],
)
def test_a_struct_takes_all_of_its_fields_and_no_other(fields, message):
    with pytest.raises(TypeError, match=message):
        arguments.layout_of("layer/groups.cu", "group_sums").flatten(fields)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("gemm/gemm.cu", "gemm<false, true, 2, bf16, Store::ROWS, false>"),
        ("gemm/gemm.cu", "gemm<true, true, 2, bf16, Store::ROWS, false>"),
        ("gemm/converting.cu", "converting_gemm<bf16, false, bf16>"),
        ("gemm/converting.cu", "converting_gemm<bf16, true, bf16>"),
        ("gemm/converting.cu", "converting_gemm<e4m3, true, bf16>"),
        ("gemm/converting.cu", "converting_gemm<e2m1, false, bf16>"),
        ("gemm/converting.cu", "converting_gemm<e2m1, true, bf16>"),
        ("gemm/panel.cu", "panel_gemm<bf16, true, bf16, false>"),
        ("gemm/panel.cu", "panel_gemm<bf16, false, bf16, true>"),
    ],
)
def test_the_fp8_gemms_keep_their_pipelines_and_their_registers(file, name, tmp_path):
    sass = dump(file, name, "-sass", tmp_path)
    assert all(word in sass for word in ("UTMALDG.3D.MULTICAST", "UTMASTG", "USETMAXREG"))
    # When the assembler cannot prove a batch of products safe, it waits after each one.
    assert sass.count("QGMMA") == 4 * sass.count("WARPGROUP.DEPBAR") > 0
    assert not re.search("STL|LDL", sass[sass.index("QGMMA") : sass.rindex("QGMMA")])
    assert sass.count("STL") <= bool(
        re.search("e4m3|e2m1, true", name)
    )  # from codes, one address of the epilogue waits on the stack
