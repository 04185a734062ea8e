"""Writes `stored_0_2/` with release 0.2.0: pickles that between them name all that its pickles can name.

git worktree add ../released 62cb73d
PYTHONPATH=../released python tests/released/make_0_2.py
"""

from pathlib import Path

import peft
import torch
import transformers
import uses
from safetensors.torch import save_file

import moe_mx
from moe_mx.nn.baseline import Bf16Experts

STORED = Path(__file__).parent / "stored_0_2"
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 2}
SIZES |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0) | {"initializer_range": 0.2}


def model_of(model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, intermediate_size_mlp=16)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def after(step, model, *arguments, **options):
    step(model, *arguments, **options)
    return model


def with_lora(model):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def pickles():
    yield "moe", moe_mx.MoE(32, 16, 4, 2, activation="gpt_oss", bias=True, balance="bias", z_loss_rate=0.1)
    yield "linear", moe_mx.Linear(32, 16)
    yield "bf16_experts", Bf16Experts(4, 32, 16)
    yield "quantized_moe", after(moe_mx.quantize_experts, moe_mx.MoE(32, 32, 4, 2), "e2m1")
    yield "converted_model", after(moe_mx.convert, model_of("mixtral"), linears="*.q_proj")
    yield "llama4_model", after(moe_mx.convert, model_of("llama4_text"))
    yield "quantized_model", after(moe_mx.quantize_experts, model_of("gpt_oss"), "e2m1")
    yield "lora_model", with_lora(after(moe_mx.quantize_experts, model_of("mixtral")))
    merged = with_lora(after(moe_mx.quantize_experts, model_of("mixtral")))
    merged.merge_adapter()
    yield "merged_model", merged


def main():
    torch.manual_seed(0)
    expected = {}
    for name, module in pickles():
        torch.save(module, STORED / f"{name}.pt")
        expected[name] = uses.run_forward(module, name)
    torch.save(tensor := moe_mx.quantize(uses.sample(3, 40)), STORED / "tensor.pt")
    save_file(expected | {"tensor": tensor.dequantize().contiguous()}, STORED / "expected.safetensors")


if __name__ == "__main__":
    main()
