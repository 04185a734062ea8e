"""Liger patches transformers for a whole process, so each test has its own. Triton's interpreter runs it on a CPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import devices

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs the dev extra")


def main(device, folder):
    import transformers

    import moe_mx
    from tests.integrations.models import batch, model_of

    def train(**options):
        transformers.set_seed(0)
        model = model_of("qwen3_moe")
        moe_mx.convert(model)
        moe_mx.kernels_used(reset=True)
        common = {
            "max_steps": 1,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": device == "cpu",
        }
        data = [{"input_ids": ids[:8], "labels": ids[:8]} for ids in batch()]
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **common, **options), None, data)
        trainer.train()
        assert "grouped_wgrad" in {choice.request.op for choice in moe_mx.kernels_used()}
        return model, [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]

    _, expected = train()
    # The interpreter cannot run Liger's norm.
    model, actual = train(use_liger_kernel=True, liger_kernel_config={"swiglu": False, "rms_norm": device == "cuda"})
    assert model.forward.__module__.startswith("liger_kernel"), model.forward
    assert actual == pytest.approx(expected, rel=2e-3), (actual, expected)
    with pytest.raises(RuntimeError, match=r"LigerExperts\.forward has replaced .*swiglu=False"):
        train(use_liger_kernel=True, liger_kernel_config={"rms_norm": False})


@devices
def test_ligers_other_kernels_train_beside_our_experts_and_its_experts_raise(device, tmp_path):
    code = f"from tests.integrations.test_liger import main; main({device!r}, {str(tmp_path)!r})"
    env = os.environ | ({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
