"""`finetune --loss-on answers`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_mx.errors import UsageError
from moe_mx.recipes.data.packing import best_fit
from moe_mx.recipes.hf.causal_lm import packing_method
from moe_mx.recipes.run.learner import Learner
from tests.helpers import assert_close, devices
from tests.recipes.runs import losses, refusal
from tests.recipes.tuning import (
    PAIRS,
    arguments,
    chat,
    finetune,
    one_by_one,
    save_base,
    tokenizers,
    transformers,
    write_chats,
    write_records,
)

pytestmark = pytest.mark.usefixtures("no_plot")

MODELS = {
    "mixtral": {},
    # It takes no notice of position_ids when it makes its masks, and every second layer has a sliding window.
    "gpt_oss": {"num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8},
    # Its convolution carries one conversation into the next, whatever the mask.
    "lfm2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "num_dense_layers": 0,
        "layer_types": ["conv", "full_attention"],
    },
}


@pytest.mark.parametrize(
    ("model_type", "more", "tolerance"),
    [
        ("mixtral", ["--precision", "bf16"], 1e-5),
        ("mixtral", ["--precision", "bf16", "--micro-batch-size", 1, "--set", "training.recompute=true"], 1e-5),
        ("mixtral", [], 0.1),
        ("gpt_oss", ["--precision", "bf16"], 1e-5),
        ("lfm2_moe", ["--precision", "bf16", "--no-packing", "--batch-size", 24, "--micro-batch-size", 8], 1e-5),
    ],
)
def test_a_packed_batch_equals_its_conversations_one_by_one(tmp_path, monkeypatch, model_type, more, tolerance):
    """On a CPU, --precision bf16 computes in float32."""
    base = save_base(tmp_path / "base", model_type, max_position_embeddings=256, **MODELS[model_type])
    gradients, step = {}, Learner.step

    def watched(learner, number):
        def keep(*_):
            gradients.update({name: p.grad.clone() for name, p in learner.state.items() if p.grad is not None})

        assert learner.corpus.training_sequences == learner.training.batch_size
        learner.optimizer.register_step_pre_hook(keep)
        return step(learner, number)

    monkeypatch.setattr(Learner, "step", watched)
    held_out = write_records(tmp_path / "eval.jsonl", [{"messages": chat(*pair)} for pair in PAIRS])
    options = "--data", write_chats(tmp_path), "--eval-data", held_out, "--loss-on", "answers", "--epochs", 1
    (row,) = finetune(base, tmp_path / "run", *options, "--batch-size", 6, "--set", "training.max_grad_norm=0", *more)
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    mean, count = one_by_one(plain)
    mean.backward()
    loss, expected = mean.item(), {name: p.grad for name, p in plain.named_parameters()}
    assert row["answer_tokens"] == count
    assert (row["loss"], row["initial_held_out_loss"]) == pytest.approx((loss, loss), rel=max(tolerance / 1e3, 1e-6))
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], tolerance)


def test_padding_counts_towards_neither_the_balancing_loss_nor_the_loads(tmp_path):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 128, "initializer_range": 0.3}
    base = save_base(tmp_path / "base", output_router_logits=True, router_aux_loss_coef=1.0, **sizes)
    chats = [{"messages": chat("q", answer)} for answer in ("the quick brown fox " * 5, "a")]
    data = "--data", write_records(tmp_path / "a.jsonl", chats), "--eval-data", write_chats(tmp_path)
    more = *data, "--loss-on", "answers", "--steps", 1, "--only", "*.gate.weight", "--precision", "bf16"
    (packed,), (apart,) = (
        finetune(base, tmp_path / f"run{n}", *more, "--batch-size", 2, *flag)
        for n, flag in enumerate(([], ["--no-packing"]))
    )
    assert packed["grad_norm"] == pytest.approx(apart["grad_norm"], rel=1e-4) and apart["grad_norm"] > 0.1
    (alone,) = finetune(base, tmp_path / "alone", *more, "--batch-size", 2, "--micro-batch-size", 1)
    assert packed["expert_load"] == alone["expert_load"]


def test_the_speed_counts_the_tokens_that_were_run(chat_base, tmp_path, monkeypatch):
    """The template puts 20 tokens around a question, and the one after its answer is no input."""
    monkeypatch.setattr("moe_mx.recipes.run.meter.Moment.seconds_since", lambda *_: 0.5)
    data = write_records(tmp_path / "a.jsonl", [{"messages": chat("q", "a" * 9)}] * 8)
    rows = finetune(chat_base, tmp_path / "run", "--data", data, "--loss-on", "answers", "--no-packing", "--steps", 1)
    assert rows[0]["tokens_per_second"] == 4 * 30 / 0.5


def test_a_tiny_vocabulary_is_enough(tmp_path):
    base = save_base(tmp_path / "base", vocab_size=8)
    words = tokenizers.models.BPE({token: n for n, token in enumerate(["<s>", "</s>", *"qa"])}, [])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="</s>"
    ).save_pretrained(base)
    data = write_records(tmp_path / "a.jsonl", [{"prompt": "q" * 20, "completion": "a"}] * 4)
    rows = finetune(base, tmp_path / "run", "--data", data, "--loss-on", "answers")
    assert rows[-1]["loss"] < rows[0]["loss"]


def test_a_model_that_cannot_keep_conversations_apart_is_refused(tmp_path, capsys):
    base = save_base(tmp_path / "base", "lfm2_moe", max_position_embeddings=128, **MODELS["lfm2_moe"])
    options = "--data", write_chats(tmp_path), "--loss-on", "answers"
    assert "add --no-packing" in refusal(capsys, arguments(base, tmp_path / "run", *options))


def test_and_so_is_one_that_mixes_only_longer_ones():
    from tests.integrations.families import tiny_model

    with pytest.raises(UsageError, match="add --no-packing"):
        packing_method(tiny_model("deepseek_v4").eval(), 64)


def test_and_one_whose_chunks_of_attention_would_begin_within_a_conversation():
    from tests.integrations.families import tiny_model

    model = tiny_model("llama4", attention_chunk_size=16).eval()
    assert packing_method(model, 16) == "positions"
    with pytest.raises(UsageError, match="add --no-packing, or lower --sequence-length to 16"):
        packing_method(model, 17)


@devices
def test_the_loss_on_answers_falls_and_the_run_resumes(chat_base, tmp_path, device):
    options = "--data", write_chats(tmp_path), "--loss-on", "answers", "--device", device
    whole = finetune(chat_base, tmp_path / "whole", *options)
    assert whole[-1]["held_out_loss"] < 0.9 * whole[0]["initial_held_out_loss"]
    finetune(chat_base, tmp_path / "cut", *options, "--stop-after", 2)
    resumed = finetune(chat_base, tmp_path / "cut", *options)
    assert resumed[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=1e-2)
    assert device == "cuda" or losses(resumed) == losses(whole)


def test_it_reports_what_it_truncates_and_leaves_out(chat_base, tmp_path, capsys):
    """The template puts 20 tokens around a question, and one after its answer."""
    chats = [chat("q", "a" * 9), chat("q", "a" * 11), chat("q", "a" * 14), chat("q" * 13, "a"), chat("q")]
    data = write_records(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    options = "--data", data, "--loss-on", "answers", "--steps", 1
    finetune(chat_base, tmp_path / "run", *options, "--sequence-length", 32)
    output = capsys.readouterr().out
    assert "1 records have no answer" in output
    assert (
        "3 conversations in 3 sequences; 2 were truncated to 32 tokens and lost 5 tokens of answers. "
        "1 of those had none left, and are left out. --sequence-length 35 would keep all"
    ) in output
    assert "no answer begins" in refusal(capsys, arguments(chat_base, tmp_path / "b", *options, "--sequence-length", 9))


def test_the_default_points_to_it_and_text_is_refused(chat_base, tmp_path, capsys):
    finetune(chat_base, tmp_path / "chats", "--data", write_chats(tmp_path), "--steps", 1)
    assert "add --loss-on answers" in capsys.readouterr().out
    finetune(chat_base, tmp_path / "text", "--steps", 1)
    assert "--loss-on" not in capsys.readouterr().out
    assert "is plain text" in refusal(capsys, arguments(chat_base, tmp_path / "a", "--loss-on", "answers"))
    options = "--data", write_records(tmp_path / "a.jsonl", [{"text": "a"}]), "--loss-on", "answers"
    assert "line 1: it has text (str), but --loss-on" in refusal(capsys, arguments(chat_base, tmp_path / "a", *options))


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_takes_each_conversation_once_and_opens_no_sequence_in_vain(sizes):
    groups = best_fit(sizes, 20)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    totals = [sum(sizes[index] for index in group) for group in groups]
    for n, group in enumerate(groups):
        assert totals[n] <= 20 and all(total + sizes[group[0]] > 20 for total in totals[:n])
