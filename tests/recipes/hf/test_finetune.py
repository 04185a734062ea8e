import json
import shutil

import numpy as np
import pytest
import torch

from moe_mx.recipes.run import folder
from tests.helpers import devices
from tests.recipes.runs import losses, refusal, rows_of, torchrun
from tests.recipes.tuning import SIZES, TEMPLATE, arguments, finetune, tokens_of, transformers

pytestmark = pytest.mark.usefixtures("no_plot")

# Fails if a rank other than the first reads the weights.
ONE_READER = """
import os, sys, transformers
from moe_mx.cli import main

if os.environ["RANK"] != "0":
    transformers.AutoModelForCausalLM.from_pretrained = None
sys.exit(main())
"""


def held_out_loss(out):
    """By transformers alone."""
    tokens = torch.from_numpy(np.fromfile(out / ".cache" / "tokens.bin", "<u4").astype(np.int64))
    tokens = tokens[: len(tokens) // 33 * 33].view(-1, 33)[::20]
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    return model(tokens, labels=tokens, output_router_logits=False).loss.item()


@devices
@pytest.mark.parametrize("precision", ["mxfp8", "bf16"])
def test_the_loss_falls_and_plain_transformers_loads_the_result(base, tmp_path, device, precision):
    rows = finetune(base, tmp_path, "--device", device, "--precision", precision)
    assert rows[-1]["held_out_loss"] < 0.9 * rows[0]["initial_held_out_loss"]
    assert held_out_loss(tmp_path) == pytest.approx(rows[-1]["held_out_loss"], rel=3e-3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE
    assert "moe_mx" not in (tmp_path / "config.json").read_text()
    assert any("wgrad" in name for name in folder.read_run(tmp_path)["kernels"]) == (precision == "mxfp8")
    assert len(rows[0]["expert_load"]) == 4 and sum(rows[0]["expert_load"]) == pytest.approx(1, abs=1e-4)


def test_it_resumes_to_the_same_losses_and_saves_only_at_the_end(base, tmp_path):
    recompute = "--set", "training.recompute=true"
    whole = finetune(base, tmp_path / "whole")
    finetune(base, tmp_path / "cut", "--stop-after", 2, *recompute)
    assert not (tmp_path / "cut" / "config.json").exists()
    assert losses(finetune(base, tmp_path / "cut", *recompute)) == losses(whole)
    assert held_out_loss(tmp_path / "cut") == held_out_loss(tmp_path / "whole")


@pytest.mark.parametrize("ep", [1, 2], ids=["read by the first", "read in shares"])
def test_two_ranks_continue_a_run_and_save_the_whole_model(base, tmp_path, ep):
    finetune(base, tmp_path, "--stop-after", 1)
    (script := tmp_path / "one_reader.py").write_text(ONE_READER)
    torchrun(2, script, *arguments(base, tmp_path, "--ep", ep))
    rows = rows_of(tmp_path)
    assert len(rows) == 4 and rows[-1]["held_out_loss"] < 0.9 * rows[0]["initial_held_out_loss"]
    assert held_out_loss(tmp_path) == pytest.approx(rows[-1]["held_out_loss"], rel=3e-3)
    assert len(rows[-1]["expert_load"]) == 4 and not list(tmp_path.glob(".*partial"))


def test_only_trains_what_it_names(base, tmp_path):
    finetune(base, tmp_path, "--only", "*.1.mlp.experts.g*", "--only", "*.1.mlp.experts.d*")
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (base, tmp_path))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"}


def test_each_document_has_one_start_and_one_end(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Olá"}]
    records = [{"text": "one"}, {"prompt": "t", "completion": "wo"}, {"messages": chat}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)), encoding="utf-16")
    (tmp_path / "b.txt").write_bytes(b"plain\r\ntext")
    text = tokens_of([tmp_path / "a.jsonl", tmp_path / "b.txt"])
    assert text == "<s>one</s><s>two</s><s>user: Hi</s>\nassistant: Olá</s>\n<s>plain\ntext\n</s>"


def test_mistakes_get_a_message(base, tmp_path, capsys):
    def message(*more):
        return refusal(capsys, arguments(base, tmp_path / "run", *more))

    assert "names no parameter. The model has: model.embed_tokens.weight" in message("--only", "expert")
    assert "give the run a folder of its own" in message("--out", base)
    assert "unknown key model" in message("--set", "model.layers=1")
    (tmp_path / "chat.jsonl").write_text('{"messages": "Hi"}')
    assert 'line 1: "messages" must be a list' in message("--data", tmp_path / "chat.jsonl")

    other = tmp_path / "other"
    other.mkdir()
    assert "cannot load the config" in message("--model", other)
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    dense.save_pretrained(other)
    assert "tokenizer" in message("--model", other)
    for path in base.glob("tokenizer*"):
        shutil.copy(path, other)
    assert "has no experts" in message("--model", other)
    (other / "model.safetensors").unlink()
    torch.save(dense.state_dict(), other / "pytorch_model.bin")
    assert "model.safetensors" in message("--model", other)


def test_a_model_with_an_adapter_is_refused_before_training(base, tmp_path, capsys):
    (shutil.copytree(base, tmp_path / "both") / "adapter_config.json").write_text("{}")
    assert "holds an adapter" in refusal(capsys, arguments(tmp_path / "both", tmp_path / "out"))
