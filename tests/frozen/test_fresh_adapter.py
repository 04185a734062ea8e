"""An adapter of zeros is the base model to the bit, and merging one is seen at once."""

import copy

import pytest
import torch
from peft import get_peft_model

import moe_mx
from tests.frozen.test_lora import Holder, lora, randomized, run
from tests.helpers import assert_same, backends, devices, layer_problem
from tests.integrations.checkpoints.published import model_of

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@backends
@dtypes
@pytest.mark.parametrize(
    ("format", "config", "options"),
    [
        (None, {"scales": "shared"}, {}),
        ("e4m3", {"scales": "strict"}, {"activation": "gpt_oss", "bias": True}),
        ("e2m1", {"scales": "shared"}, {"bias": True}),
        ("e4m3", {"scales": "shared", "wgrad": "high"}, {"bias": True}),
    ],
)
def test_a_layer_keeps_its_results_and_its_input_gradients(device, backend, dtype, format, config, options):
    config = moe_mx.Config(backend=backend, **config)
    layer, *inputs = layer_problem(150, 160, 96, 4, 2, device, config, dtype, **options)
    if format:
        moe_mx.quantize_experts(layer, format)
    model = Holder(layer.requires_grad_(False))
    expected = run(model, *inputs)
    assert_same(run(get_peft_model(model, lora()), *inputs)[:3], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "e4m3", "e2m1"])
def test_so_does_a_layer_under_a_large_load(format):
    layer, *inputs = layer_problem(3000, 2048, 256, 4, 2, "cuda")
    if format:
        moe_mx.quantize_experts(layer, format)
    model = Holder(layer.requires_grad_(False))
    expected = run(model, *inputs)
    assert_same(run(get_peft_model(model, lora()), *inputs)[:3], expected)


@devices
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("how", [moe_mx.convert, moe_mx.quantize_experts])
def test_a_model_keeps_its_logits(device, family, how):
    model, ids = model_of(family, 64, 96).to(device, torch.bfloat16).eval(), torch.randint(32, (2, 24), device=device)
    how(model)
    model = get_peft_model(model, lora())
    with model.disable_adapter():
        expected = model(ids).logits
    assert torch.equal(model(ids).logits, expected)


@devices
def test_merging_and_unmerging_are_followed_inside_reuse_weights(device):
    model, ids = model_of("qwen3_moe", 64, 96).to(device).eval(), torch.randint(32, (2, 24), device=device)
    moe_mx.convert(model)
    model = randomized(get_peft_model(model, lora()), 0.5)

    def logits(model):
        results = []
        for change in (lambda: None, model.merge_adapter, model.unmerge_adapter, model.merge_and_unload):
            change()
            results += [model(ids).logits for _ in range(2)]
        return results

    expected = logits(copy.deepcopy(model))
    with moe_mx.reuse_weights():
        assert_same(logits(model), expected)
