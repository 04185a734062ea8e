"""`export_tensors`."""

import pytest
import torch
import transformers
from peft import get_peft_model

import moe_mx
from tests.frozen.test_lora import lora, randomized
from tests.helpers import assert_close, devices
from tests.integrations.checkpoints.published import model_of, publish_fp8, read
from tests.integrations.checkpoints.writing.reading import experts_of, plain
from tests.integrations.families import tiny_model
from tests.integrations.models import EXPERTS


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, x in ours.items():
        assert (x.dtype, x.shape) == (theirs[key].dtype, theirs[key].shape), key
        assert torch.equal(x.cpu().flatten().view(torch.uint8), theirs[key].cpu().flatten().view(torch.uint8)), key


@devices
@pytest.mark.parametrize("format", ["bf16", "e4m3", "mxfp8", "e2m1"])
def test_it_yields_what_a_folder_holds_on_the_models_device(device, format, tmp_path):
    publish_fp8(tmp_path / "in", intermediate=96)
    model = moe_mx.load_pretrained(tmp_path / "in", device_map=device)
    model = randomized(get_peft_model(model, lora(modules=["q_proj"])))
    moe_mx.export_pretrained(model, tmp_path / "out", format, merge="stochastic")
    pairs = list(moe_mx.export_tensors(model, format, merge="stochastic"))
    assert len(dict(pairs)) == len(pairs) and torch.is_grad_enabled()
    assert all(x.device == model.device and x.is_contiguous() and not x.requires_grad for _, x in pairs)
    assert_same_tensors(dict(pairs), read(tmp_path / "out"))
    moe_mx.export_pretrained(model, tmp_path / "base", format, merge=False)
    model = moe_mx.load_pretrained(tmp_path / "in", trainable=True)
    tolerance = {"bf16": 0.003, "e4m3": 1e-6, "mxfp8": 0.04, "e2m1": 0.15}[format]  # of rounding once
    assert_close(experts_of(plain(tmp_path / "base")), experts_of(model), tolerance)


@devices
def test_codes_leave_as_views_and_nothing_is_made_before_its_turn(device):
    model = model_of().to(device)
    moe_mx.quantize_experts(model)
    pairs, last = moe_mx.export_tensors(model, "e4m3"), model.get_submodule(EXPERTS[1])
    next(key for key, _ in pairs if key.startswith("model.layers.0.self_attn"))
    last.down_proj_scales.fill_(120)
    rest = dict(pairs)
    assert rest[f"{EXPERTS[1]}.3.down_proj.weight"].data_ptr() == last.down_proj[3].data_ptr()
    assert rest[f"{EXPERTS[1]}.3.down_proj.weight_scale_inv"].tolist() == [[2**-7]]


@pytest.mark.gpu
def test_streaming_codes_never_waits_for_the_gpu():
    model = model_of().cuda()
    moe_mx.quantize_experts(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(moe_mx.export_tensors(model, "e4m3"))) > 48
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "family", ["aria", "deepseek_v4", "gemma4", "gpt_oss", "granitemoehybrid", "llama4", "mixtral", "nemotron_h"]
)
def test_bf16_is_what_transformers_saves(family, tmp_path):
    model = tiny_model(family).bfloat16()
    model.save_pretrained(tmp_path)
    assert_same_tensors(dict(moe_mx.export_tensors(model, "bf16")), read(tmp_path))


def test_qwen3_vl_leaves_transposed_as_it_is_published_and_as_vllm_reads_it(tmp_path):
    text = model_of("qwen3_vl_moe", 128, moe_intermediate_size=32).config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 128})
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).bfloat16()
    moe_mx.export_pretrained(model, tmp_path, "bf16")
    key = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    assert torch.equal(read(tmp_path)[key], model.get_parameter(key).mT)
    assert torch.equal(experts_of(plain(tmp_path, type(model))), experts_of(model))
    config.text_config.moe_intermediate_size = 64
    with pytest.warns(match="gate_up_proj has square matrices"):
        list(moe_mx.export_tensors(type(model)(config), "bf16"))


def test_bad_arguments_are_refused_by_the_call_itself():
    with pytest.raises(ValueError, match="format is 'fp8', but must be one of 'bf16'"):
        moe_mx.export_tensors(model_of(), "fp8")
    with pytest.raises(TypeError, match="must be a transformers model"):
        moe_mx.export_tensors(torch.nn.Linear(2, 2), "bf16")
    with pytest.raises(ValueError, match="offloaded or on meta"):
        moe_mx.export_tensors(model_of().to("meta"), "bf16")
    model = model_of()
    model.lm_head.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"lm_head\.weight: another library has quantized it"):
        moe_mx.export_tensors(model, "bf16")
