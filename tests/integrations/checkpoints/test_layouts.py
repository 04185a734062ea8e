"""Each published layout against its values in float64, and against its own library's reading of the same files."""

import contextlib
import itertools
import json

import pytest
import torch
import transformers

import moe_mx
from tests.frozen.oracle import in_tiles
from tests.helpers import assert_close
from tests.integrations.checkpoints import writers
from tests.integrations.checkpoints.published import held_values, model_of, read, write
from tests.integrations.checkpoints.writers import LAYOUTS, compressed, native, publish, published_values
from tests.integrations.families import loss_of, tiny_model

EXPERTS = "model.layers.0.mlp.experts"
WEIGHT = f"{EXPERTS}.2.up_proj.weight"
MATRICES = r"_proj\.weight$"


def qwen(folder, weights, scheme, hidden=160, intermediate=192):
    model = model_of("qwen3_moe", hidden, intermediate, num_hidden_layers=1)
    publish(model, folder, weights, scheme)
    return model


def rounding(expected):
    return pytest.warns(UserWarning, match="adds an error of") if expected else contextlib.nullcontext()


def held(model, key, like):
    """Without padding, and in the shape of the floats."""
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    values, (_, rows, depth) = held_values(module, name), like.shape
    if getattr(module, "is_transposed", False):
        return values.mT
    return values[..., :depth] if name == "down_proj" else values.unflatten(1, (2, -1))[:, :, : rows // 2].flatten(1, 2)


def assert_holds(model, values, exact):
    """Returns the squared norms of what rounding changed in the experts, and of their values."""
    squares = torch.zeros(2, dtype=torch.float64)
    for key, wanted in values.items():
        if model.get_parameter(key).is_floating_point():
            torch.testing.assert_close(model.get_parameter(key).double(), wanted, rtol=2e-7, atol=0, msg=key)
            continue
        actual = held(model, key, wanted)
        assert torch.equal(actual, wanted if exact else in_tiles(wanted.float())), key
        squares += torch.stack([(actual - wanted).square().sum(), wanted.square().sum()])
    assert squares[1] > 0
    return squares


@pytest.mark.filterwarnings("error:moe_mx")
@pytest.mark.parametrize("name", LAYOUTS)
def test_experts_are_exact_or_rounded_once_and_the_rest_is_expanded(name, tmp_path):
    layout = LAYOUTS[name]
    values = published_values(qwen(tmp_path, {MATRICES: layout.weight}, layout.scheme), tmp_path)
    with rounding(not layout.exact):
        model = moe_mx.load_pretrained(tmp_path)
    error, norm = assert_holds(model, values, layout.exact)
    report = model.moe_mx_load_report
    assert report.error == pytest.approx((error / norm).sqrt().item(), 1e-4) and (report.changed == 0) == layout.exact
    assert layout.name in repr(report) and f"held in {layout.held}" in repr(report)
    assert not hasattr(model.config, "quantization_config")
    if layout.held == "e2m1":
        assert model.get_parameter(f"{EXPERTS}.down_proj").nbytes == 4 * 160 * 192 // 2

    floats = moe_mx.load_pretrained(tmp_path, trainable=True)
    for key, wanted in values.items():
        assert floats.get_parameter(key).requires_grad
        torch.testing.assert_close(floats.get_parameter(key).double(), wanted, rtol=2e-7, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:moe_mx")
@pytest.mark.parametrize("name", ["block FP8", "MXFP8", "MXFP4 of DeepSeek", "NVFP4 of ModelOpt", "INT4"])
def test_a_gpu_reads_the_same_bits(name, tmp_path):
    qwen(tmp_path, {MATRICES: LAYOUTS[name].weight}, LAYOUTS[name].scheme)
    for options in ({}, {"format": "e4m3", "trainable": True}):
        model, on_cpu = (moe_mx.load_pretrained(tmp_path, device_map=d, **options) for d in ("cuda", "cpu"))
        expected = on_cpu.state_dict()
        assert all(x.is_cuda and torch.equal(x.cpu(), expected[key]) for key, x in model.state_dict().items())
        assert model.moe_mx_load_report.error == pytest.approx(on_cpu.moe_mx_load_report.error, 1e-4)


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if "config_groups" in layout.scheme])
def test_compressed_tensors_reads_our_fixtures_as_we_mean_them(name):
    library = pytest.importorskip("compressed_tensors")
    group = LAYOUTS[name].scheme["config_groups"]["group_0"]
    tensors, values = LAYOUTS[name].weight(256, 384)
    state = {"weight" + suffix: x for suffix, x in tensors.items() if not suffix.startswith(".")}
    compressor = library.compressors.BaseCompressor.get_value_from_registry(group["format"])
    theirs = compressor.decompress(state, library.quantization.QuantizationScheme(**group))["weight"]
    torch.testing.assert_close(theirs.double(), values, rtol=2**-7, atol=0)  # it works in bfloat16


@pytest.mark.parametrize(
    "name", ["block FP8 of DeepSeek-V4", "small blocks", "MXFP8", "by tensor", "MXFP4 of DeepSeek"]
)
def test_transformers_reads_our_fixtures_as_we_mean_them(name):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors, values = LAYOUTS[name].weight(256, 384)
    codes, scales, *_ = tensors.values()
    assert torch.equal(Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float64), values)


def test_mxfp8_values_that_a_tile_cannot_hold_are_counted(tmp_path):
    qwen(tmp_path, {MATRICES: LAYOUTS["MXFP8"].weight}, LAYOUTS["MXFP8"].scheme)
    tensors = read(tmp_path)
    tensors[WEIGHT + "_scale_inv"][5, 1] -= 40
    write(tmp_path, tensors)
    with pytest.warns(UserWarning, match="rounding changed"):
        report = moe_mx.load_pretrained(tmp_path, config=moe_mx.Config(rounding="floor")).moe_mx_load_report
    assert report.changed == tensors[WEIGHT][5, 32:64].float().count_nonzero() and 0 < report.error < 1e-9


def test_each_piece_of_a_mixed_checkpoint_keeps_what_it_can(tmp_path):
    weights = {
        r"layers\.0.*experts\.1\.up_proj": None,
        r"layers\.0.*experts.*down_proj": LAYOUTS["MXFP4 of DeepSeek"].weight,
        r"layers\.1.*experts": LAYOUTS["MXFP4 of compressed-tensors"].weight,
        r"layers\.2.*experts": None,
        MATRICES: LAYOUTS["block FP8"].weight,
    }
    model = model_of("qwen3_moe", 160, 192, num_hidden_layers=3)
    publish(model, tmp_path, weights, native())
    values = published_values(model, tmp_path)
    up = values[f"{EXPERTS}.gate_up_proj"]
    up[1, 192:] = in_tiles(up[1:2, 192:])[0]
    with rounding(True):
        model = moe_mx.load_pretrained(tmp_path)
    assert_holds(model, values, exact=True)
    assert [reading.held for reading in model.moe_mx_load_report.experts.values()] == ["e4m3", "e2m1"]
    assert 0 < model.moe_mx_load_report.changed <= 192 * 160


def multimodal(family, text, **vision):
    """The class that the published files name, around a tiny text model."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=sizes | vision)
    for name in {"projector_hidden_size", "projection_hidden_size"} & vars(config).keys():
        setattr(config, name, 32)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)


def small(family, **options):
    return tiny_model(family, num_hidden_layers=2, **options)


def minimax_m3():
    return multimodal("minimax_m3_vl", small("minimax_m3_vl"))


def inkling2():
    text = small("inkling2", unpadded_vocab_size=128, swa_num_attention_heads=2, swa_num_key_value_heads=2)
    return multimodal("inkling2", text, projection_hidden_dim=32, text_hidden_size=64)


ROUTED, ATTENTION = r"\.experts\.(?!.*bias)", r"layers\.\d\.(self_)?attn\.(o_proj|wo_b|wo_ud)\.weight"
MODELS = {  # the family, its model, and the layouts of its experts and its attention
    "DeepSeek-V3": ("deepseek_v3", lambda: small("deepseek_v3"), "block FP8", "block FP8"),
    "MiniMax-M2": ("minimax_m2", lambda: small("minimax_m2"), "block FP8", "block FP8"),
    "DeepSeek-V4": ("deepseek_v4", lambda: small("deepseek_v4"), "MXFP4 of DeepSeek", "block FP8 of DeepSeek-V4"),
    "DeepSeek-V4.1": ("deepseek_v4", lambda: small("deepseek_v4"), "MXFP4 of DeepSeek", "small blocks"),
    "MiniMax-M3": ("minimax_m3_vl", minimax_m3, "MXFP8", "MXFP8"),
    "MiniMax-M3.1": ("minimax_m3_vl", minimax_m3, "NVFP4 of compressed-tensors", "MXFP8"),
    "Inkling-2": ("inkling2", inkling2, "MXFP8", None),
    "Mistral Small 4": ("mistral4", lambda: multimodal("mistral3", small("mistral4")), "by tensor", "by tensor"),
    "Kimi K2.5": ("kimi_k25", lambda: multimodal("kimi_k25", small("deepseek_v3")), "INT4", None),
}
# Where a model's files differ from the plain layout: what makes its experts, and more keys of `quantization_config`.
OWN_WAYS = {
    "MiniMax-M3.1": (None, {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}),
    "Inkling-2": (writers.fp8((1, 32), "_scale", torch.uint8), {}),
    "Mistral Small 4": (writers.fp8((None, None), dtype=torch.bfloat16, _activation_scale=torch.tensor(0.5)), {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_copy_of_each_published_model_loads_and_trains(name, tmp_path):
    peft = pytest.importorskip("peft")
    family, build, experts, attention = MODELS[name]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    original, layout, (weight, more) = build(), LAYOUTS[experts], OWN_WAYS.get(name, (None, {}))
    if family == "deepseek_v4":
        original.config.expert_dtype = "fp4"
    weights = {ROUTED: weight or layout.weight, ATTENTION: attention and LAYOUTS[attention].weight}
    publish(original, tmp_path, weights, LAYOUTS[attention or experts].scheme | more)
    assert attention is None or any(x.itemsize == 1 and "attn" in key for key, x in read(tmp_path).items())
    with rounding(not layout.exact):
        model = moe_mx.load_pretrained(tmp_path, dtype=torch.float32)
    assert type(model) is type(original) and "expert_dtype" not in model.config.to_dict()
    assert_holds(model, published_values(original, tmp_path), layout.exact)

    targets = [f"{path}.{name}" for path in model.moe_mx_load_report.experts for name in ("gate_up_proj", "down_proj")]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[], target_parameters=targets))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    tokens, losses = torch.randint(1, 100, (2, 12)), []
    for _ in range(3):
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[0]


@pytest.mark.parametrize("family", ["granitemoe", "llama4"])
def test_experts_may_be_written_apart_where_the_family_stacks_them(family, tmp_path):
    original, layout = model_of(family, 64, 64, num_hidden_layers=1), LAYOUTS["MXFP4 of compressed-tensors"]
    original.save_pretrained(tmp_path)
    path = next(name for name, _ in original.named_modules() if name.endswith(".experts"))
    tensors, values = {key: x for key, x in read(tmp_path).items() if x.ndim < 3}, {}
    for expert, name in itertools.product(range(4), ("gate", "up", "down")):
        parts, values[expert, name] = layout.weight(64, 64)
        tensors |= {f"{path}.{expert}.{name}_proj.weight{suffix}": x for suffix, x in parts.items()}
    write(tmp_path, tensors, layout.scheme)
    codes, floats = (moe_mx.load_pretrained(tmp_path, trainable=flag).get_submodule(path) for flag in (False, True))
    for projection, names in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        wanted = torch.stack([torch.cat([values[expert, name] for name in names]) for expert in range(4)])
        assert torch.equal(held_values(codes, projection), wanted)
        assert torch.equal(getattr(floats, projection), (wanted.mT if family == "llama4" else wanted).float())


def test_a_loaded_model_computes_with_the_published_values(tmp_path):
    original = qwen(tmp_path, {MATRICES: LAYOUTS["MXFP8"].weight}, LAYOUTS["MXFP8"].scheme)
    floats, tokens = type(original).from_pretrained(tmp_path / "floats", dtype=torch.float32), torch.randint(99, (2, 9))
    moe_mx.convert(floats)
    assert_close(moe_mx.load_pretrained(tmp_path)(tokens).logits, floats(tokens).logits, 1e-6)


INT4, NVFP4 = LAYOUTS["INT4"].scheme, LAYOUTS["NVFP4 of ModelOpt"].scheme
STEM, ONE = WEIGHT.removesuffix("weight"), torch.ones(1)
UNKNOWN = {  # the layout, its scheme, tensors to add or drop, and the message
    "GPTQ": ("INT4", {"quant_method": "gptq"}, {}, "quant_method='gptq'"),
    "INT8": ("INT4", compressed("pack-quantized", 8, "int"), {}, "weights='int8'"),
    "MXFP6": ("INT4", INT4 | {"format": "mxfp6-pack-quantized"}, {}, "format='mxfp6-pack-quantized'"),
    "asymmetric": ("INT4", compressed("pack-quantized", 4, "int", symmetric=False), {}, "symmetric=False"),
    "rotated": ("INT4", INT4 | {"transform_config": {"config_groups": {"R1": {}}}}, {}, "transform_config"),
    "sparse": ("INT4", INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
    "groups in a list": ("INT4", INT4 | {"config_groups": [1]}, {}, "is not one of compressed-tensors"),
    "undeclared integers": ("INT4", native(), {}, "weight_packed .* has dtype I32"),
    "zero point": ("INT4", INT4, {WEIGHT + "_zero_point": ONE}, "weight_zero_point .* no part of INT4"),
    "permuted groups": ("INT4", INT4, {WEIGHT + "_g_idx": ONE.int()}, "weight_g_idx .* no part of INT4"),
    "floats too": ("INT4", INT4, {WEIGHT: ONE}, "has both"),
    "AWQ": ("NVFP4 of ModelOpt", NVFP4 | {"quant_algo": "NVFP4_AWQ"}, {}, "quant_algo='NVFP4_AWQ'"),
    "one layer": ("NVFP4 of ModelOpt", NVFP4 | {"quantized_layers": {"a": {"quant_algo": "INT8_SQ"}}}, {}, "INT8_SQ"),
    "smoothed": ("NVFP4 of ModelOpt", NVFP4, {STEM + "pre_quant_scale": ONE}, "pre_quant_scale .* no part of NVFP4"),
    "no outer scale": ("NVFP4 of ModelOpt", NVFP4, {WEIGHT + "_scale_2": None}, "weight_scale_2 must be there"),
    "zero divisor": ("NVFP4 of compressed-tensors", NVFP4, {WEIGHT + "_global_scale": 0 * ONE}, "not finite"),
    "undeclared blocks": ("small blocks of floats", native(), {}, r"has shape \[.*it must be"),
    "no block": ("block FP8", native(block=[0, 128]), {}, r"weight_block_size=\[0, 128\]"),
    "two scales": ("block FP8", native(), {WEIGHT + "_scale": ONE}, "one set of scales"),
    "codes cast to floats": ("by channel", native(), {WEIGHT: torch.ones(64, 64)}, "cast to floats"),
    "the same, of DeepSeek": ("MXFP4 of DeepSeek", native(), {WEIGHT: torch.ones(64, 64)}, f"{STEM}scale"),
    "int8": ("by channel", native(), {WEIGHT: torch.ones(64, 64, dtype=torch.int8)}, "is I8 .* no layout"),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_what_could_be_misread_is_refused_by_name(case, tmp_path):
    name, scheme, changes, message = UNKNOWN[case]
    qwen(tmp_path, {ROUTED: LAYOUTS[name].weight}, scheme, 64, 64)
    write(tmp_path, {key: x for key, x in (read(tmp_path) | changes).items() if x is not None})
    with pytest.raises(ValueError, match=message):
        moe_mx.load_pretrained(tmp_path)


def test_blocks_that_the_config_leaves_open_are_refused(tmp_path):
    scheme = compressed("float-quantized", 8, strategy="block", block_structure=[128, 128])
    scheme["config_groups"]["other"] = {"weights": {"type": "float", "block_structure": [96, 96]}}
    qwen(tmp_path, {ROUTED: writers.fp8((128, 128))}, scheme)
    with pytest.raises(ValueError, match="several blocks"):
        moe_mx.load_pretrained(tmp_path)


def test_modelopt_may_describe_its_files_outside_config_json(tmp_path):
    original = qwen(tmp_path, {ROUTED: LAYOUTS["NVFP4 of ModelOpt"].weight}, None, 64, 64)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with rounding(True):
        assert_holds(moe_mx.load_pretrained(tmp_path), published_values(original, tmp_path), exact=False)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(ValueError, match="W4A8_AWQ"):
        moe_mx.load_pretrained(tmp_path)
