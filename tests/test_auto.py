"""`moe_mx.auto`, alone and under trainers that have no place for `convert`."""

import importlib
import json
import os
import shutil
import sys
import sysconfig

import pytest
import torch

import moe_mx
from tests.helpers import assert_close, devices
from tests.recipes.runs import ROOT, python

transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402

from tests.integrations.models import logits, model_of, ops_run, quantized_layers  # noqa: E402

RUN = {"max_steps": 2, "logging_steps": 1, "bf16": False, "use_cpu": True, "save_strategy": "no", "report_to": "none"}
PAIRS = {"prompt": ["1 2 3", "4 5"], "chosen": [" 4 5 6", " 7 7"], "rejected": [" 9 8 7", " 1 3"]}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each trainer's package, its command, its name for the model, and the rest of its config. All but TRL need other
# versions of our test dependencies, so they run only where they are installed.
COMMANDS = {
    "trl": ("trl sft --config run.yaml", "model_name_or_path", RUN | {"dataset_name": "data"}),
    "swift": (
        "swift sft run.yaml",
        "model",
        {"model_type": "qwen3_moe", "template": "qwen3", "dataset": "data/train.jsonl", "tuner_type": "full"}
        | {"torch_dtype": "float32", "use_cpu": True, "report_to": "none", "check_model": False},
    ),
    "llamafactory": (
        "llamafactory-cli train run.yaml",
        "model_name_or_path",
        RUN | {"do_train": True, "finetuning_type": "full", "template": "chatml", "dataset": "train"},
    ),
    "axolotl": (
        "axolotl train run.yaml --launcher python",
        "base_model",
        {"datasets": [{"path": "data/train.jsonl", "type": "chat_template"}], "optimizer": "adamw_torch", "bf16": False}
        | {"micro_batch_size": 1, "gradient_accumulation_steps": 1, "sequence_len": 64, "dataset_num_proc": 1},
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": CHATML}
    (tokenizer := transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **special)).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 272, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model_of("qwen3_moe", **sizes, initializer_range=0.2).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def auto(monkeypatch):
    """Imports it with these variables set, for this test alone."""
    for cls, name in (
        (transformers.PreTrainedModel, "from_pretrained"),
        (transformers.Trainer, "get_optimizer_cls_and_kwargs"),
    ):
        monkeypatch.setattr(cls, name, vars(cls)[name])

    def start(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        importlib.import_module("moe_mx.auto")

    yield start
    for name in ("moe_mx.auto", "moe_mx.integrations.automatic"):
        sys.modules.pop(name, None)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def test_every_moe_is_converted_and_named_once(auto, base, capsys):
    moe_mx.convert(by_hand := load(base), moe_mx.Config(scales="shared", rounding="floor"))
    auto(MOE_MX_CONFIG="scales=shared, rounding=floor")
    model, _ = load(base, output_loading_info=True)
    assert quantized_layers(model) == [True, True] and torch.equal(logits(model), logits(by_hand))
    assert quantized_layers(transformers.AutoModelForSequenceClassification.from_pretrained(base)) == [True, True]
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("moe_mx.auto")]
    assert [line.split()[1] for line in said] == ["Qwen3MoeForCausalLM", "Qwen3MoeForSequenceClassification"]


def test_an_export_takes_the_files_of_the_revision_cache_and_subfolder_that_were_loaded(auto, base, tmp_path):
    snapshot = tmp_path / "cache/models--someone--tiny/snapshots" / ("b" * 40)
    shutil.copytree(base, snapshot / "sub")
    auto()
    place = {"cache_dir": tmp_path / "cache", "revision": snapshot.name, "subfolder": "sub"}
    moe_mx.export_pretrained(load("someone/tiny", local_files_only=True, **place), tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == CHATML


def test_a_dense_model_loads_as_before(auto, tmp_path, capsys):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    (dense := transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))).save_pretrained(
        tmp_path
    )
    auto(MOE_MX_CODES="frozen")
    assert torch.equal(logits(load(tmp_path)), logits(dense)) and "moe_mx" not in capsys.readouterr().err


@pytest.mark.parametrize("codes", ["frozen", "trainable"])
def test_codes_are_those_of_quantize_experts_and_load_pretrained_still_works(auto, base, codes):
    moe_mx.quantize_experts(by_hand := load(base))
    auto(MOE_MX_CODES=codes)
    model = load(base)
    assert model.model.layers[0].mlp.experts.down_proj.requires_grad == (codes == "trainable")
    assert torch.equal(logits(model), logits(by_hand))
    assert torch.equal(logits(moe_mx.load_pretrained(base, format="e4m3")), logits(by_hand))


@pytest.mark.parametrize(
    ("name", "value"),
    [("MOE_MX_CODES", "yes"), ("MOE_MX_CONFIG", "scale=strict"), ("MOE_MX_CONFIG", "scales=loose")],
)
def test_a_bad_variable_is_refused_at_the_import(auto, name, value):
    with pytest.raises(ValueError, match=f"{name} is '{value}', but must be"):
        auto(**{name: value})


def test_a_moe_that_cannot_be_converted_raises(auto, base, tmp_path, monkeypatch):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "kv_channels": 8}
    transformers.JetMoeForCausalLM(transformers.JetMoeConfig(**sizes)).save_pretrained(tmp_path)
    auto()
    with pytest.raises(ValueError, match=r"moe_mx\.auto cannot convert JetMoeForCausalLM"):
        load(tmp_path)
    model = load(base)
    experts = model.model.layers[1].mlp.experts
    experts.forward = lambda hidden, *routing: hidden
    with pytest.raises(RuntimeError, match="replaced"):
        logits(model)
    monkeypatch.setattr(type(experts), "forward", experts.forward)
    with pytest.raises(ValueError, match=r"moe_mx\.auto cannot convert Qwen3MoeForCausalLM"):
        load(base)


def logs_of(trainer):
    assert "grouped_wgrad" in ops_run(trainer.train)
    return trainer.state.log_history[:2]


def test_dpo_and_grpo_at_a_rate_of_0_report_rewards_and_kl_of_0(auto, base, tmp_path):
    trl, pairs = pytest.importorskip("trl"), pytest.importorskip("datasets").Dataset.from_dict(PAIRS)
    auto()
    run = RUN | {"output_dir": tmp_path, "learning_rate": 0, "per_device_train_batch_size": 2}
    for log in logs_of(trl.DPOTrainer(base, args=trl.DPOConfig(**run), train_dataset=pairs)):
        assert log["rewards/chosen"] == log["rewards/rejected"] == 0
    options = trl.GRPOConfig(**run, beta=0.1, max_completion_length=4, num_generations=2)
    grpo = trl.GRPOTrainer(base, lambda completions, **_: list(range(len(completions))), options, pairs)
    assert [log["kl"] for log in logs_of(grpo)] == [0, 0]


@pytest.mark.parametrize("codes", ["frozen", "trainable"])
def test_trl_mixes_the_policy_into_a_reference_of_codes(auto, base, codes, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    auto(MOE_MX_CODES=codes)
    mixing = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.75, "learning_rate": 1e-2}
    args = trl.DPOConfig(str(tmp_path), **RUN, **mixing)
    trainer = trl.DPOTrainer(base, args=args, train_dataset=datasets.Dataset.from_dict(PAIRS))
    before = [x.detach() + 0 for x in trainer.ref_model.parameters()]
    trainer.train()
    for old, new, mixed in zip(before, trainer.model.parameters(), trainer.ref_model.parameters(), strict=True):
        if new.requires_grad:
            assert_close(mixed.detach() - old, 0.75 * (new.detach() - old), 0.02)
        else:
            assert torch.equal(mixed, old)


def test_a_trainer_steps_trainable_codes(auto, base, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    auto(MOE_MX_CODES="trainable")
    texts = datasets.Dataset.from_dict({"text": ["1 2 3 4 5"]})
    trainer = trl.SFTTrainer(base, trl.SFTConfig(**RUN, output_dir=tmp_path, learning_rate=1e-2), train_dataset=texts)
    before = (codes := trainer.model.model.layers[0].mlp.experts.down_proj).floats()
    first, second = logs_of(trainer)
    assert second["loss"] < first["loss"] and not torch.equal(codes.floats(), before)


@devices
@pytest.mark.parametrize("codes", ["", "trainable"])
def test_a_plain_trainer_moves_the_model_to_its_device_and_tunes_it_there(auto, base, device, codes, tmp_path):
    auto(MOE_MX_CODES=codes)
    run = RUN | {"use_cpu": device == "cpu", "bf16": device != "cpu", "gradient_checkpointing": True}
    rows = [{key: list(range(20, 40)) for key in ("input_ids", "labels")}]
    arguments = transformers.TrainingArguments(tmp_path, **run, learning_rate=1e-2)
    first, second = logs_of(trainer := transformers.Trainer(load(base), arguments, train_dataset=rows))
    assert second["loss"] < 0.9 * first["loss"] and trainer.model.device.type == device


@pytest.mark.parametrize("package", COMMANDS)
def test_a_config_file_trainer_tunes_through_our_kernels_in_the_processes_that_it_starts(package, base, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    command, model_key, config = COMMANDS[package]
    config = config | {model_key: base, "output_dir": "out", "max_steps": 2, "learning_rate": 1e-2}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    (data := tmp_path / "data").mkdir()
    chat = {"messages": [{"role": "user", "content": "Say 1"}, {"role": "assistant", "content": "It is 1."}]}
    (data / "train.jsonl").write_text(4 * (json.dumps(chat) + "\n"))
    if package == "llamafactory":
        entry = {"file_name": "train.jsonl", "formatting": "openai", "columns": {"messages": "messages"}}
        tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
        (data / "dataset_info.json").write_text(json.dumps({"train": entry | {"tags": tags}}))
    # A machine's own sitecustomize still runs. This one tells what each process ran.
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        "atexit.register(lambda: 'moe_mx' in sys.modules and print(*sys.modules['moe_mx'].kernels_used()))"
    )
    variables = dict.fromkeys(("HF_HUB_OFFLINE", "USE_HF", "DISABLE_VERSION_CHECK", "AXOLOTL_DO_NOT_TRACK"), "1")
    variables |= {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    variables |= {"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    path = os.pathsep.join(filter(None, [str(ROOT), str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = python("-m", "moe_mx.auto", *command.split(), cwd=tmp_path, path=path, **variables)
    assert (done.stdout + done.stderr).count("moe_mx.auto: Qwen3MoeForCausalLM") == 1 and "grouped_wgrad" in done.stdout
    saved = min((tmp_path / "out").rglob("model.safetensors")).parent
    tuned, before = (load(folder).model.layers[0].mlp.experts.down_proj for folder in (saved, base))
    assert 0 < (tuned - before).abs().max() < 0.03
