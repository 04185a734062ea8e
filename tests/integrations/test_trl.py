"""TRL's GRPO, with a stand-in for vLLM."""

import copy
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import ParamWrapper

import moe_mx
from tests.frozen.test_lora import lora
from tests.integrations.checkpoints.published import model_of, publish_fp8
from tests.integrations.checkpoints.writing.reading import experts_of, typical_error
from tests.integrations.checkpoints.writing.test_folder import tokenizer_of
from tests.integrations.models import logits
from tests.integrations.server import Server

trl = pytest.importorskip("trl")
SHARED, MODULE = moe_mx.Config("shared"), "trl.generation.vllm_generation"


def trainer_of(model, server, mode, folder, monkeypatch, **options):
    from datasets import Dataset
    from trl.generation.vllm_generation import VLLMGeneration

    def connect(self):
        self.llm = self.vllm_client = server
        self.generate = server.generate

    monkeypatch.setattr(VLLMGeneration, "_init_vllm", connect)
    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "max_steps": 3, "learning_rate": 1e-3}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    return trl.GRPOTrainer(
        model,
        reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        args=trl.GRPOConfig(str(folder), use_vllm=True, vllm_mode=mode, **settings, **quiet),
        train_dataset=Dataset.from_dict({"prompt": ["w3"] * 4}),
        processing_class=tokenizer_of(eos_token="w0", pad_token="w0"),
        **options,
    )


@torch.no_grad()
def merged_state(model):
    """PEFT's merge, with the experts' scale moved into A, where we apply it.

    PEFT scales the product, which can differ in float32's last bit, and so decide a tie between two bf16 values.
    """
    model = copy.deepcopy(model)
    for wrapper in model.modules():
        if isinstance(wrapper, ParamWrapper):
            wrapper.lora_A["default"].weight *= wrapper.scaling["default"]
            wrapper.scaling["default"] = 1
    return model.merge_and_unload().state_dict()


def test_a_server_has_the_trainers_logits_to_the_bit_after_each_sync_of_trainable_codes(tmp_path, monkeypatch):
    model, server, seen = model_of(), Server("fp8"), []
    moe_mx.convert(model, SHARED)
    moe_mx.quantize_experts(model, trainable=True)
    moe_mx.convert(server.model, SHARED)
    optimizers = moe_mx.TileAdafactor(model.parameters(), lr=3e-3), None
    trainer = trainer_of(model, server, "server", tmp_path, monkeypatch, optimizers=optimizers)
    server.after_sync = lambda: seen.append((logits(server.model), logits(model), experts_of(server.model)))
    with pytest.raises(ValueError, match="started on /on/another/machine, which holds other kinds of tensors"):
        moe_mx.sync_with_trl(trainer, "bf16")
    moe_mx.sync_with_trl(trainer, "e4m3")
    trainer.train()
    assert len(seen) == 3 and all(torch.equal(served, trained) for served, trained, _ in seen)
    assert not torch.equal(seen[0][2], seen[1][2]) and not torch.equal(seen[1][2], seen[2][2])


def test_a_server_has_the_merged_adapters_within_bf16s_rounding_after_each_sync(tmp_path, monkeypatch):
    publish_fp8(tmp_path / "base", "ue8m0")
    model, server, seen = moe_mx.load_pretrained(tmp_path / "base"), Server(), []
    model = get_peft_model(model, lora(modules=["v_proj"]))

    def compare():
        floats = model_of()
        floats.load_state_dict(merged_state(model))
        assert typical_error(logits(server.model), logits(floats)) < 0.01
        assert torch.equal(experts_of(server.model), experts_of(floats.bfloat16()))
        seen.append(experts_of(server.model))

    trainer, server.after_sync = trainer_of(model, server, "colocate", tmp_path, monkeypatch), compare
    with pytest.raises(ValueError, match=r"other kinds of tensors.*set model\.name_or_path"):
        moe_mx.sync_with_trl(trainer, "e4m3")
    moe_mx.export_pretrained(model, tmp_path / "served", "bf16", merge=True)
    model.name_or_path = str(tmp_path / "served")
    with pytest.raises(ValueError, match="other kinds of tensors"):
        moe_mx.sync_with_trl(trainer, "e4m3")
    moe_mx.sync_with_trl(trainer, "bf16")
    trainer.train()
    assert len(seen) == 3 and not torch.equal(seen[0], seen[2])


@pytest.mark.parametrize(("rate", "modules", "most"), [(1e-3, [], 1.0), (5e-2, ["v_proj"], 1.5)])
def test_a_converted_server_is_about_as_near_to_the_trainer_as_float32_is(rate, modules, most, tmp_path, monkeypatch):
    """Any change in a last bit moves some activations' codes, so bf16's rounding is measured on the logits."""

    def adapted(model):
        moe_mx.convert(model, SHARED)
        moe_mx.quantize_experts(model)
        return get_peft_model(model, lora(modules=modules)).eval()

    base, server, seen = model_of().bfloat16(), Server(), []
    wide, model = adapted(copy.deepcopy(base).float()), adapted(base)
    moe_mx.convert(server.model.bfloat16(), SHARED)
    first, merged = logits(model), copy.deepcopy(server.model)

    def compare():
        wide.load_state_dict(model.state_dict())
        merged.load_state_dict(merged_state(wide))
        served, trained = logits(server.model), logits(model).float()
        assert torch.equal(experts_of(server.model), experts_of(merged)) and torch.equal(served, logits(merged))
        seen.append([typical_error(x.float(), trained) for x in (served, logits(wide), first)])

    trainer, server.after_sync = trainer_of(model, server, "server", tmp_path, monkeypatch), compare
    trainer.args.learning_rate = rate
    moe_mx.sync_with_trl(trainer, "bf16")
    trainer.train()
    assert len(seen) == 3 and seen[0][0] == 0  # adapters of zeros
    assert all(served <= most * rounding < 0.15 for served, rounding, _ in seen)
    assert not modules or all(stale > 3 * served for served, _, stale in seen[1:])


@pytest.mark.parametrize("target", ["embed_tokens", "v_proj"])
def test_a_server_that_ties_the_head_is_never_sent_one_of_its_own(target, tmp_path, monkeypatch):
    moe_mx.convert(model := model_of(tie_word_embeddings=True))
    model, server, sent = get_peft_model(model, LoraConfig(target_modules=[target])), Server(), []
    server.reset_prefix_cache = lambda: sent.append(server.received["model.layers.0.self_attn.v_proj.weight"])
    moe_mx.sync_with_trl(trainer := trainer_of(model, server, "server", tmp_path, monkeypatch), "bf16")
    if target == "v_proj":
        trainer.train()
        assert not torch.equal(sent[0], sent[-1])
    else:
        with pytest.raises(ValueError, match="set the head apart"):
            trainer.train()
    assert "lm_head.weight" not in server.received


@pytest.mark.parametrize("imported", ["before", "after"])
def test_without_the_call_a_sync_of_codes_raises(imported, tmp_path, monkeypatch):
    from trl.generation.vllm_generation import VLLMGeneration

    stock = getattr(VLLMGeneration.sync_weights, "__wrapped__", VLLMGeneration.sync_weights)
    monkeypatch.setattr(VLLMGeneration, "sync_weights", stock)
    model, server = model_of(), Server()
    with monkeypatch.context() as patch:
        if imported == "after":
            patch.delitem(sys.modules, MODULE)
        moe_mx.quantize_experts(model)
    trainer = trainer_of(get_peft_model(model, lora()), server, "server", tmp_path, monkeypatch)
    with pytest.raises(RuntimeError, match=r"Call moe_mx\.sync_with_trl"):
        trainer.train()
    assert not server.received

    floats = model_of()
    trainer_of(floats, server, "server", tmp_path, monkeypatch).vllm_generation.sync_weights()
    assert torch.equal(logits(server.model), logits(floats))
