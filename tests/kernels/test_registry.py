"""The first-use check, and what happens when a kernel cannot run."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import moe_mx
from moe_mx.kernels import aten, ops, problems, registry, selfcheck
from moe_mx.kernels.reference.layout import from_tiles
from moe_mx.kernels.reference.quantize import dequantize, quantize
from moe_mx.kernels.triton import runtime
from tests.kernels.sandbox import sandbox  # noqa: F401


def used():
    return [choice.kernel.name for choice in moe_mx.kernels_used(reset=True)]


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught]


def test_an_unproven_kernel_is_checked_once_and_leaves_no_trace():
    shapes = []

    @registry.register("quantize", "new", 50, proven=("sm_90",), formats=("e4m3",))
    def good(x, *args):
        shapes.append(x.shape)
        return quantize(x, *args)

    x, state = torch.randn(3, 40), torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        assert not warnings_of(lambda: [moe_mx.quantize(x, rounding=r) for r in ("rceil", "rfloor", "rceil")])
    assert shapes == [problems.quantize()["x"].shape] + [(1, 3, 40)] * 3
    assert used() == ["new.good"] * 2 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(lambda x, *args: quantize(x * 2, *args), "different values"), (lambda *args: 1 / 0, "division by zero")],
)
def test_a_kernel_that_fails_its_check_is_passed_over_with_one_warning(bad, cause):
    registry.register("quantize", "new", 50, name="new.bad", proven=())(bad)
    x, results = torch.randn(3, 40), []
    (warning,) = warnings_of(lambda: results.extend(moe_mx.quantize(x, rounding=r) for r in ("rceil", "floor")))
    assert "new.bad failed its check" in warning and cause in warning
    assert set(used()) == {"torch.quantize"}
    assert torch.equal(results[0].dequantize(), moe_mx.quantize(x, backend="torch").dequantize())


def test_triton_is_checked_on_every_card_but_hopper():
    for kernel in registry.kernels():
        if kernel.backend in ("triton", "aten"):
            assert set(kernel.proven) & set(kernel.archs) <= {"sm_90", "cpu"}


def test_an_unwritable_triton_cache_falls_back_with_one_warning(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from tests.kernels.offline import compiling_for

    (tmp_path / "cache").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(runtime, "_breakage", None)
    for module in (ops, selfcheck):
        monkeypatch.setattr(module, "arch_of", lambda device: "sm_86")
    with compiling_for("sm_86"):
        (warning,) = warnings_of(lambda: moe_mx.quantize(torch.randn(3, 40)).dequantize())
        assert "TRITON_CACHE_DIR" in warning and used() == ["torch.quantize", "torch.dequantize"]
        with pytest.raises(moe_mx.KernelUnavailable, match="TRITON_CACHE_DIR"):
            moe_mx.quantize(torch.randn(3, 40), backend="triton")


def test_the_library_works_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, moe_mx
from moe_mx.kernels import registry
moe_mx.quantize(torch.ones(2, 32))
print(registry.choose(registry.Request("quantize", "sm_80", formats=("e4m3",))))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "not triton.quantize: Triton is not installed" in done.stdout, done.stderr


def test_torch_s_grouped_kernel_gets_the_layout_it_documents(monkeypatch):
    """It runs on sm_100 alone, so its shape checks and an emulation of its scale layout stand in for it."""
    real = torch._scaled_grouped_mm

    def unblocked(scales, rows, cols):
        tiles = scales.view(torch.uint8).flatten()[: -(-rows // 128) * 128 * cols].view(1, -1, cols // 4, 512)
        return from_tiles(tiles)[0, :rows]

    def emulate(x, w, x_scales, w_scales, offs, out_dtype):
        real(*(t.to("meta") for t in (x, w, x_scales, w_scales, offs)), out_dtype=out_dtype)
        y, start, cols = torch.full((len(x), w.shape[2]), torch.nan, dtype=out_dtype), 0, x.shape[1] // 32
        for e, end in enumerate(offs.tolist()):
            if end > start:
                a = dequantize(x[start:end].view(torch.uint8), unblocked(x_scales, end - start, cols))
                y[start:end] = a @ dequantize(w[e].T.view(torch.uint8), unblocked(w_scales[e], w.shape[2], cols)).T
            x_scales, start = x_scales[-(-(end - start) // 128) * 128 :], end
        return y

    monkeypatch.setattr(moe_mx.torch_internals, "scaled_grouped_mm", emulate)
    monkeypatch.setattr(aten, "fill_tail", lambda y, groups: y[int(groups.starts[-1]) :].fill_(0))  # Triton's
    args = problems.grouped_gemm(problems.STRICT)
    registry.register("grouped_gemm", "new", 1)(aten.scaled_grouped_mm)
    selfcheck.compare(registry._kernels["new.scaled_grouped_mm"], args, torch.device("cpu"))
