"""Pickles that release 0.2.0 wrote open whole. `make_0_2.py` made them."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moe_mx
from tests.helpers import assert_close
from tests.released import uses

STORED = Path(__file__).parent / "stored_0_2"
EXPECTED = load_file(STORED / "expected.safetensors")


def unpickle(name):
    if name.endswith("model"):
        pytest.importorskip("peft")
    return torch.load(STORED / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"tensor"}))
def test_a_module_gives_its_results_and_can_be_stored_again(name):
    module = unpickle(name)
    for each in (pickle.loads(pickle.dumps(module)), module):
        each.load_state_dict(module.state_dict())
        assert_close(uses.run_forward(each, name), EXPECTED[name], 5e-3)


def test_a_tensor_has_its_values():
    assert torch.equal(unpickle("tensor").dequantize(), EXPECTED["tensor"])


def test_a_merged_adapter_can_be_unmerged():
    model = unpickle("merged_model")
    model.unmerge_adapter()
    assert model.model.model.layers[0].mlp.experts.get_base_layer().down_proj.dtype == torch.uint8
    assert_close(uses.run_forward(model, "model"), EXPECTED["merged_model"], 0.1)


def test_a_quantized_model_can_be_saved(tmp_path):
    unpickle("quantized_model").save_pretrained(tmp_path)
    assert_close(uses.run_forward(moe_mx.load_pretrained(tmp_path), "model"), EXPECTED["quantized_model"], 5e-3)


@pytest.mark.parametrize("name", ["converted_model", "llama4_model"])
def test_an_unconverted_model_names_nothing_of_ours(name):
    assert moe_mx.unconvert(model := unpickle(name))
    assert b"moe_mx" not in pickle.dumps(model)
