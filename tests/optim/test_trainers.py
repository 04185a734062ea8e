"""Trainable codes in transformers models, and in other people's trainers."""

import copy

import pytest
import torch

import moe_mx
from tests.helpers import assert_close, assert_same, devices

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from tests.integrations.families import tiny_model  # noqa: E402
from tests.integrations.models import batch, gradients, logits  # noqa: E402


def trainable(model):
    moe_mx.quantize_experts(model, trainable=True)
    return model


@devices
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_a_model_trains_and_generates_as_a_converted_one(device, family):
    floats = tiny_model(family, num_hidden_layers=1).to(device)
    model = trainable(copy.deepcopy(floats))
    moe_mx.convert(floats, config := moe_mx.Config("shared")), moe_mx.convert(model, config)
    assert_close(logits(model), logits(floats), 1e-6 if device == "cpu" else 1e-2)
    model.gradient_checkpointing_enable()
    ours, theirs = gradients(model.train()), gradients(floats.train())
    assert ours.keys() == theirs.keys()
    for name, grad in theirs.items():
        is_flipped = family != "qwen3_moe" and name.endswith("_proj")
        assert_close(ours[name], grad.mT if is_flipped else grad, 1e-5 if device == "cpu" else 3e-2, name)
    moe_mx.TileAdafactor(model.parameters(), 1e-2).step()
    assert not torch.allclose(logits(model), logits(floats), 0.01)
    prompt = batch(device)[:1, :4]
    with torch.inference_mode():
        tokens = model.eval().generate(prompt, max_new_tokens=1, do_sample=False, pad_token_id=0)
        assert tokens[0, -1] == model(prompt).logits[0, -1].argmax()
    model.load_state_dict(floats.state_dict())
    assert_close(logits(model), logits(floats), 1e-6 if device == "cpu" else 1e-2)


def test_an_adapter_runs_beside_them_and_is_merged_only_once_they_are_frozen():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(trainable(tiny_model("qwen3_moe", num_hidden_layers=1)), lora)
    before = logits(model)
    with pytest.raises(ValueError, match="cannot be merged into trainable codes"):
        model.merge_adapter()
    moe_mx.quantize_experts(model)
    assert torch.equal(logits(model), before)
    model.merge_adapter()
    assert_close(logits(model), before, 0.05)


def trainer_of(kind, folder, device, in_backward, family="qwen3_moe", **options):
    torch.manual_seed(0)
    model = trainable(tiny_model(family, num_hidden_layers=1).bfloat16())
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 1} | options
    options |= {"gradient_checkpointing": True, "use_cpu": device == "cpu", "disable_tqdm": True, "report_to": "none"}
    options |= {"max_grad_norm": 0.0 if in_backward else 1.0, "weight_decay": 0.1}
    optimizer = {"optimizer_cls_and_kwargs": (moe_mx.TileAdafactor, {"lr": 1e-2, "in_backward": in_backward})}
    rows = [{"input_ids": row, "labels": row} for row in batch().tolist()]
    if kind == "Trainer":
        return transformers.Trainer(model, transformers.TrainingArguments(folder, **options), None, rows, **optimizer)
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    return trl.SFTTrainer(model, trl.SFTConfig(folder, **options), **data, **optimizer)


@devices
@pytest.mark.parametrize(
    ("kind", "in_backward", "family"),
    [("Trainer", False, "mixtral"), ("Trainer", True, "qwen3_moe"), ("SFTTrainer", True, "qwen3_moe")],
)
def test_a_trainer_resumes_to_the_bit(device, kind, in_backward, family, tmp_path):
    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            assert all((p.grad is None) == in_backward for p in model.parameters())

    whole, resumed = (trainer_of(kind, str(tmp_path), device, in_backward, family) for _ in range(2))
    whole.add_callback(Watch())
    whole.train()
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert sum(losses[2:]) < sum(losses[:2]) - 0.3
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(resumed.model.state_dict().values(), whole.model.state_dict().values())
    loaded = moe_mx.load_pretrained(tmp_path / "checkpoint-4", format="e4m3", trainable=True, device_map=device)
    assert_same(map(loaded.state_dict().get, whole.model.state_dict()), whole.model.state_dict().values())


def test_a_trainer_that_accumulates_is_told_to_step_after_backward(tmp_path):
    with pytest.raises(RuntimeError, match="pass in_backward=False"):
        trainer_of("Trainer", str(tmp_path), "cpu", True, gradient_accumulation_steps=2).train()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_model_that_cannot_take_saved_codes_refuses_them(family, tmp_path):
    first = trainer_of("Trainer", str(tmp_path), "cpu", False, family, max_steps=2)
    first.train()
    moe_mx.convert(floats := tiny_model(family, num_hidden_layers=1))
    moe_mx.quantize_experts(four_bits := tiny_model(family, num_hidden_layers=1), "e2m1")
    for model in (floats, four_bits):
        trainer = transformers.Trainer(model, first.args, train_dataset=first.train_dataset)
        with pytest.raises(ValueError, match="does not hold those experts in that format"):
            trainer.train(resume_from_checkpoint=True)
    before = logits(floats)
    with pytest.raises(ValueError, match="does not hold those experts in that format"):
        floats.load_state_dict(first.model.state_dict(), strict=False)
    assert torch.equal(logits(floats), before)
