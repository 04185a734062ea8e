"""`load_pretrained` on checkpoints in the published layouts, sound and damaged."""

import json
import shutil

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_mx
from moe_mx.formats import codes
from tests.integrations.checkpoints import published
from tests.integrations.checkpoints.published import held_values, model_of, publish_fp8, publish_mxfp4
from tests.integrations.families import loss_of, tiny_model

EXPERTS = "model.layers.1.mlp.experts"
WEIGHT = f"{EXPERTS}.2.up_proj.weight"


def assert_same_state(model, other):
    state, others = model.state_dict(), other.state_dict()
    assert state.keys() == others.keys()
    assert all(x.dtype == others[key].dtype and torch.equal(x, others[key]) for key, x in state.items())


def test_transformers_reads_our_fixtures_as_we_mean_them(tmp_path):
    """Its FP8 reader misjudges partial blocks, so those sizes are whole."""
    for name, values in [
        ("fp8", publish_fp8(tmp_path / "fp8", hidden=256, intermediate=256)),
        ("fp4", {key: x.mT for key, x in publish_mxfp4(tmp_path / "fp4").items()}),
    ]:
        expand = transformers.FineGrainedFP8Config if name == "fp8" else transformers.Mxfp4Config
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / name, dtype=torch.float32, quantization_config=expand(dequantize=True)
        )
        assert all(torch.equal(model.get_parameter(key).float(), x.float()) for key, x in values.items())


@pytest.mark.parametrize("scales", ["float32", "bfloat16", "ue8m0"])
def test_block_fp8_keeps_its_values_and_expands_the_rest(scales, tmp_path):
    values = publish_fp8(tmp_path, scales, hidden=160, intermediate=192)
    model = moe_mx.load_pretrained(tmp_path)
    assert type(model) is transformers.Qwen3MoeForCausalLM and not hasattr(model.config, "quantization_config")
    for key, exact in values.items():
        path, _, name = key.rpartition(".")
        if name == "weight":
            assert torch.equal(model.get_parameter(key), exact.float())
        else:
            held = held_values(model.get_submodule(path), name)
            held = held[..., :192] if name == "down_proj" else torch.cat([held[:, :192], held[:, 256:448]], 1)
            assert torch.equal(held, exact)


def test_mxfp4_keeps_its_bytes(tmp_path):
    values = publish_mxfp4(tmp_path)
    model = moe_mx.load_pretrained(tmp_path, dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16
    for key, exact in values.items():
        path, _, name = key.rpartition(".")
        assert torch.equal(held_values(model.get_submodule(path), name), exact)


@pytest.mark.parametrize("layout", ["fp8", "mxfp4"])
def test_trainable_weights_are_the_published_values(layout, tmp_path):
    fp8 = layout == "fp8"
    values = publish_fp8(tmp_path, hidden=160, intermediate=192) if fp8 else publish_mxfp4(tmp_path)
    model = moe_mx.load_pretrained(tmp_path, trainable=True)
    for key, exact in values.items():
        weight = model.get_parameter(key)
        assert weight.requires_grad and torch.equal(weight if fp8 else weight.mT, exact.float())


@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "llama4"])
def test_floats_are_quantized_as_they_are_read_and_saved_as_codes(family, format, tmp_path):
    model = model_of(family, 160, 96)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "floats", max_shard_size="300KB")
    loaded = moe_mx.load_pretrained(tmp_path / "floats", format=format)
    moe_mx.quantize_experts(model, format)
    assert_same_state(loaded, model)
    assert loaded.generation_config.max_new_tokens == 7

    loaded.save_pretrained(tmp_path / "codes")
    assert_same_state(moe_mx.load_pretrained(tmp_path / "codes"), model)
    with pytest.raises(ValueError, match="transformers cannot read these experts"):
        type(model).from_pretrained(tmp_path / "codes")


def test_padded_experts_with_float_scales_are_saved_whole(tmp_path):
    values = publish_fp8(tmp_path / "published", hidden=160, intermediate=192)
    model = moe_mx.load_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(moe_mx.load_pretrained(tmp_path / "saved"), model)
    weight = moe_mx.load_pretrained(tmp_path / "saved", trainable=True).get_parameter(f"{EXPERTS}.gate_up_proj")
    assert weight.requires_grad and torch.equal(weight, values[f"{EXPERTS}.gate_up_proj"].float())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_bfloat16_keeps_its_precision_in_trainable_codes(family, tmp_path):
    model = model_of(family, 160, 96).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    loaded = moe_mx.load_pretrained(tmp_path, format="e4m3", trainable=True)
    assert all(p.requires_grad and p.dtype == torch.bfloat16 for p in loaded.parameters())
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        w = model.get_parameter(key).detach().double()
        error = loaded.get_parameter(key).floats() - (w.mT if family == "gpt_oss" else w)
        assert error.norm() < 2**-12 * w.norm()  # bfloat16's own rounding is about 2^-9
    moe_mx.quantize_experts(model, trainable=True)
    assert_same_state(loaded, model)


@pytest.mark.filterwarnings("error:moe_mx")
@pytest.mark.parametrize("layout", ["fp8", "mxfp4"])
def test_published_codes_train_from_their_exact_values_and_are_saved_whole(layout, tmp_path):
    values = publish_fp8(tmp_path, hidden=160, intermediate=192) if layout == "fp8" else publish_mxfp4(tmp_path)
    model, key = moe_mx.load_pretrained(tmp_path, format="e4m3", trainable=True), f"{EXPERTS}.down_proj"
    depth = values[key].shape[2]
    assert torch.equal(model.get_parameter(key).floats()[..., :depth], values[key].float())
    frozen = moe_mx.load_pretrained(tmp_path)
    moe_mx.quantize_experts(frozen, trainable=True)
    assert_same_state(model, frozen)

    optimizer, tokens = moe_mx.TileAdafactor(model.parameters(), 1e-4), torch.randint(99, (2, 16))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    trained = model.get_parameter(key)
    assert trained.remainder.any()
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(moe_mx.load_pretrained(tmp_path / "saved", format="e4m3", trainable=True), model)
    floats = moe_mx.load_pretrained(tmp_path / "saved", trainable=True).get_parameter(key)
    assert torch.equal(floats if layout == "fp8" else floats.mT, trained.floats()[..., :depth])
    assert torch.equal(moe_mx.load_pretrained(tmp_path / "saved").get_parameter(key), trained.codes)


class LargestFloats(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        floats = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        made = [x.numel() for x in floats if not x.is_meta and not func.is_view and x.itemsize > 1]
        self.largest = max([self.largest, *made])
        return result


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_no_projection_is_ever_whole_in_floats(family, tmp_path, monkeypatch):
    model_of(family, 128, 256).save_pretrained(tmp_path)
    monkeypatch.setattr(codes, "VALUES_AT_ONCE", 1)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    with LargestFloats() as seen:
        moe_mx.load_pretrained(tmp_path, format="e4m3")
    assert seen.largest == 2 * 256 * 128  # one expert's gate and up


def test_options_reach_transformers_and_convert(tmp_path):
    publish_fp8(tmp_path)
    config = moe_mx.Config(scales="shared")
    with pytest.warns(UserWarning, match="stay in e4m3"):
        model = moe_mx.load_pretrained(
            str(tmp_path), format="e2m1", config=config, use_cache=False, attn_implementation="eager", device_map="cpu"
        )
    assert model.get_submodule(EXPERTS).moe_mx_config == config and model.name_or_path == str(tmp_path)
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    with pytest.raises(ValueError, match="format is 'e2m1', but with trainable=True"):
        moe_mx.load_pretrained(tmp_path, format="e2m1", trainable=True)
    with pytest.raises(ValueError, match="Config has weights='e2m1'"):
        moe_mx.load_pretrained(tmp_path, format="e4m3", trainable=True, config=moe_mx.Config(weights="e2m1"))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    publish_fp8(folder)
    return folder


def edited(changes):
    """`changes` maps a tensor's name to a function of it, or to None to drop it."""

    def edit(folder):
        tensors = published.read(folder)
        tensors |= {key: change and change(tensors[key]) for key, change in changes.items()}
        published.write(folder, {key: x for key, x in tensors.items() if x is not None})

    return edit


def scheme(**changes):
    return lambda folder: published.write(folder, published.read(folder), published.FP8 | changes)


def index(weight_map):
    return lambda folder: (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


SHARD, SCALE = "model-00002-of-00003.safetensors", WEIGHT + "_scale_inv"
DAMAGE = {
    "cut shard": (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]), f"{SHARD} is damaged"),
    "git-lfs pointer": (lambda f: (f / SHARD).write_text("version 1\noid sha256:0"), f"{SHARD} is damaged"),
    "lost shard": (lambda f: (f / SHARD).unlink(), f"has no {SHARD}"),
    "lost index": (lambda f: (f / "model.safetensors.index.json").unlink(), "has no model.safetensors or"),
    "index of a list": (index([1]), "index.json is damaged"),
    "index that leaves the folder": (index({"a": f"../{SHARD}"}), "outside its folder"),
    "index of another model": (index({"other": SHARD}), f"other is missing from {SHARD}"),
    "no scale": (edited({SCALE: None}), f"{SCALE} is missing"),
    "no codes": (edited({WEIGHT: None}), f"{SCALE} .* codes are missing"),
    "no expert": (edited({WEIGHT: None, SCALE: None}), f"expert 2 of {EXPERTS}.gate_up_proj is missing"),
    "no norm": (edited({"model.norm.weight": None}), "missing .* model.norm.weight"),
    "NaN scale": (edited({SCALE: lambda x: x * torch.nan}), f"{SCALE} .* not finite"),
    "other blocks": (edited({SCALE: lambda x: x.repeat(2, 2)}), rf"{SCALE} .* must be \[1, 1\]"),
    "other width": (edited({WEIGHT: lambda x: x[:64]}), f"{WEIGHT} .* does not fit config.json"),
    "e5m2": (edited({WEIGHT: lambda x: x.view(torch.float8_e5m2), SCALE: None}), f"{WEIGHT} .* F8_E5M2"),
    "awq": (scheme(quant_method="awq"), "quant_method='awq'"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(damage, sound, tmp_path):
    spoil, message = DAMAGE[damage]
    spoil(shutil.copytree(sound, tmp_path / "copy"))
    with pytest.raises(ValueError, match=message):
        moe_mx.load_pretrained(tmp_path / "copy")


@pytest.mark.parametrize("beside_the_model", [True, False])
def test_an_adapter_is_not_left_out_in_silence(beside_the_model, sound, tmp_path):
    """`from_pretrained` would attach it."""
    if beside_the_model:
        shutil.copytree(sound, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"holds an adapter.*--adapter"):
        moe_mx.load_pretrained(tmp_path)


def test_a_config_of_no_known_kind_is_named(sound):
    with pytest.raises(TypeError, match="config is a str, but must be"):
        moe_mx.load_pretrained(sound, config=str(sound))


@pytest.mark.parametrize("way", ["load_pretrained", "quantize_experts"])
def test_weights_that_transformers_cuts_from_one_tensor_can_step_in_backward(way, tmp_path):
    if not hasattr(transformers, "LaraMiniForCausalLM"):
        pytest.skip("needs a family whose files join dense weights")
    tiny_model("lara_mini", num_hidden_layers=2).save_pretrained(tmp_path)
    results = []
    for in_backward in (False, True):
        if way == "load_pretrained":
            model = moe_mx.load_pretrained(tmp_path, format="e4m3", trainable=True)
        else:
            moe_mx.quantize_experts(
                model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path), trainable=True
            )
        optimizer = moe_mx.TileAdafactor(model.parameters(), 1e-2, in_backward=in_backward)
        loss_of(model, torch.arange(16)[None]).backward()
        optimizer.step()
        results.append(model)
    assert_same_state(*results)
