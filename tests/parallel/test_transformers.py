"""Converted transformers models, sharded."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist

import moe_mx
from moe_mx import parallel
from tests.helpers import assert_close
from tests.parallel.ranks import assert_same_gradients, on_ranks

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}


def made(family, converted=True, config=None):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = AutoConfig.for_model(family, **SIZES, intermediate_size_mlp=64)
    model = AutoModelForCausalLM.from_config(sizes, experts_implementation="eager")
    if converted:
        moe_mx.convert(model, config)
    return model


def compare(model, reference, tolerance):
    tokens = torch.randint(1, 64, (2, 48))
    mine = tokens[dist.get_rank()][None]
    expected, actual = reference(tokens, labels=tokens), model(mine, labels=mine)
    expected.loss.backward()
    actual.loss.backward()
    assert_close(actual.logits[0], expected.logits[dist.get_rank()], 1e-3, reference.config.model_type)
    assert_same_gradients(model, reference, tolerance)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@on_ranks
def test_models_match_one_rank():
    """In one test, since each rank has to import transformers."""
    cases = [
        ("mixtral", True, {"ep": 2}, 1.5e-2),
        ("mixtral", True, {"width": 2, "chunks": 2}, 1.5e-2),
        ("mixtral", False, {"ep": 2}, 1e-4),
        ("llama4_text", True, {"ep": 2}, 1.5e-2),
        ("gpt_oss", True, {"ep": 2, "wire": "bf16"}, 1.5e-2),
        # The bias of down_proj, and through it the router, see the output's gradient as it arrives.
        ("gpt_oss", True, {"ep": 2, "capacity": 2}, 4e-2),
    ]
    for family, converted, options, tolerance in cases:
        reference = made(family, converted)
        model = parallel.Layout("cpu", **options).ddp(copy.deepcopy(reference))
        compare(model, reference, tolerance)
        sharded = [name for name, p in model.named_parameters() if type(p) is not torch.nn.Parameter]
        assert len(sharded) == (4 if family == "gpt_oss" else 2), sharded

    reference = made("gpt_oss", config=moe_mx.Config(scales="shared"))  # whose weights are transposed
    compare(parallel.Layout("cpu").fully_shard(copy.deepcopy(reference), gather="mxfp8"), reference, 1.5e-2)
    if importlib.util.find_spec("peft"):
        check_lora()


def check_lora():
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        model = get_peft_model(model, LoraConfig(r=4, target_modules=[], target_parameters=targets))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        return model

    for family, wrap, options, quantized in (
        ("mixtral", "ddp", {"ep": 2}, False),
        ("mixtral", "ddp", {"width": 2, "chunks": 2}, False),
        ("gpt_oss", "fully_shard", {"ep": 2, "wire": "bf16"}, True),
    ):
        reference = adapted(made(family))
        if quantized:
            moe_mx.quantize_experts(reference, "e2m1")
        compare(getattr(parallel.Layout("cpu", **options), wrap)(copy.deepcopy(reference)), reference, 1.5e-2)
    with pytest.raises(ValueError, match=r"call moe_mx\.convert"):
        parallel.Layout("cpu", 2).ddp(adapted(made("mixtral", converted=False)))
