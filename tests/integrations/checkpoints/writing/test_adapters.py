"""However an adapter was attached or merged, an export holds the tuning, or raises and names the way out."""

import peft
import pytest
import torch
import transformers

import moe_mx
from tests.frozen import oracle
from tests.frozen.test_lora import lora, randomized
from tests.helpers import assert_close, devices, error
from tests.integrations.checkpoints.published import model_of, publish_fp8, publish_mxfp4, read
from tests.integrations.checkpoints.writing.reading import command, experts_of, kept, plain, tuned, typical_error
from tests.integrations.models import logits


def published(kind, folder):
    """Returns the values of the experts."""
    if kind == "e2m1":
        publish_mxfp4(folder, spread=0)
    elif kind in ("e4m3", "float scales"):
        publish_fp8(folder, "ue8m0" if kind == "e4m3" else "float32")
    else:
        model_of("llama4" if kind == "llama4" else "qwen3_moe").bfloat16().save_pretrained(folder)
    return experts_of(plain(folder))


@pytest.mark.parametrize("how", ["PeftModel", "add_adapter", "merged", "compiled", "prompt"])
def test_a_model_with_adapters_must_say_what_to_do_with_them(how, tmp_path):
    model = model_of()
    base = {key: x.bfloat16() for key, x in model.state_dict().items()}
    if how == "add_adapter":
        model.add_adapter(lora(modules=["q_proj"]))
    else:
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(model, prompt if how == "prompt" else lora(modules=["q_proj"]))
    expected = logits(randomized(model, 0.5))
    if how == "merged":
        model.merge_adapter()
    model = torch.compile(model) if how == "compiled" else model
    with pytest.raises(ValueError, match="pass merge=True"):
        moe_mx.export_pretrained(model, tmp_path / "out")
    with pytest.raises(ValueError, match="pass merge=True"):
        moe_mx.export_tensors(model, "bf16")

    if how == "prompt":
        with pytest.raises(ValueError, match="cannot be merged"):
            moe_mx.export_pretrained(model, tmp_path / "with", merge=True)
    else:
        moe_mx.export_pretrained(model, tmp_path / "with", merge=True)
        assert typical_error(logits(plain(tmp_path / "with")), expected) < 0.02
    if how == "merged":
        with pytest.raises(ValueError, match="merged into the weights already"):
            moe_mx.export_pretrained(model, tmp_path / "without", merge=False)
    else:
        moe_mx.export_pretrained(model, tmp_path / "without", "bf16", merge=False)
        served = plain(tmp_path / "without")
        assert all(torch.equal(x, base[key].float()) for key, x in served.state_dict().items())
        assert how == "prompt" or typical_error(logits(served), expected) > 0.2


def test_adapters_that_are_disabled_or_not_finite_are_refused(tmp_path):
    model = peft.get_peft_model(model_of(), lora())
    with model.disable_adapter(), pytest.raises(ValueError, match="adapters are disabled"):
        moe_mx.export_pretrained(model, tmp_path / "out", merge=True)
    next(x for key, x in model.named_parameters() if "lora_B" in key).data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        moe_mx.export_pretrained(model, tmp_path / "out", merge=True)
    assert not any(tmp_path.iterdir())


@devices
@pytest.mark.parametrize("kind", ["e4m3", "float scales", "e2m1", "masters", "llama4", "llama4 unconverted"])
def test_bf16_keeps_a_small_update_with_little_noise(device, kind, tmp_path):
    before = published(kind.removesuffix(" unconverted"), tmp_path / "in")
    load = plain if kind.endswith("unconverted") else moe_mx.load_pretrained
    model, update = tuned(load(tmp_path / "in").to(device), 0.005, before)
    report = moe_mx.export_pretrained(model, tmp_path / "out", merge=True)
    share, noise = kept(experts_of(plain(tmp_path / "out")), before, update)
    assert 0.9 < share < 1.05 and noise < 0.5
    assert report.format == "bf16" and report.survived == pytest.approx(share, abs=0.01)
    assert {x.dtype for x in read(tmp_path / "out").values() if x.ndim > 1} == {torch.bfloat16}


@devices
@pytest.mark.parametrize(
    ("kind", "format", "size"),
    [
        ("e4m3", "e4m3", 0.005),
        ("float scales", "e4m3", 0.005),
        ("e4m3", "mxfp8", 0.005),
        ("e2m1", "e2m1", 0.02),
        ("e4m3", "bf16", 0.0002),
    ],
)
def test_the_user_is_told_how_much_of_an_update_survives(device, kind, format, size, tmp_path):
    before = published(kind, tmp_path / "in")
    model, update = tuned(moe_mx.load_pretrained(tmp_path / "in", device_map=device), size, before)
    with pytest.warns(UserWarning, match=r"keeps only \d+% .* merge='stochastic' keeps all"):
        nearest = moe_mx.export_pretrained(model, tmp_path / "nearest", format, merge=True)
    stochastic = moe_mx.export_pretrained(model, tmp_path / "stochastic", format, merge="stochastic")
    for report in (nearest, stochastic):
        share, _ = kept(experts_of(plain(report.folder)), before, update)
        assert report.survived == pytest.approx(share, abs=1e-3)
        assert f"{report.survived:.0%} of the adapters' update" in str(report)
    assert nearest.survived < 0.5 and stochastic.survived == pytest.approx(1, abs=0.1)
    assert (experts_of(plain(nearest.folder)) == before).double().mean() > 0.8  # the base is not rounded again


@pytest.mark.parametrize("kind", ["e4m3", "e2m1"])
def test_an_update_that_peft_has_merged_into_codes_is_kept(kind, tmp_path):
    before = published(kind, tmp_path / "in")
    model, update = tuned(moe_mx.load_pretrained(tmp_path / "in"), 0.005 if kind == "e4m3" else 0.02, before)
    model = model.merge_and_unload()
    moe_mx.export_pretrained(model, tmp_path / "stochastic", kind, merge="stochastic")
    assert kept(experts_of(plain(tmp_path / "stochastic")), before, update)[0] == pytest.approx(1, abs=0.1)

    moe_mx.export_pretrained(model, tmp_path / "default")
    model.save_pretrained(tmp_path / "saved")
    assert command("--model", tmp_path / "saved", "--out", tmp_path / "command") == 0
    assert torch.equal(logits(model), logits(plain(tmp_path / "saved")))  # no pass rounds the update away
    for name in ("default", "command"):
        assert kept(experts_of(plain(tmp_path / name)), before, update)[0] == pytest.approx(1, abs=0.1)
    with pytest.warns(UserWarning, match="rounding drops most of that tuning"):
        moe_mx.export_pretrained(model, tmp_path / "nearest", kind)


def test_masters_in_training_leave_as_the_codes_that_they_are_multiplied_by(tmp_path):
    published("e4m3", tmp_path / "in")
    model = moe_mx.load_pretrained(tmp_path / "in", trainable=True, config=moe_mx.Config("shared"))
    for x in model.parameters():
        x.data *= 1 + 0.01 * torch.randn_like(x)
    assert moe_mx.export_pretrained(model, tmp_path / "out").format == "e4m3"
    assert torch.equal(logits(moe_mx.load_pretrained(tmp_path / "out", config=moe_mx.Config("shared"))), logits(model))


@pytest.mark.parametrize(("weights", "format"), [("e4m3", "bf16"), ("e2m1", "e2m1")])
def test_masters_of_gpt_oss_leave_in_four_bits_only_if_they_were_trained_so(weights, format, tmp_path):
    model_of("gpt_oss").bfloat16().save_pretrained(tmp_path / "in")
    model = moe_mx.load_pretrained(tmp_path / "in", config=(config := moe_mx.Config("shared", weights=weights)))
    assert moe_mx.export_pretrained(model, tmp_path / "out").format == format
    assert torch.equal(logits(moe_mx.load_pretrained(tmp_path / "out", config=config)), logits(model))


def test_every_kind_of_adapter_is_merged_as_peft_merges_it(tmp_path):
    model = model_of(tie_word_embeddings=True)
    moe_mx.quantize_experts(model)
    config = lora(modules=["q_proj", "lm_head"], modules_to_save=["input_layernorm"])
    model = randomized(peft.get_peft_model(model, config), 1.0)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            torch.nn.init.normal_(parameter)
    before = logits(model)
    moe_mx.export_pretrained(model, tmp_path, "e4m3", merge=True)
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
    ("family", "config"),
    [
        ("qwen3_moe", peft.LoraConfig(target_modules=["q_proj"], use_dora=True, trainable_token_indices=[3, 5])),
        ("qwen3_moe", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
        ("gpt_oss", peft.LoraConfig(target_modules=[], target_parameters=["down_proj_bias", "router.weight"])),
        ("qwen3_moe", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])),
    ],
)
def test_other_adapters_give_the_tuned_logits(family, config, tmp_path):
    model = peft.get_peft_model(model_of(family, 64, 32, tie_word_embeddings=True), config)
    before = logits(model)
    for x in model.parameters():
        x.data += 0.2 * torch.randn_like(x) * x.requires_grad
    moe_mx.export_pretrained(model, tmp_path, "bf16", merge=True)
    assert typical_error(logits(plain(tmp_path)), logits(model)) < 0.1 * typical_error(before, logits(model))


def test_the_command_names_the_way_for_a_reward_model(tmp_path, capsys):
    base, adapter, cls = tmp_path / "base", tmp_path / "adapter", transformers.AutoModelForSequenceClassification
    model_of(pad_token_id=0).save_pretrained(base)
    model = randomized(peft.get_peft_model(cls.from_pretrained(base), lora(task_type="SEQ_CLS")))
    model.save_pretrained(adapter)
    assert command("--model", base, "--adapter", adapter, "--out", tmp_path / "out") == 2
    message = capsys.readouterr().err
    assert "is for the task SEQ_CLS" in message and "export_pretrained with merge=True" in message
    again = peft.PeftModel.from_pretrained(cls.from_pretrained(base), adapter)
    moe_mx.export_pretrained(again, tmp_path / "out", merge=True)
    assert typical_error(logits(plain(tmp_path / "out", cls)), logits(model)) < 0.05


def test_the_command(tmp_path, capsys):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    before = published("e4m3", base)
    model, update = tuned(moe_mx.load_pretrained(base), 0.005, before)
    model.save_pretrained(adapter)
    assert command("--model", base, "--adapter", adapter, "--out", tmp_path / "bf16") == 0
    share, noise = kept(experts_of(plain(tmp_path / "bf16")), before, update)
    assert share > 0.9 and noise < 0.5 and "survives rounding" in capsys.readouterr().out
    assert command("--model", base, "--adapter", adapter, "--out", tmp_path / "a", "--format", "e4m3") == 0
    moe_mx.export_pretrained(model, tmp_path / "b", merge="stochastic")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()

    model_of(intermediate=256).save_pretrained(tmp_path / "wider")
    model_of(num_hidden_layers=1).save_pretrained(tmp_path / "shallower")
    for args, message in [
        (("--model", base, "--out", tmp_path / "a"), "overwrites nothing"),
        (("--model", base, "--out", tmp_path / "c", "--adapter", base), "has no adapter_config.json"),
        (("--model", tmp_path / "wider", "--out", tmp_path / "c", "--adapter", adapter), "not of this model"),
        (("--model", tmp_path / "shallower", "--out", tmp_path / "c", "--adapter", adapter), "not of this model"),
    ]:
        assert command(*args) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "c").exists()
