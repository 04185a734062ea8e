"""Writes `stored/` with release 0.1.0. A stored file is never written again: a later release adds a folder of its own.

git worktree add ../released 660951f
PYTHONPATH=../released python tests/released/make.py
"""

import json
import pkgutil
import tempfile
from pathlib import Path

import torch
import transformers
import uses
from safetensors.torch import save_file

import moe_mx
from moe_mx.baseline import Bf16Experts
from moe_mx.parallel import checkpoint

STORED = Path(__file__).parent / "stored"
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0) | {"initializer_range": 0.2}


def converted(model_type, **options):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES, intermediate_size_mlp=16), experts_implementation="eager"
    )
    moe_mx.convert(model, moe_mx.Config(scales="shared"), **options)
    return model


def pickles():
    shared = moe_mx.Config(scales="shared", rounding="floor")
    yield "moe_bias", moe_mx.MoE(32, 16, 4, 2, score="sigmoid", shared_intermediate_size=16, balance="bias")
    yield "moe_loss", moe_mx.MoE(32, 16, 4, 2, config=shared, balance="loss", balance_rate=1.0)
    yield "experts", moe_mx.Experts(4, 32, 16, config=moe_mx.Config(wgrad="high"))
    yield "bf16_experts", Bf16Experts(4, 32, 16)
    yield "linear", moe_mx.Linear(32, 16, config=shared)
    yield "mixtral", converted("mixtral", linears="*.q_proj")
    yield "gpt_oss_block", converted("gpt_oss").model.layers[0].mlp
    yield "llama4_block", converted("llama4_text").model.layers[0].feed_forward


def main():
    torch.manual_seed(0)
    expected = {}
    for name, module in pickles():
        torch.save(module, STORED / f"{name}.pt")
        results = uses.run_model(module) if name == "mixtral" else uses.run_module(module, name.endswith("experts"))
        expected |= {f"{name}/{key}": value for key, value in results.items()}

    for format in ("e4m3", "e2m1"):
        tensor = moe_mx.quantize(uses.sample(3, 40), format=format)
        tensor.save(STORED / f"{format}.safetensors")
        expected[f"{format}/values"] = tensor.dequantize()
    torch.save(tensor, STORED / "e2m1.pt")

    model, optimizer = uses.trainable()
    uses.take_step(model, optimizer)
    checkpoint.save(STORED / "checkpoint", model, optimizer, {"step": 1})
    expected |= {f"saved/{key}": value.clone() for key, value in model.state_dict().items()}
    uses.take_step(model, optimizer)
    expected |= {f"stepped/{key}": value.clone() for key, value in model.state_dict().items()}

    uses.train(STORED, STORED / "run", "--stop-after", 2)
    (STORED / "run" / "loss.png").unlink()
    with tempfile.TemporaryDirectory() as whole:
        uses.train(STORED, whole)
        rows = (Path(whole) / "metrics.jsonl").read_text().splitlines()
        expected["run/losses"] = torch.tensor([json.loads(row)["loss"] for row in rows])
    save_file({key: value.contiguous() for key, value in expected.items()}, STORED / "expected.safetensors")

    calls = {name: uses.arguments_of(pkgutil.resolve_name(name)) for name in uses.public_names()}
    flags = {command: uses.flags_of(command) for command in uses.COMMANDS}
    for name, table in (("calls", calls), ("flags", flags)):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (STORED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
