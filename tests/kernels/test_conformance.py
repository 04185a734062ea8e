"""Every registered kernel against the reference. A new kernel is picked up from the registry."""

import dataclasses
import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_mx.kernels import ops, registry, selfcheck
from moe_mx.kernels.triton import gemm, runtime
from moe_mx.kernels.triton.runtime import INTERPRETED
from tests.kernels.cases import CASES

ROOT = Path(__file__).parents[2]


@functools.cache
def request_of(op, case):
    return selfcheck.request_for(op, CASES[op][case](), "cpu")


def runs():
    for kernel in registry.kernels():
        for device, arch, marks in [("cpu", "cpu", ()), ("cuda", "sm_90", pytest.mark.gpu)]:
            is_reference = (kernel.backend, device) == ("torch", "cpu")
            if not is_reference and (kernel.archs is None or arch in kernel.archs):
                for case in CASES[kernel.op]:
                    # The interpreter is slow, and expanding to bf16 treats shared scales like any others.
                    repeat = device == "cpu" and kernel.name.endswith("_bf16") and case.startswith("shared")
                    if not repeat and not kernel.misfit(request_of(kernel.op, case)._replace(arch=arch)):
                        yield pytest.param(kernel, case, device, id=f"{device}-{kernel.name}-{case}", marks=marks)


def dirty(device):
    """Leaves NaN in the memory that the next outputs will get."""
    if device == "cuda":
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in [1 << 19] * 16 + [1 << 25]]
        del blocks


@pytest.mark.parametrize(("kernel", "case", "device"), list(runs()))
def test_kernel_matches_the_reference(kernel, case, device):
    dirty(device)
    selfcheck.compare(kernel, CASES[kernel.op][case](), torch.device(device))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["grouped_gemm", "grouped_wgrad"])
def test_the_block_scaled_source_is_right_on_hopper(op, monkeypatch):
    """Triton emulates block scales there. It mishandles scale bytes 0 and 255 when it does, so those stay out."""
    name = f"triton.{op}_block_scaled"
    kernel = dataclasses.replace(registry._kernels[name], archs=None)
    monkeypatch.setitem(registry._kernels, name, kernel)
    for case in ("sample 1", "strict ragged", "strict bad offsets"):
        selfcheck.compare(kernel, CASES[op][case](), torch.device("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["grouped_gemm", "grouped_wgrad"])
@pytest.mark.parametrize(("arch", "method"), [("sm_80", "bf16"), ("sm_89", "fp8")])
def test_the_loads_and_tilings_of_cards_without_tma_are_right_on_hopper(op, arch, method, monkeypatch):
    for module in (runtime, gemm):
        monkeypatch.setattr(module, "arch_of", lambda device: arch)
    for case in ("shared ragged", "shared extreme scales"):
        selfcheck.compare(registry._kernels[f"triton.{op}_{method}"], CASES[op][case](), torch.device("cuda"))


def test_every_operation_has_cases_and_a_reference():
    operations = {name for name, f in inspect.getmembers(ops, inspect.isfunction) if f.__module__ == ops.__name__}
    operations = {name for name in operations if not name.startswith("_")}
    assert operations == set(CASES) == {kernel.op for kernel in registry.kernels() if kernel.backend == "torch"}


def test_every_kernel_has_a_sample_for_its_first_use_check():
    for kernel in registry.kernels():
        arch, samples = next(iter(kernel.archs or ["cpu"])), [c for c in CASES[kernel.op] if c.startswith("sample")]
        assert any(not kernel.misfit(request_of(kernel.op, case)._replace(arch=arch)) for case in samples), kernel.name


def spoil(value):
    """Zeroes the first 16 x 16 patch of the first tensor in a result."""
    while isinstance(value, tuple):
        value = value[0]
    value[(0,) * (value.ndim - 2) + (slice(16),) * min(value.ndim, 2)] = 0


@pytest.mark.parametrize("op", CASES)
def test_a_kernel_with_one_wrong_patch_fails(op, monkeypatch):
    reference = registry._kernels[f"torch.{op}"]
    names = list(inspect.signature(reference.run).parameters)

    def run(*args):
        args = [("torch" if name == "backend" else arg) for name, arg in zip(names, args, strict=False)]
        result = reference.run(*args)
        spoil(args[names.index("out")] if "out" in names else result)
        return result

    kernel = registry.Kernel(f"spoilt.{op}", op, "spoilt", run, 1)
    monkeypatch.setitem(registry._kernels, kernel.name, kernel)
    with pytest.raises(selfcheck.Mismatch):
        selfcheck.compare(kernel, CASES[op]["sample 0"](), torch.device("cpu"))


@pytest.mark.skipif(INTERPRETED, reason="this is the process it starts")
def test_triton_kernels_pass_in_the_interpreter():
    """Triton reads TRITON_INTERPRET when it is imported, so these need a process of their own."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", "-k", "cpu-triton"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [*command, "tests/kernels", "tests/optim/test_adafactor.py"], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
