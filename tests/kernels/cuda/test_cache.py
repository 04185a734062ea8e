"""A hostile machine: a kernel cache that is shared, damaged or unwritable, and no NVRTC."""

import errno
import subprocess
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import moe_mx
from moe_mx import KernelUnavailable
from moe_mx.kernels import ops, registry
from moe_mx.kernels.cuda.runtime import cache, compiler, driver


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_MX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(registry, "_warned", set())


def never():
    raise AssertionError("built again")


def test_eight_writers_at_once_leave_one_whole_entry():
    contents = bytes(range(256)) * 4096
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cache.fetch("kernel", lambda: contents), range(32))) == {contents}
    assert len(list(cache.folder().iterdir())) == 1 and cache.fetch("kernel", never) == contents


def test_a_changed_source_is_compiled_again(monkeypatch):
    compiler.build("quantize/blocked.cu", "to_blocked")
    changed = compiler.sources() | {"common/types.cuh": b"#error changed"}
    monkeypatch.setattr(compiler, "sources", lambda: changed)
    with pytest.raises(KernelUnavailable, match="#error directive: changed"):
        compiler.build("quantize/blocked.cu", "to_blocked")


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_damaged_entries_are_built_again_with_one_warning(damage):
    for name in "ab":
        cache.fetch(name, lambda: b"good")
    for path in cache.folder().iterdir():
        path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="damaged") as caught:
        assert [cache.fetch(name, lambda: b"again") for name in "ab"] == [b"again"] * 2
    assert len(caught) == 1 and cache.fetch("a", never) == b"again"


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_an_unwritable_cache_costs_one_warning(code, monkeypatch):
    def fail(path, contents):
        path.touch()
        raise OSError(code, errno.errorcode[code])

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.warns(RuntimeWarning, match=f"{errno.errorcode[code]}.*MOE_MX_CACHE") as caught:
        assert [cache.fetch(name, lambda: b"good") for name in "ab"] == [b"good"] * 2
    assert len(caught) == 1 and not list(cache.folder().iterdir())


def test_a_file_in_the_caches_place(tmp_path):
    (tmp_path / "cache").write_text("mine")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        assert cache.fetch("a", lambda: b"good") == b"good"
    assert (tmp_path / "cache").read_text() == "mine"


@pytest.mark.parametrize("step", ["cuModuleLoadData", "cuModuleGetFunction"])
@pytest.mark.parametrize("code", ["INVALID_IMAGE", "INVALID_SOURCE", "NO_BINARY_FOR_GPU"])
def test_another_back_end_takes_over_from_an_image_that_the_driver_refuses(step, code, monkeypatch):
    codes = driver.api().CUresult
    calls = {
        "cuModuleLoadData": lambda cubin: (codes.CUDA_SUCCESS, 1),
        step: lambda *args: (getattr(codes, f"CUDA_ERROR_{code}"), 0),
    }
    x = torch.arange(8, dtype=torch.uint8).view(2, 4)
    expected = moe_mx.to_blocked(x)
    monkeypatch.setattr(driver, "api", lambda: types.SimpleNamespace(CUresult=codes, **calls))
    monkeypatch.setattr(driver, "in_context", lambda index, run, *args: run(*args))
    monkeypatch.setattr(ops, "arch_of", lambda device: "sm_90")
    monkeypatch.setattr(registry, "_kernels", {k.name: k for k in registry.kernels() if k.backend != "triton"})
    for name in ("_failures", "_choices", "_used"):
        monkeypatch.setattr(registry, name, {})
    with pytest.warns(RuntimeWarning, match=f"the driver refuses .*{code}"):
        assert torch.equal(moe_mx.to_blocked(x), expected) and expected.sum() == 28


WITHOUT_NVRTC = """
import sys, warnings, pytest, torch, moe_mx
import cuda.bindings
from tests.helpers import assert_matches_oracle, problem, run
vars(cuda.bindings).pop("nvrtc", None)
sys.modules["cuda.bindings.nvrtc"] = None
inputs, config = problem([100, 156], 256, 256, "cuda"), moe_mx.Config("shared")
with pytest.warns(RuntimeWarning, match="NVRTC did not load") as caught:
    assert_matches_oracle(run(*inputs, config), *inputs, config)
assert sum("moe_mx:" in str(warning.message) for warning in caught) == 1
assert {choice.kernel.backend for choice in moe_mx.kernels_used() if "glue" not in choice.kernel.tags} == {"triton"}
with pytest.raises(moe_mx.KernelUnavailable, match="NVRTC did not load"):
    run(*inputs, moe_mx.Config(backend="cuda"))
"""


@pytest.mark.gpu
def test_without_nvrtc_triton_takes_over_with_one_warning():
    subprocess.run([sys.executable, "-c", WITHOUT_NVRTC], check=True, cwd=Path(__file__).parents[3], timeout=200)


def test_importing_needs_no_gpu_library():
    code = "import sys; sys.modules.update(triton=None, cuda=None); import moe_mx; assert moe_mx.list_kernels()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3], timeout=200)
