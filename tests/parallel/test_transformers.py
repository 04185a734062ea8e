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


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@on_ranks
def test_models_match_one_rank():
    """In one test, since each rank has to import transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = torch.randint(1, 64, (2, 48))
    mine = tokens[dist.get_rank()][None]
    cases = [
        ("mixtral", True, {"ep": 2}, 1.5e-2),
        ("mixtral", True, {"width": 2, "chunks": 2}, 1.5e-2),
        ("mixtral", False, {"ep": 2}, 1e-4),
        ("llama4_text", True, {"ep": 2}, 1.5e-2),
        ("gpt_oss", True, {"ep": 2, "wire": "bf16"}, 1.5e-2),
        # Unfused experts quantize dy times the routing weight, so a quantized wire rounds it a second time.
        ("gpt_oss", True, {"ep": 2}, 8e-2),
    ]
    for family, converted, options, tolerance in cases:
        config = AutoConfig.for_model(family, **SIZES, intermediate_size_mlp=64)
        reference = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        if converted:
            moe_mx.convert(reference)
        model = parallel.Layout("cpu", **options).ddp(copy.deepcopy(reference))
        expected, actual = reference(tokens, labels=tokens), model(mine, labels=mine)
        expected.loss.backward()
        actual.loss.backward()
        assert_close(actual.logits[0], expected.logits[dist.get_rank()], 1e-3, family)
        assert_same_gradients(model, reference, tolerance)
        sharded = [name for name, p in model.named_parameters() if type(p) is not torch.nn.Parameter]
        assert len(sharded) == (4 if family == "gpt_oss" else 2), sharded
