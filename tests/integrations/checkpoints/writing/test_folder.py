"""An export's folder is whole or absent, and has what the base model and the adapter came with."""

import json
import os
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import moe_mx
from tests.frozen.test_lora import lora, randomized
from tests.helpers import assert_close
from tests.integrations.checkpoints.published import FP8, block_fp8, model_of, publish_fp8, read, write
from tests.integrations.checkpoints.writing.reading import command, config_of, plain, typical_error
from tests.integrations.models import logits
from tests.parallel.ranks import context


class Saving:
    def __init__(self, meanwhile):
        self.save_pretrained = lambda _: meanwhile()


def tokenizer_of(size=128, **options):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **options)


def multimodal(folder):
    """A Qwen3.5 with a vision tower, a processor, and tensors that transformers does not load."""
    text = model_of("qwen3_5_moe", 64, moe_intermediate_size=32, layer_types=["full_attention"] * 2).config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision | {"num_position_embeddings": 4})
    transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    extra = {
        "mtp.fc.weight": torch.randn(64, 128).bfloat16(),
        "mtp.layers.0.mlp.experts.down_proj": torch.randn(4, 8, 8),
    }
    write(folder, read(folder) | extra)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    (folder / "optimizer.pt").write_text("not a part of the model")
    tokenizer_of(eos_token="w0", chat_template="of the base").save_pretrained(folder)


def assert_has_the_rest(out, base):
    before, after = read(base), read(out)
    rest = [key for key in before if key.startswith(("mtp.", "model.visual."))]
    assert len(rest) > 10 and all(torch.equal(after[key], before[key]) for key in rest)
    assert {key for key in after if "_scale" not in key} == before.keys()
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 16}' and not (
        out / "optimizer.pt"
    ).exists()
    assert config_of(out)["architectures"] == ["Qwen3_5MoeForConditionalGeneration"]
    assert config_of(out)["vision_config"]["depth"] == 1


def test_a_multimodal_model_keeps_its_tower_its_processor_and_its_other_tensors(tmp_path):
    base = tmp_path / "base"
    multimodal(base)
    assert command("--model", base, "--out", tmp_path / "out") == 0
    assert_has_the_rest(tmp_path / "out", base)
    skipped = config_of(tmp_path / "out")["quantization_config"]["ignored_layers"]
    assert {"mtp.fc", "mtp.layers.0.mlp.experts", "model.visual.blocks.0.attn.qkv"} <= set(skipped)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "of the base"

    moe_mx.export_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "of the text model")
    assert_has_the_rest(tmp_path / "of the text model", base)


@pytest.mark.parametrize("named_for", ["the whole model", "the text model", "both"])
def test_an_adapter_of_a_multimodal_model_is_merged(named_for, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    multimodal(base)
    cls = (
        transformers.AutoModelForCausalLM if named_for == "the text model" else transformers.AutoModelForImageTextToText
    )
    model = cls.from_pretrained(base, dtype=torch.float32)
    before = logits(model)
    model = randomized(peft.get_peft_model(model, lora(modules=["v_proj"])), 0.3)
    model.save_pretrained(adapter)
    if named_for == "both":
        tensors = load_file(adapter / "adapter_model.safetensors")
        twins = {key.replace("language_model.", ""): x.clone() for key, x in tensors.items()}
        save_file(tensors | twins, adapter / "adapter_model.safetensors")
    assert command("--model", base, "--adapter", adapter, "--out", tmp_path / "out") == 0
    assert_has_the_rest(tmp_path / "out", base)
    served = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert typical_error(logits(served), logits(model)) < 0.1 * typical_error(before, logits(model))


def test_an_adapter_brings_its_tokens_its_template_and_its_end_token(tmp_path):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    model = model_of(hidden=64, intermediate=32)
    model.save_pretrained(base)
    tokenizer_of(eos_token="w0", chat_template={"default": "old", "tool_use": "old"}).save_pretrained(base)
    model.resize_token_embeddings(130, mean_resizing=False)
    model = randomized(peft.get_peft_model(model, lora(modules_to_save=["embed_tokens", "lm_head"])))
    model.save_pretrained(adapter)
    tokenizer_of(130, eos_token="w129", chat_template="new").save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=[0, 7], max_new_tokens=9).save_pretrained(adapter)
    assert command("--model", base, "--adapter", adapter, "--out", out) == 0
    tokenizer, served = transformers.AutoTokenizer.from_pretrained(out), plain(out)
    assert (len(tokenizer), tokenizer.chat_template) == (130, "new")
    assert served.generation_config.eos_token_id == [0, 7, 129] and served.generation_config.max_new_tokens == 9
    assert typical_error(logits(served), logits(model)) < 0.02

    model = moe_mx.load_pretrained(base)
    moe_mx.export_pretrained(model, tmp_path / "given", tokenizer=tokenizer_of(eos_token="w5", chat_template="given"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "given").chat_template == "given"
    assert plain(tmp_path / "given").generation_config.eos_token_id == [0, 5]


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"modules_to_save": ["lm_head"], "trainable_token_indices": [128, 129]}),  # TRL's, for a new template
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": [128, 129]}),
    ],
)
def test_new_tokens_leave_with_their_rows_and_never_with_the_old_tokenizer(tied, options, tmp_path, capsys):
    base, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    model_of(hidden=64, intermediate=32, tie_word_embeddings=tied).save_pretrained(base)
    tokenizer_of().save_pretrained(base)
    (model := plain(base)).resize_token_embeddings(130, mean_resizing=False)
    model = peft.get_peft_model(model, lora(**options)).eval()
    for x in model.parameters():
        x.data += 0.1 * torch.randn_like(x) * x.requires_grad
    model.save_pretrained(adapter)
    with pytest.raises(ValueError, match=r"resized from 128 to 130 tokens.*tokenizer="):
        moe_mx.export_pretrained(model, out, merge=True)
    assert command("--model", base, "--adapter", adapter, "--out", out) == 2
    assert "resized from 128 to 130 tokens" in capsys.readouterr().err

    tokenizer_of(130).save_pretrained(adapter)
    assert command("--model", base, "--adapter", adapter, "--out", out) == 0
    tokens = torch.arange(110, 130)[None]
    assert typical_error(plain(out)(tokens).logits, model(tokens).logits) < 0.02
    assert_close(plain(out).get_input_embeddings()(tokens[:, -2:]), model.get_input_embeddings()(tokens[:, -2:]), 0.01)
    assert len(transformers.AutoTokenizer.from_pretrained(out)) == 130


def test_a_tokenizers_folder_adds_its_end_tokens_to_the_models_own_generation_config(tmp_path):
    tokenizer_of(eos_token="w5").save_pretrained(tmp_path / "given")
    transformers.GenerationConfig(eos_token_id=7).save_pretrained(tmp_path / "given")
    model = model_of(hidden=64, intermediate=32)
    model.generation_config.update(do_sample=True, temperature=0.3, eos_token_id=9)
    moe_mx.export_pretrained(model, tmp_path / "out", tokenizer=tmp_path / "given")
    served = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (served.temperature, served.eos_token_id) == (0.3, [9, 7, 5])


def test_quantized_tensors_that_the_model_lacks_are_kept_as_floats_but_layers_that_it_dropped_are_not(tmp_path):
    base, key = tmp_path / "base", "model.layers.2.eh_proj.weight"
    publish_fp8(base)
    codes, scales, values = block_fp8(torch.randn(128, 256), "ue8m0")
    write(base, read(base) | {key: codes, f"{key}_scale_inv": scales}, FP8)
    report = moe_mx.export_pretrained(moe_mx.load_pretrained(base), tmp_path / "out")
    assert torch.equal(read(tmp_path / "out")[key].double(), values) and report.carried == [key]
    assert "model.layers.2.eh_proj" in config_of(tmp_path / "out")["quantization_config"]["ignored_layers"]

    report = moe_mx.export_pretrained(moe_mx.load_pretrained(base, num_hidden_layers=1), tmp_path / "cut")
    assert not report.carried and "none of its tensors is added" in str(report)
    model = moe_mx.load_pretrained(base)
    shutil.rmtree(base)
    with pytest.warns(UserWarning, match="base is not found"):
        moe_mx.export_pretrained(model, tmp_path / "alone")


def test_a_model_of_the_hub_gets_its_files_from_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--someone--tiny"
    multimodal(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: asked.append((name, revision)))
    model = moe_mx.load_pretrained(repository / "snapshots" / ("a" * 40))
    model.name_or_path = "someone/tiny"
    moe_mx.export_pretrained(model, tmp_path / "out")
    assert_has_the_rest(tmp_path / "out", repository / "snapshots" / ("a" * 40))
    assert asked == [("someone/tiny", "a" * 40)]


def test_the_name_by_which_servers_know_the_architecture_is_kept(tmp_path):
    base = tmp_path / "base"
    model_of("phimoe", 64, 32).save_pretrained(base)
    (base / "config.json").write_text(json.dumps(config_of(base) | {"architectures": ["PhiMoEForCausalLM"]}))
    assert command("--model", base, "--out", tmp_path / "out") == 0
    assert config_of(tmp_path / "out")["architectures"] == ["PhiMoEForCausalLM"]
    moe_mx.export_pretrained(transformers.AutoModelForSequenceClassification.from_pretrained(base), tmp_path / "reward")
    assert config_of(tmp_path / "reward")["architectures"] == ["PhimoeForSequenceClassification"]
    assert "lm_head.weight" not in read(tmp_path / "reward")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_file_that_is_nested_too_deeply_is_named(name, tmp_path, capsys):
    model_of(hidden=64, intermediate=32).save_pretrained(tmp_path / "base")
    (tmp_path / "base" / name).write_text('{"a":' * 200_000 + "1" + "}" * 200_000)
    assert command("--model", tmp_path / "base", "--out", tmp_path / "out") == 2
    assert "config.json" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_an_export_overwrites_nothing_and_is_whole_or_absent(tmp_path):
    def fail():
        raise OSError("No space left on device")

    def race():
        out.mkdir()
        (out / "config.json").write_text("mine")

    model, out = model_of(), tmp_path / "out"
    with pytest.raises(OSError, match="No space"):
        moe_mx.export_pretrained(model, out, tokenizer=Saving(fail))
    with pytest.raises(FileExistsError, match="another export is writing"):
        moe_mx.export_pretrained(model, out, tokenizer=Saving(lambda: moe_mx.export_pretrained(model, out)))
    assert not any(tmp_path.iterdir())
    with pytest.raises(OSError, match="not empty"):
        moe_mx.export_pretrained(model, out, tokenizer=Saving(race))
    for taken in (out, out / "config.json"):
        with pytest.raises(FileExistsError, match="overwrites nothing"):
            moe_mx.export_pretrained(model, taken)
    assert sorted(tmp_path.rglob("*")) == [out, out / "config.json"] and (out / "config.json").read_text() == "mine"


def export_and_die(out):
    os.fsync = lambda _: os._exit(9)  # once all is written
    moe_mx.export_pretrained(model_of(), out)


def test_a_rerun_removes_what_a_killed_export_left(tmp_path):
    process = context.Process(target=export_and_die, args=(tmp_path / "out",))
    process.start()
    process.join()
    assert process.exitcode == 9 and list(tmp_path.rglob("*.safetensors")) and not (tmp_path / "out").exists()
    moe_mx.export_pretrained(model_of(), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]

    (older := tmp_path / f".{'a' * 32}.partial").mkdir()
    assert f"{older} was left" in str(moe_mx.export_pretrained(model_of(), tmp_path / "next"))


@pytest.mark.parametrize("saved_with_head", [True, False])
def test_a_model_with_another_prefix_than_its_checkpoint_gets_none_of_the_old_weights(saved_with_head, tmp_path):
    whole = model_of(hidden=64, intermediate=32)
    (whole if saved_with_head else whole.model).save_pretrained(tmp_path / "base")
    cls = transformers.AutoModel if saved_with_head else transformers.AutoModelForSequenceClassification
    model = cls.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    report = moe_mx.export_pretrained(model, tmp_path / "out", "bf16")
    served = cls.from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(served[key], x) for key, x in model.state_dict().items())
    assert not report.carried


def test_the_rest_comes_from_the_very_folder_that_was_loaded(tmp_path, monkeypatch):
    model_of("mixtral", 64, 32).save_pretrained(tmp_path / "root")
    multimodal(tmp_path / "root/sub")
    monkeypatch.chdir(tmp_path)
    model = moe_mx.load_pretrained("root", subfolder="sub")
    monkeypatch.chdir(tmp_path / "root")
    moe_mx.export_pretrained(model, tmp_path / "out")
    assert_has_the_rest(tmp_path / "out", tmp_path / "root/sub")


def test_the_rest_comes_from_the_revision_that_was_loaded(tmp_path, monkeypatch):
    repository, asked = tmp_path / "cache/models--someone--tiny", []
    multimodal(snapshot := repository / "snapshots" / ("b" * 40))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **given: asked.append(given))
    options = {"cache_dir": tmp_path / "cache", "revision": "b" * 40}
    moe_mx.export_pretrained(moe_mx.load_pretrained("someone/tiny", local_files_only=True, **options), tmp_path / "out")
    assert_has_the_rest(tmp_path / "out", snapshot)
    assert asked[0].items() >= options.items()


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Adds a revision of someone/tiny to the Hub's cache: a new model, or the files of another revision."""
    repository = tmp_path / "cache/models--someone--tiny"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **given: None)

    def add(letter, like=None, make=multimodal):
        snapshot = repository / "snapshots" / (letter * 40)
        if like:
            shutil.copytree(like, snapshot, symlinks=True)
        else:
            make(snapshot)
            for file in list(snapshot.glob("*.safetensors")):
                file.symlink_to(file.rename(repository / f"{letter}{file.stem}"))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(snapshot.name)
        return snapshot

    return add


def pinned(snapshot):
    return transformers.AutoModelForCausalLM.from_pretrained(
        "someone/tiny", revision=snapshot.name, local_files_only=True
    )


def test_a_revision_that_from_pretrained_loaded_gets_no_tensor_of_another(cached, tmp_path):
    model = pinned(loaded := cached("b"))
    (cached("c", like=loaded) / "LICENSE").write_text("new")
    next(cached("d").glob("*.safetensors")).resolve().write_bytes(b"cut short")
    moe_mx.export_pretrained(model, tmp_path / "same")
    assert_has_the_rest(tmp_path / "same", loaded)

    cached("a")
    for export in (
        lambda: moe_mx.export_pretrained(model, tmp_path / "out"),
        lambda: moe_mx.export_tensors(model, "bf16"),
    ):
        with pytest.raises(ValueError, match=r"differs between.*aaa.*bbb.*Set model\.name_or_path"):
            export()
    model.name_or_path = str(loaded)
    moe_mx.export_pretrained(model, tmp_path / "out")
    assert_has_the_rest(tmp_path / "out", loaded)


def test_revisions_that_hold_nothing_beside_the_model_may_differ(cached, tmp_path):
    def make(folder):
        model = model_of(hidden=64, intermediate=32)
        torch.nn.init.constant_(model.lm_head.weight, ord(folder.name[0]))
        model.save_pretrained(folder)

    model = pinned(cached("b", make=make))
    cached("a", make=make)
    moe_mx.export_pretrained(model, tmp_path / "out")
    assert read(tmp_path / "out")["lm_head.weight"].eq(ord("b")).all()


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "preprocessor_config.json"])
def test_a_revision_that_from_pretrained_loaded_gets_no_tokenizer_of_another(name, cached, tmp_path):
    model = pinned(loaded := cached("b"))
    (cached("a", like=loaded) / name).write_text("{}")
    with pytest.raises(ValueError, match=f"{name} differs between.*tokenizer="):
        moe_mx.export_pretrained(model, tmp_path / "out")
    assert dict(moe_mx.export_tensors(model, "bf16"))
    given = loaded if name.startswith("pre") else transformers.AutoTokenizer.from_pretrained(loaded)
    moe_mx.export_pretrained(model, tmp_path / "out", tokenizer=given)
    assert_has_the_rest(tmp_path / "out", loaded)
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert served.chat_template == "of the base" and served.get_vocab()["w7"] == 7


def test_a_subfolder_that_from_pretrained_loaded_gets_nothing_of_the_folder_above(tmp_path):
    multimodal(root := tmp_path / "root")
    model = transformers.AutoModelForCausalLM.from_pretrained(root)
    moe_mx.export_pretrained(model, root / "export")
    model.save_pretrained(root / "run/checkpoint-1")
    moe_mx.export_pretrained(model, tmp_path / "beside")
    assert_has_the_rest(tmp_path / "beside", root)

    multimodal(root / "sub")
    model = transformers.AutoModelForCausalLM.from_pretrained(root, subfolder="sub")
    with pytest.raises(ValueError, match=r"differs between.*root and .*sub"):
        moe_mx.export_pretrained(model, tmp_path / "out")
    model.name_or_path = str(root / "sub")
    moe_mx.export_pretrained(model, tmp_path / "out")
    assert_has_the_rest(tmp_path / "out", root / "sub")


def test_a_checkpoint_of_another_family_gives_no_tensor_and_no_architecture(tmp_path):
    model_of("mixtral", 64, 32).save_pretrained(tmp_path / "root")
    model_of("qwen3_moe", 64, 32).save_pretrained(tmp_path / "root/sub")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "root", subfolder="sub")
    assert not moe_mx.export_pretrained(model, tmp_path / "out").carried
    assert config_of(tmp_path / "out")["architectures"] == ["Qwen3MoeForCausalLM"]


def test_a_mounted_folder_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    (volume := tmp_path / "volume").mkdir()
    monkeypatch.setattr("os.path.ismount", lambda path: path == volume)
    with pytest.raises(FileExistsError, match=r"mount point.*volume/model"):
        moe_mx.export_pretrained(model_of(hidden=64, intermediate=32), volume)
    assert list(tmp_path.rglob("*")) == [volume]
