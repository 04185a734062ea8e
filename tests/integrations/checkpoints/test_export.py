"""`export_pretrained` and `moe-mx export`, read back by plain transformers."""

import copy
import json

import pytest
import torch
import transformers
from peft import get_peft_model
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moe_mx
from moe_mx.cli import main
from moe_mx.integrations.checkpoints import shards
from tests.frozen import oracle
from tests.frozen.test_lora import lora, randomized
from tests.helpers import assert_close, devices, error
from tests.integrations.checkpoints.published import held_values, model_of, publish_fp8, publish_mxfp4, read
from tests.integrations.models import EXPERTS, logits

SHARED = moe_mx.Config("shared")


def plain(folder, format="e4m3"):
    expand = transformers.FineGrainedFP8Config if format == "e4m3" else transformers.Mxfp4Config
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=expand(dequantize=True), output_loading_info=True
    )
    assert not any(info.values()), info
    return model.float()


@pytest.mark.parametrize(
    ("family", "hidden", "intermediate", "format", "weights"),
    [
        ("qwen3_moe", 256, 128, "e4m3", "e4m3"),
        ("qwen3_moe", 64, 32, "e4m3", "e2m1"),
        ("mixtral", 128, 256, "e4m3", "e4m3"),
        ("gpt_oss", 160, 96, "e2m1", "e2m1"),
    ],
)
def test_plain_transformers_gives_the_trained_logits(
    family, hidden, intermediate, format, weights, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    model = model_of(family, hidden, intermediate, tie_word_embeddings=family == "mixtral")
    moe_mx.convert(model, moe_mx.Config("shared", weights=weights))
    state = copy.deepcopy(model.state_dict())
    report = moe_mx.export_pretrained(model, tmp_path / "out", format)
    assert len(report.experts) == 2 and report.survived is None and len(list((tmp_path / "out").glob("model-*"))) > 1
    assert all(torch.equal(x, state[key]) for key, x in model.state_dict().items())

    served = plain(tmp_path / "out", format)
    moe_mx.convert(served, SHARED)
    assert torch.equal(logits(served), logits(model))
    assert torch.equal(logits(moe_mx.load_pretrained(tmp_path / "out", config=SHARED)), logits(model))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_the_fp8_modules_of_transformers_get_our_codes(family, tmp_path, monkeypatch):
    """It builds those only where it finds a GPU."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = model_of(family, 256, 128)
    moe_mx.quantize_experts(model)
    report = moe_mx.export_pretrained(model, tmp_path)
    assert ("stacks its experts" in str(report)) == (family == "granitemoe")
    served, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()), info
    ours, theirs = (m.get_submodule(report.experts[1]) for m in (model, served))
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(theirs, name).view(torch.uint8), getattr(ours, name))
        assert torch.equal(getattr(theirs, f"{name}_scale_inv"), (getattr(ours, f"{name}_scales") - 127.0).exp2())
    assert torch.equal(logits(moe_mx.load_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
def test_published_experts_leave_as_they_came(format, tmp_path):
    publish_fp8(tmp_path / "in", hidden=160, intermediate=192) if format == "e4m3" else publish_mxfp4(tmp_path / "in")
    moe_mx.export_pretrained(moe_mx.load_pretrained(tmp_path / "in"), tmp_path / "out", format)
    before, after = ({k: x for k, x in read(tmp_path / name).items() if ".experts." in k} for name in ("in", "out"))
    assert before.keys() == after.keys()
    for key, x in before.items():
        assert x.dtype == after[key].dtype and torch.equal(x.view(torch.uint8), after[key].view(torch.uint8)), key


def test_the_config_names_every_matrix_that_stays_in_floats(tmp_path):
    model = model_of("mixtral")
    moe_mx.convert(model, filter=lambda name, _: name == EXPERTS[1])
    moe_mx.export_pretrained(model, tmp_path)
    scheme, tensors = json.loads((tmp_path / "config.json").read_text())["quantization_config"], read(tmp_path)
    floats = {
        key.removesuffix(".weight")
        for key, x in tensors.items()
        if x.ndim == 2 and key.endswith(".weight") and x.itemsize > 1
    }
    assert {"lm_head", "model.layers.0.block_sparse_moe.experts.0.w1"} <= floats <= set(scheme["ignored_layers"])
    assert scheme["ignored_layers"] == scheme["modules_to_not_convert"]
    assert EXPERTS[0] in scheme["ignored_layers"] and not any("1.mlp.experts" in x for x in scheme["ignored_layers"])
    assert tensors["model.layers.1.block_sparse_moe.experts.3.w3.weight"].dtype == torch.float8_e4m3fn


@devices
@pytest.mark.parametrize("base", ["e4m3", "float scales", "e2m1", "masters"])
def test_the_report_says_how_much_of_an_update_survives(device, base, tmp_path):
    format = "e2m1" if base == "e2m1" else "e4m3"
    if base == "masters":
        model_of().save_pretrained(tmp_path / "in")
    elif base == "e2m1":
        publish_mxfp4(tmp_path / "in", spread=0)
    else:
        publish_fp8(tmp_path / "in", "ue8m0" if base == "e4m3" else "float32")
    model = moe_mx.load_pretrained(tmp_path / "in", device_map=device)
    model = randomized(get_peft_model(model, lora(names=["down_proj"])), 0.02 if base == "e2m1" else 0.008)
    update = model.get_base_model().get_submodule(EXPERTS[0]).get_delta_weight("default").detach().cpu().double()
    update = update.mT if base == "e2m1" else update

    values, reports = {}, {}
    for merge in (False, True, "stochastic"):
        reports[merge] = moe_mx.export_pretrained(model, tmp_path / str(merge), format, merge=merge)
        values[merge] = held_values(
            moe_mx.load_pretrained(tmp_path / str(merge)).get_submodule(EXPERTS[0]), "down_proj"
        )
    assert "the adapters are left out" in str(reports[False])
    for merge in (True, "stochastic"):
        share = ((values[merge] - values[False]) * update).sum() / update.square().sum()
        assert reports[merge].survival[f"{EXPERTS[0]}.down_proj"].share == pytest.approx(share.item(), abs=1e-3)
        assert f"{reports[merge].survived:.0%} of the adapters' update" in str(reports[merge])
    assert reports["stochastic"].survived == pytest.approx(1, abs=0.1)
    if base == "masters":
        assert reports[True].survived == pytest.approx(1, abs=0.1)
    else:
        assert reports[True].survived < 0.5 and "stochastic" in str(reports[True])
        assert (values[True] == values[False]).double().mean() > 0.8  # the base is not rounded again


def test_every_kind_of_adapter_is_merged_as_peft_merges_it(tmp_path):
    model = model_of(tie_word_embeddings=True)
    moe_mx.quantize_experts(model)
    config = lora(modules=["q_proj", "lm_head"], modules_to_save=["input_layernorm"])
    model = randomized(get_peft_model(model, config), 1.0)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            torch.nn.init.normal_(parameter)
    before = logits(model)
    moe_mx.export_pretrained(model, tmp_path, merge=True)
    assert torch.equal(logits(model), before)

    served, head = plain(tmp_path).state_dict(), model.get_base_model().lm_head
    assert_close(served["lm_head.weight"], head.weight + head.get_delta_weight("default"), 1e-6)
    assert torch.equal(served["model.embed_tokens.weight"], head.weight)
    for key, x in model.merge_and_unload().state_dict().items():
        if ".experts." in key:
            assert error(served[key], x) < 1.1 * error(oracle.in_tiles(x), x)
        elif ".layers." in key:
            assert torch.equal(served[key], x), key


@pytest.mark.parametrize(
    ("family", "intermediate", "format", "reason"),
    [
        ("qwen3_moe", 96, "e4m3", "intermediate size, 96, is no multiple of 128"),
        ("qwen3_moe", 128, "e2m1", "only gpt-oss"),
        ("gpt_oss", 128, "e4m3", "no place for the experts' biases; use format='e2m1'"),
        ("gpt_oss", 48, "e2m1", "multiple of 32"),
        ("llama4", 128, "e4m3", r"\[experts, in, out\]"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(family, intermediate, format, reason, tmp_path):
    model = model_of(family, 128, intermediate)
    moe_mx.convert(model)
    with pytest.raises(ValueError, match=reason):
        moe_mx.export_pretrained(model, tmp_path / "out", format)
    assert not any(tmp_path.iterdir())


def test_an_export_overwrites_nothing_and_is_whole_or_absent(tmp_path):
    class Tokenizer:
        def __init__(self, meanwhile):
            self.save_pretrained = lambda _: meanwhile()

    def fail():
        raise OSError("No space left on device")

    def race():
        out.mkdir()
        (out / "config.json").write_text("mine")

    model, out = model_of(), tmp_path / "out"
    with pytest.raises(OSError, match="No space"):
        moe_mx.export_pretrained(model, out, tokenizer=Tokenizer(fail))
    assert not any(tmp_path.iterdir())
    with pytest.raises(OSError, match="not empty"):
        moe_mx.export_pretrained(model, out, tokenizer=Tokenizer(race))
    for taken in (out, out / "config.json"):
        with pytest.raises(FileExistsError, match="overwrites nothing"):
            moe_mx.export_pretrained(model, taken)
    assert sorted(tmp_path.rglob("*")) == [out, out / "config.json"] and (out / "config.json").read_text() == "mine"


def test_the_command(tmp_path, capsys):
    def export(*args):
        return main(["export", "--device", "cpu", *map(str, args)])

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model_of().save_pretrained(base)
    model = randomized(get_peft_model(moe_mx.load_pretrained(base, format="e4m3"), lora()))
    model.save_pretrained(adapter)
    assert export("--model", base, "--adapter", adapter, "--out", tmp_path / "a") == 0
    assert "survives rounding" in capsys.readouterr().out
    moe_mx.export_pretrained(model, tmp_path / "b", merge="stochastic")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()

    model_of(intermediate=256).save_pretrained(tmp_path / "wider")
    model_of(num_hidden_layers=1).save_pretrained(tmp_path / "shallower")
    for args, message in [
        (("--model", base, "--out", tmp_path / "a"), "overwrites nothing"),
        (("--model", base, "--out", tmp_path / "c", "--format", "e2m1"), "only gpt-oss"),
        (("--model", base, "--out", tmp_path / "c", "--adapter", base), "has no adapter_config.json"),
        (("--model", tmp_path / "wider", "--out", tmp_path / "c", "--adapter", adapter), "not of this model"),
        (("--model", tmp_path / "shallower", "--out", tmp_path / "c", "--adapter", adapter), "not of this model"),
    ]:
        assert export(*args) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "c").exists()
