"""The benchmarks of transformers models, on toys."""

import json

import pytest

import moe_mx

pytest.importorskip("peft")

from scripts.benchmarks import frozen, full_training, lora, models, streaming, trainer_step, whole_steps


def rows_of(script, folder, *arguments, status=0):
    assert (
        script.main([*arguments, "--device", "cpu", "--seconds", "0.001", "--out", str(folder / "out.json")]) == status
    )
    return json.loads((folder / "out.json").read_text())["results"]


def test_each_side_of_the_trainer_step_is_timed_and_checked(tmp_path):
    bf16, *others = rows_of(trainer_step, tmp_path, "--points", "1x40")
    assert [row["side"] for row in (bf16, *others)] == list(trainer_step.SIDES)
    assert all(row["speedup"] == bf16["ms"] / row["ms"] and row["error"] > 0.02 for row in others)


def test_a_side_that_cannot_accumulate_leaves_out_such_points(tmp_path):
    rows = rows_of(trainer_step, tmp_path, "--points", "2x40", "--sides", "codes", "in-backward")
    assert [row["side"] for row in rows] == ["bf16", "codes"]


def test_full_training_and_its_kernel(tmp_path):
    rows = rows_of(full_training, tmp_path, "--tokens", "40", "--steps", "2")
    assert [row["what"] for row in rows] == ["kernel", "kernel", "step", "step"]


def test_a_side_that_converts_nothing_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(trainer_step.SIDES, "convert", (moe_mx.unconvert, trainer_step.adamw))
    assert not rows_of(trainer_step, tmp_path, "--points", "1x40", "--sides", "convert", status=1)[1]["right"]


def test_a_trainers_lengths_are_all_new_and_keep_their_mean():
    batches = trainer_step.batches_of(models.build("qwen3-30b-a3b", "cpu"), 3, 400, 4)
    lengths = [tokens.shape[1] for step in batches for tokens in step]
    assert len(set(lengths)) == 12 and sum(lengths[:6]) == sum(lengths[6:]) == 6 * 200 and max(lengths) <= 240


def test_whole_steps_and_generation(tmp_path):
    rows = rows_of(whole_steps, tmp_path, "--batch", "1", "--rounds", "1")
    assert [row["what"] for row in rows] == ["step", "generate", "step", "step", "step"]


def test_frozen_layers_and_the_product(tmp_path):
    rows = rows_of(frozen, tmp_path, "--loads", "16")
    assert [row["what"] for row in rows] == [*frozen.LAYERS, "product"]
    assert all(row["errors"]["e2m1"] == row["errors"]["e4m3"] > 0.01 for row in rows)


def test_lora(tmp_path):
    assert [row["what"] for row in rows_of(lora, tmp_path, "--rounds", "1")] == ["speed", *lora.LARGE]


def test_a_stream_holds_all_of_the_model(tmp_path):
    *codes, floats = rows_of(streaming, tmp_path)
    assert len({row["bytes"] for row in codes}) == 1 and floats["bytes"] > codes[0]["bytes"]
