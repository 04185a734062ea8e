"""Each format of `export_pretrained`, read back by plain transformers or by compressed-tensors."""

import copy

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moe_mx
from tests.frozen import oracle
from tests.integrations.checkpoints.published import held_values, model_of, publish_fp8, publish_mxfp4, read
from tests.integrations.checkpoints.writing.reading import command, config_of, experts_of, plain
from tests.integrations.models import EXPERTS, logits

SHARED = moe_mx.Config("shared")


@pytest.mark.parametrize(
    ("family", "hidden", "intermediate", "format", "config"),
    [
        ("qwen3_moe", 256, 128, "e4m3", SHARED),
        ("qwen3_moe", 64, 32, "e4m3", moe_mx.Config("shared", weights="e2m1")),
        ("mixtral", 128, 256, "e4m3", SHARED),
        ("qwen3_moe", 160, 96, "mxfp8", SHARED),
        ("mixtral", 160, 96, "mxfp8", moe_mx.Config("strict")),
        ("gpt_oss", 160, 96, "e2m1", moe_mx.Config("shared", weights="e2m1")),
        ("mixtral", 160, 96, "e2m1", moe_mx.Config("shared", weights="e2m1")),
    ],
)
def test_plain_transformers_gives_the_trained_logits(
    family, hidden, intermediate, format, config, tmp_path, monkeypatch
):
    monkeypatch.setattr("moe_mx.integrations.checkpoints.writing.files.SHARD_BYTES", 100_000)
    model = model_of(family, hidden, intermediate, tie_word_embeddings=family == "mixtral")
    moe_mx.convert(model, config)
    state = copy.deepcopy(model.state_dict())
    report = moe_mx.export_pretrained(model, tmp_path, format)
    assert len(report.experts) == 2 and report.survived is None and len(list(tmp_path.glob("model-*"))) > 1
    assert all(torch.equal(x, state[key]) for key, x in model.state_dict().items())

    assert len({file.stat().st_mode for file in tmp_path.glob("*.*")}) == 1
    served = model_of(family, hidden, intermediate)
    served.load_state_dict(plain(tmp_path).state_dict())
    moe_mx.convert(served, moe_mx.Config(config.scales))
    assert torch.equal(logits(served), logits(model))
    if config.scales == "shared":
        assert torch.equal(logits(moe_mx.load_pretrained(tmp_path, config=SHARED)), logits(model))


def test_the_fp8_modules_of_transformers_get_our_codes(tmp_path, monkeypatch):
    """It builds those only where it finds a GPU."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = model_of("qwen3_moe", 256, 128)
    moe_mx.quantize_experts(model)
    moe_mx.export_pretrained(model, tmp_path)
    served, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()), info
    ours, theirs = (m.get_submodule(EXPERTS[1]) for m in (model, served))
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(theirs, name).view(torch.uint8), getattr(ours, name))
        assert torch.equal(getattr(theirs, f"{name}_scale_inv"), (getattr(ours, f"{name}_scales") - 127.0).exp2())


@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
def test_published_experts_leave_as_they_came_by_the_plain_command(format, tmp_path):
    publish_fp8(tmp_path / "in", hidden=256, intermediate=96) if format == "e4m3" else publish_mxfp4(tmp_path / "in")
    assert command("--model", tmp_path / "in", "--out", tmp_path / "out") == 0
    before, after = ({k: x for k, x in read(tmp_path / name).items() if ".experts." in k} for name in ("in", "out"))
    assert before.keys() == after.keys()
    for key, x in before.items():
        assert x.dtype == after[key].dtype and torch.equal(x.view(torch.uint8), after[key].view(torch.uint8)), key


@pytest.mark.parametrize(
    ("family", "hidden", "intermediate", "held", "expected"),
    [
        ("gpt_oss", 64, 32, None, "e2m1"),
        ("gpt_oss", 64, 32, "e4m3", "bf16"),
        ("qwen3_moe", 64, 32, None, "e4m3"),
        ("qwen3_moe", 64, 32, "e2m1", "e2m1"),
        ("qwen3_moe", 192, 128, "e4m3", "bf16"),
        ("granitemoe", 128, 128, "e4m3", "bf16"),
        ("llama4", 128, 64, "e4m3", "bf16"),
    ],
)
def test_the_default_format_is_one_that_transformers_reads_rightly(
    family, hidden, intermediate, held, expected, tmp_path
):
    model = model_of(family, hidden, intermediate)
    wanted = copy.deepcopy(model)
    for name, x in wanted.named_parameters():
        if ".experts." in name and name.endswith("_proj"):
            w = x.data.mT if family in ("gpt_oss", "llama4") else x.data
            w.copy_(oracle.ROUNDED[held or expected](w))
    if held:
        moe_mx.quantize_experts(model, held)
    report = moe_mx.export_pretrained(model, tmp_path)
    assert torch.equal(experts_of(plain(tmp_path)), experts_of(wanted))
    assert report.format == expected and ("the format is bf16, since" in str(report)) == (expected == "bf16")


@pytest.mark.parametrize(
    ("family", "hidden", "intermediate", "format", "reason"),
    [
        ("qwen3_moe", 128, 96, "e4m3", "'bf16' or 'mxfp8' or 'e2m1'.*intermediate size, 96, is no multiple of 128"),
        ("qwen3_moe", 192, 128, "e4m3", "128 x 192 end in partial blocks"),
        ("granitemoe", 128, 128, "e4m3", "stacks its experts"),
        ("granitemoehybrid", 128, 128, "e4m3", "stacks its experts"),
        ("gpt_oss", 128, 128, "e4m3", "'bf16' or 'e2m1'.*no place for the experts' biases"),
        ("gpt_oss", 128, 48, "e2m1", "multiple of 32"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(family, hidden, intermediate, format, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        moe_mx.export_pretrained(model_of(family, hidden, intermediate), tmp_path / "out", format)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "format"), [("granitemoehybrid", "mxfp8"), ("llama4", "e2m1")])
def test_stacked_experts_get_the_names_that_vllm_reads_and_transformers_refuses_them(family, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    model = model_of(family, 128, 96)
    moe_mx.quantize_experts(model, "e2m1" if format == "e2m1" else "e4m3")
    moe_mx.convert(model, SHARED)
    path = moe_mx.export_pretrained(model, tmp_path, format).experts[1]
    tensors, settings = read(tmp_path), config_of(tmp_path)["quantization_config"]
    gate, up = held_values(model.get_submodule(path), "gate_up_proj")[3].chunk(2)
    down = held_values(model.get_submodule(path), "down_proj")[3]
    for name, wanted in {"gate_proj": gate, "up_proj": up, "down_proj": down}.items():
        state = {key.rpartition(".")[2]: x for key, x in tensors.items() if key.startswith(f"{path}.3.{name}.")}
        if format == "e2m1":
            scheme = QuantizationConfig.model_validate(settings).config_groups["group_0"]
            values = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"]
        else:
            values = state["weight"].double() * (state["weight_scale"] - 127.0).exp2().repeat_interleave(32, 1)
        assert torch.equal(values.double(), wanted)
    if family == "granitemoehybrid":
        assert "model.layers.0.mixer.in_proj" in settings["ignored_layers"]
    with pytest.raises(ValueError, match=r"Use moe_mx\.load_pretrained"):
        type(model).from_pretrained(tmp_path)
    assert torch.equal(logits(moe_mx.load_pretrained(tmp_path, config=SHARED)), logits(model))


def test_the_config_names_every_matrix_that_stays_in_floats(tmp_path):
    model = model_of("mixtral")
    moe_mx.convert(model, filter=lambda name, _: name == EXPERTS[1])
    moe_mx.export_pretrained(model, tmp_path)
    scheme, tensors = config_of(tmp_path)["quantization_config"], read(tmp_path)
    floats = {
        key.removesuffix(".weight")
        for key, x in tensors.items()
        if x.ndim == 2 and key.endswith(".weight") and x.itemsize > 1
    }
    assert {"lm_head", "model.layers.0.block_sparse_moe.experts.0.w1"} <= floats <= set(scheme["ignored_layers"])
    assert scheme["ignored_layers"] == scheme["modules_to_not_convert"]
    assert EXPERTS[0] in scheme["ignored_layers"] and not any("1.mlp.experts" in x for x in scheme["ignored_layers"])
    assert tensors["model.layers.1.block_sparse_moe.experts.3.w3.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (lambda: model_of(decoder_sparse_step=2), ["0.mlp.gate_up_proj", "1.self_attn.qkv_proj"]),
        (
            lambda: model_of("deepseek_v3", moe_intermediate_size=128),
            ["1.self_attn.fused_qkv_a_proj", "1.mlp.shared_experts.gate_up_proj"],
        ),
    ],
)
def test_the_config_names_the_layers_that_vllm_fuses(make, fused, tmp_path):
    """vLLM skips a layer that is listed exactly, and experts that are part of a listed name. Others skip by prefix."""
    moe_mx.export_pretrained(make(), tmp_path, "e4m3")
    skipped = config_of(tmp_path)["quantization_config"]["ignored_layers"]
    assert {f"model.layers.{name}" for name in fused} <= set(skipped)
    assert not any(EXPERTS[1] in name or name in EXPERTS[1] for name in skipped)


@pytest.mark.parametrize(("inner", "options"), [(False, {}), (True, {}), (False, {"trainable": True})])
def test_plain_transformers_refuses_saved_codes(inner, options, tmp_path):
    model = model_of()
    moe_mx.quantize_experts(model, **options)
    saved = model.model if inner else model
    saved.save_pretrained(tmp_path / "codes")
    with pytest.raises(ValueError, match=r"Use moe_mx\.load_pretrained"):
        type(saved).from_pretrained(tmp_path / "codes")
    if not inner:
        assert torch.equal(logits(moe_mx.load_pretrained(tmp_path / "codes")), logits(model))
        assert command("--model", tmp_path / "codes", "--out", tmp_path / "out") == 0
        assert torch.equal(logits(moe_mx.load_pretrained(tmp_path / "out")), logits(model))
