"""`finetune --lora`, and published checkpoints as `--model`."""

import json
import shutil

import pytest
import torch

import moe_mx
from moe_mx.cli import main
from moe_mx.recipes.run.learner import Learner
from tests.helpers import devices
from tests.recipes.runs import losses, refusal, rows_of, torchrun
from tests.recipes.tuning import (
    arguments,
    finetune,
    make_tokenizer,
    one_by_one,
    options,
    save_base,
    transformers,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("no_plot")

PUBLISHED = {
    "fp8": ("e4m3", "qwen3_moe", {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}),
    "mxfp4": ("e2m1", "gpt_oss", {"num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8}),
}


def publish(folder, layout):
    """Returns the folders of a checkpoint and of its values as floats."""
    if layout == "floats":
        return (save_base(folder / "base", max_position_embeddings=128),) * 2
    base, (format, model_type, sizes) = folder / "base", PUBLISHED[layout]
    original = save_base(folder / "original", model_type, max_position_embeddings=128, **sizes)
    moe_mx.export_pretrained(transformers.AutoModelForCausalLM.from_pretrained(original), base, format)
    model = moe_mx.load_pretrained(base, trainable=True, dtype=torch.float32)
    moe_mx.unconvert(model)
    model.save_pretrained(folder / "floats")
    for name in ("base", "floats"):
        make_tokenizer().save_pretrained(folder / name)
    return base, folder / "floats"


def plain_loss(floats, adapter=None):
    """By transformers and PEFT alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32)
    return one_by_one(model if adapter is None else peft.PeftModel.from_pretrained(model, adapter))[0].item()


@devices
@pytest.mark.parametrize(
    ("layout", "precision"), [(x, "mxfp8") for x in ("floats", "fp8", "mxfp4")] + [("fp8", "bf16")]
)
def test_an_adapter_learns_and_plain_peft_gives_its_loss(tmp_path, monkeypatch, device, layout, precision):
    base, floats = publish(tmp_path, layout)
    held, step = set(), Learner.step

    def watched(learner, number):
        held.update(p.dtype for name, p in learner.task.model.named_parameters() if name.endswith("down_proj"))
        return step(learner, number)

    monkeypatch.setattr(Learner, "step", watched)
    more = "--lora", 4, "--learning-rate", 0.05, "--device", device, "--precision", precision
    rows = finetune(base, tmp_path / "run", *options(tmp_path, *more))
    before, after = rows[0]["initial_held_out_loss"], rows[-1]["held_out_loss"]
    assert (held == {torch.uint8}) == (precision == "mxfp8") and after < 0.98 * before
    assert plain_loss(floats) == pytest.approx(before, rel=4e-3)
    assert plain_loss(floats, tmp_path / "run") == pytest.approx(after, rel=4e-3)
    assert not (tmp_path / "run" / "config.json").exists()
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


def test_it_resumes_on_one_rank_or_two_and_the_adapter_can_be_exported(chat_base, tmp_path, capsys):
    more = options(tmp_path, "--lora", 4, "--lora-modules", "q_proj", "--lora-modules", "v_proj")
    more += "--set", "training.recompute=true"
    whole = finetune(chat_base, tmp_path / "whole", *more)
    finetune(chat_base, tmp_path / "one", *more, "--stop-after", 2)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    (tmp_path / "one" / "README.md").write_text("mine")
    assert "model.lora was 4" in refusal(capsys, arguments(chat_base, tmp_path / "one", *more, "--lora", 8))
    assert losses(finetune(chat_base, tmp_path / "one", *more)) == losses(whole)
    assert (tmp_path / "one" / "README.md").read_text() == "mine"
    assert b"q_proj.lora_A" in (tmp_path / "one" / "adapter_model.safetensors").read_bytes()

    torchrun(2, "-m", "moe_mx", *arguments(chat_base, tmp_path / "two", *more, "--ep", 2))
    two = rows_of(tmp_path / "two")
    for key, tolerance in (("loss", 1e-5), ("grad_norm", 1e-2), ("answer_tokens", 0)):
        assert two[2][key] == pytest.approx(whole[2][key], rel=tolerance)
    assert plain_loss(chat_base, tmp_path / "two") == pytest.approx(whole[-1]["held_out_loss"], rel=4e-3)
    export = "--model", chat_base, "--adapter", tmp_path / "two", "--out", tmp_path / "served", "--device", "cpu"
    assert main(["export", *map(str, export)]) == 0


def test_the_export_of_an_adapter_has_every_file_of_the_base_models_tokenizer(chat_base, tmp_path):
    base, run = shutil.copytree(chat_base, tmp_path / "base"), tmp_path / "run"
    others = {"chat_template.json": '{"chat_template": "for the processor, with images"}', "tokenizer.model.v3": "..."}
    for name, text in others.items():
        (base / name).write_text(text)
    finetune(base, run, "--lora", 2, "--steps", 1)
    assert (
        main(["export", *map(str, ("--model", base, "--adapter", run, "--out", run / "out", "--device", "cpu"))]) == 0
    )
    assert {name: (run / "out" / name).read_text() for name in others} == others


def test_all_linear_leaves_out_what_mamba_never_calls(tmp_path):
    from tests.integrations.families import tiny_model

    tiny_model("nemotron_h", vocab_size=258).save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    more = "--lora", 2, "--lora-modules", "all-linear", "--no-packing", "--steps", 1, "--set", "training.eval_every=0"
    finetune(base, tmp_path / "run", *options(tmp_path, *more))
    targets = json.loads((tmp_path / "run" / "adapter_config.json").read_text())["target_modules"]
    assert {"mixer.in_proj", "mixer.o_proj"} <= set(targets) and "mixer.out_proj" not in targets


@pytest.mark.parametrize("layout", ["fp8", "mxfp4"])
def test_without_it_a_published_checkpoint_is_tuned_as_its_floats_are(tmp_path, capsys, layout):
    base, floats = publish(tmp_path, layout)
    more = options(tmp_path, "--steps", 2, "--learning-rate", 1e-3)
    rows = finetune(base, tmp_path / "run", *more)
    assert "expanded to floats" in capsys.readouterr().out
    assert losses(rows) == losses(finetune(floats, tmp_path / "plain", *more))
    assert plain_loss(tmp_path / "run") == pytest.approx(rows[-1]["held_out_loss"], rel=4e-3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--lora", -1], "--lora is -1"),
        (["--lora-modules", "q_proj"], "needs --lora"),
        (["--lora", 4, "--only", "*"], "give one of them"),
        (["--lora", 4, "--lora-modules", "query"], "--lora-modules has 'query'"),
        (["--lora", 4, "--lora-modules", "self_attn"], "PEFT cannot adapt"),
    ],
)
def test_a_mistake_gets_a_message(base, tmp_path, capsys, more, message):
    assert message in refusal(capsys, arguments(base, tmp_path, *more))
