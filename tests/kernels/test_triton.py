"""The Triton back end through the public API: on the GPU, and on the CPU when the interpreter's process runs these."""

import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import moe_mx
from moe_mx.kernels.triton.runtime import INTERPRETED
from tests.helpers import assert_close, assert_matches_oracle, golden, gpu, problem, run, scale_modes
from tests.kernels.golden import assert_golden_bytes

ROOT = Path(__file__).parents[2]
triton = pytest.mark.parametrize(("device", "backend"), [("cpu", "triton") if INTERPRETED else gpu("cuda", "triton")])


@triton
@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
@pytest.mark.parametrize("mode", ["floor", "rceil"])
def test_golden_bytes(device, backend, format, mode):
    cases = [case for case in golden("quantize") if (case["format"], case["mode"]) == (format, mode)]
    assert len(cases) == 17
    for case in cases:
        assert_golden_bytes(case, device, backend)


@triton
def test_golden_layouts(device, backend):
    for case in golden("blocked_2d", "blocked_3d", "blocked_m_groups"):
        offs = case["offsets"].to(device) if "offsets" in case else None
        assert torch.equal(moe_mx.to_blocked(case["scales"].to(device), offs, backend=backend).cpu(), case["blocked"])


@triton
@scale_modes
def test_a_training_step_runs_on_triton_alone(device, backend, scales):
    inputs, config = problem([130, 0, 7], 160, 80, device, spare_rows=3), moe_mx.Config(scales, backend=backend)
    moe_mx.kernels_used(reset=True)
    assert_matches_oracle(run(*inputs, config), *inputs, config)
    used = {choice.kernel.name for choice in moe_mx.kernels_used()}
    assert {name for name in used if not name.startswith("triton.")} == {"torch.weights_gemm"}  # glue over two others
    assert f"triton.grouped_wgrad_{'fp8' if scales == 'shared' else 'bf16'}" in used


@triton
@pytest.mark.parametrize(("of_x", "of_w"), [(-60, -72), (-112, -20), (70, 66), (120, 16)])
def test_shared_scales_are_exact_to_the_ends_of_the_stated_range(device, backend, of_x, of_w):
    """The largest magnitudes multiply to just under 2e-39, or to 8e41. They never meet, so the result is finite."""
    x, w = torch.zeros(16, 128, dtype=torch.float64), torch.zeros(1, 128, 32, dtype=torch.float64)
    x[:, 0], w[0, 1], x[:, 2], w[0, 2, ::2] = 3, 3, *[1 if of_x < 0 else 2.0**-8] * 2
    x, w, offs = x * 2.0**of_x, w * 2.0**of_w, torch.tensor([16], dtype=torch.int32, device=device)
    config = moe_mx.Config("shared", backend=backend)
    y = moe_mx.grouped_mm(x.float().to(device), w.float().to(device), offs=offs, config=config)
    assert torch.equal(y.cpu().double(), x @ w[0]) and y.any()


@triton
@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
def test_the_epilogue_example_writes_the_bytes_of_quantize(device, backend, format):
    relu_squared = runpy.run_path(ROOT / "scripts" / "examples" / "epilogue.py")["relu_squared"]
    x = torch.randn(70, 200, device=device)
    ours, expected = relu_squared(x, format), moe_mx.quantize(x.relu().square(), format=format, backend="torch")
    assert torch.equal(ours.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(ours.scales.view(torch.uint8), expected.scales.view(torch.uint8))


@pytest.mark.gpu
def test_a_fresh_thread_can_start_with_a_tma_kernel():
    a, b = (moe_mx.quantize(torch.randn(256, 256, device="cuda"), dim) for dim in (-1, -2))
    expected = moe_mx.scaled_mm(a, b, backend="triton")
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(moe_mx.scaled_mm, a, b, backend="triton").result(), expected)


@pytest.mark.gpu
def test_formats_past_two_to_the_31_elements():
    x = torch.zeros(300032, 7168, dtype=torch.bfloat16, device="cuda")
    x[-128:].normal_()
    for dim in (-1, -2):
        last = moe_mx.quantize(x, dim, "e5m2", backend="triton").dequantize(x.dtype, backend="triton")[-128:]
        assert_close(last, moe_mx.quantize(x[-128:], dim, "e5m2", backend="torch").dequantize(backend="torch"), 1e-9)
        del last


ON_A_HOSTILE_MACHINE = """
import json, warnings, torch, moe_mx
x = torch.randn(64, 64, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    values = moe_mx.quantize(x, format="e5m2").dequantize()
assert torch.equal(values.cpu(), moe_mx.quantize(x.cpu(), format="e5m2").dequantize())
used = {choice.kernel.backend for choice in moe_mx.kernels_used() if choice.request.arch != "cpu"}
print(json.dumps([sorted(used), [str(w.message) for w in caught if "moe_mx" in str(w.message)]]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["no compiler", "unwritable cache", "corrupted cache"])
def test_a_hostile_machine_falls_back_with_one_warning(fault, tmp_path):
    def outcome(**env):
        env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache")} | env
        done = subprocess.run([sys.executable, "-c", ON_A_HOSTILE_MACHINE], cwd=ROOT, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    if fault == "unwritable cache":
        (tmp_path / "cache").touch()
    if fault == "corrupted cache":
        assert outcome() == [["triton"], []]
        for file in (tmp_path / "cache").rglob("*.cubin"):
            file.write_bytes(b"rubbish" * 1000)
    used, warned = outcome(**{"CC": str(tmp_path / "cc")} if fault == "no compiler" else {})
    assert used == ["torch"] and len(warned) == 1 and "TRITON_CACHE_DIR" in warned[0]
