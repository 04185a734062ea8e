import pytest
import torch

import moe_mx
from moe_mx.cli import main
from moe_mx.kernels.problems import SAMPLES
from tests.helpers import devices
from tests.kernels.sandbox import sandbox  # noqa: F401


@devices
def test_a_healthy_machine_passes(device, capsys):
    status = main(["doctor", "--device", device])
    report = capsys.readouterr().out
    assert status == 0 and "All checks passed" in report, report
    assert len(report.splitlines()) <= 30 and all(op in report for op in SAMPLES)
    assert main(["doctor", "--device", device, "--verbose", "--no-check"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in report and "not triton.grouped_gemm_block_scaled: does not run" in report
    assert all(f"\n  {op}(" in report for op in SAMPLES)


def test_a_wrong_kernel_is_named(capsys):
    moe_mx.register_kernel("grouped_wgrad", "zeros")(lambda a, b, groups, out, accumulate: out.zero_())
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "FAIL  zeros" in report and "dw has relative error 100.0%" in report
    assert main(["doctor", "--device", "cpu", "--no-check"]) == 0


def test_a_back_end_that_cannot_run_says_why(capsys):
    assert main(["doctor", "--device", "cpu", "--backend", "cuda", "--verbose"]) == 1
    assert "plan_groups() on cpu: no kernel" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_bad_device_is_a_usage_error(device, capsys):
    assert main(["doctor", "--device", device]) == 2
    assert f"--device {device} cannot be used" in capsys.readouterr().err
