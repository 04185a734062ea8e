"""`finetune` of a model that has a vision tower, and of adapters on every dense layer."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_mx
from moe_mx.cli import main
from tests.recipes.tuning import SIZES, finetune, make_tokenizer, one_by_one, options, save_base, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("no_plot")

TEXT = SIZES | {"max_position_embeddings": 128, "head_dim": 16, "num_experts_per_tok": 2, "initializer_range": 0.1}
QWEN_TEXT = TEXT | {"num_experts": 4, "moe_intermediate_size": 32}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
LLAMA_VISION = dict.fromkeys(("hidden_size", "projector_input_dim", "projector_output_dim", "vision_output_dim"), 16)
LLAMA_VISION |= {"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
FAMILIES = {
    "qwen3_5_moe": (
        QWEN_TEXT | {"shared_expert_intermediate_size": 32, "layer_types": ["full_attention"] * 2},
        QWEN_VISION,
    ),
    "llama4": (TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 32}, LLAMA_VISION),
    "qwen3_vl_moe": (QWEN_TEXT, QWEN_VISION | {"deepstack_visual_indexes": [0]}),  # It has no class for text alone.
}


def save_whole(path, family):
    torch.manual_seed(0)
    text, vision = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    (path / "preprocessor_config.json").write_text('{"patch_size": 2}')
    tensors = load_file(path / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(tensors, path / "new", {"format": "pt"})
    (path / "new").replace(path / "model.safetensors")
    return path


def whole_model(path):
    return transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)


def exported_loss(base, run, load):
    assert (
        main(["export", "--model", str(base), "--adapter", str(run), "--out", f"{run}-served", "--device", "cpu"]) == 0
    )
    return one_by_one(load(f"{run}-served"))[0].item()


@pytest.mark.parametrize(
    ("family", "precision", "modules"),
    [("qwen3_5_moe", "mxfp8", []), ("qwen3_5_moe", "bf16", ["all-linear"]), ("llama4", "bf16", ["q_proj"])],
)
def test_every_reader_takes_the_adapter(tmp_path, family, precision, modules):
    base, run = save_whole(tmp_path / "base", family), tmp_path / "run"
    more = "--lora", 4, "--precision", precision, "--no-packing", *["--lora-modules"] * bool(modules), *modules
    rows = finetune(base, run, *options(tmp_path, *more))
    before, after = rows[0]["initial_held_out_loss"], rows[-1]["held_out_loss"]
    tuned = pytest.approx(after, abs=(before - after) / 10)
    assert one_by_one(peft.AutoPeftModelForCausalLM.from_pretrained(run))[0].item() == tuned
    assert one_by_one(peft.PeftModel.from_pretrained(whole_model(base), run))[0].item() == tuned
    assert exported_loss(base, run, whole_model) == tuned


def test_all_linear_adapts_the_experts_and_every_dense_layer_but_the_head(tmp_path, capsys):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
    base, run = save_base(tmp_path / "base", "glm4_moe", max_position_embeddings=128, **sizes), tmp_path / "run"
    rows = finetune(base, run, *options(tmp_path, "--lora", 4, "--lora-modules", "all-linear"))
    assert "adapters on 2 projections of the experts, and on 14 dense layers" in capsys.readouterr().out
    tensors = load_file(run / "adapter_model.safetensors")
    assert len(tensors) == 32 and all(tensor.any() for tensor in tensors.values())
    assert not json.loads((run / "adapter_config.json").read_text())["rank_pattern"]
    before, after = rows[0]["initial_held_out_loss"], rows[-1]["held_out_loss"]
    tuned = pytest.approx(after, abs=(before - after) / 10)
    assert one_by_one(peft.AutoPeftModelForCausalLM.from_pretrained(run))[0].item() == tuned
    assert exported_loss(base, run, transformers.AutoModelForCausalLM.from_pretrained) == tuned


@pytest.mark.parametrize(
    ("family", "more"),
    [*((family, []) for family in FAMILIES), ("qwen3_5_moe", ["--trainable-codes"]), ("llama4", ["--trainable-codes"])],
)
def test_the_result_has_all_that_the_base_model_came_with(tmp_path, family, more):
    base, run = save_whole(tmp_path / "base", family), tmp_path / "run"
    rows = finetune(base, run, *options(tmp_path, "--no-packing", "--learning-rate", 3e-3, *more))
    before, after = (load_file(path / "model.safetensors") for path in (base, run))
    others = [name for name in before if not ("language_model" in name or "lm_head" in name)]
    assert len(others) > 10 and "mtp.fc.weight" in others
    assert all(torch.equal(before[name], after[name].float()) for name in others)
    assert (run / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    first, last = rows[0]["initial_held_out_loss"], rows[-1]["held_out_loss"]
    tuned = pytest.approx(last, abs=(first - last) / 10)
    assert one_by_one(moe_mx.load_pretrained(run, dtype=torch.float32) if more else whole_model(run))[0].item() == tuned
    assert main(["export", "--model", str(run), "--out", str(tmp_path / "served"), "--device", "cpu"]) == 0
