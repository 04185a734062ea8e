"""A chat is trained on as the model will see and write it. | starts a pass, and brackets enclose what is trained on."""

import json
import shutil

import pytest
import torch

from tests.recipes.data.templates import (
    DEEPSEEK,
    DEEPSEEK4,
    GEMMA4,
    GLM,
    GPT_OSS,
    LLAMA4,
    MISTRAL,
    PLAIN,
    QWEN3,
    TOKENS,
)
from tests.recipes.runs import refusal
from tests.recipes.tuning import (
    arguments,
    chat,
    finetune,
    make_tokenizer,
    save_base,
    trained_on,
    transformers,
    write_records,
)

pytestmark = pytest.mark.usefixtures("no_plot")


def call(*names):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"a": 1}}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls}


RESULT = {"role": "tool", "content": "3"}
TWO = chat("q", "a", "r", "b")
THOUGHTS = chat("q?", "<think>hm</think>a", "r?", "<think>so</think>b")
TOOL = [*chat("q"), call("f"), RESULT, *chat("", "a")[1:]]
CALLED = '<think></think><tool_call>{"name": "%s", "arguments": {"a": 1}}</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("w"), vocab_size=300, num_hidden_layers=1, max_position_embeddings=512)


@pytest.fixture
def with_template(weights, tmp_path):
    def save(template):
        tokenizer = make_tokenizer(template)
        tokenizer.add_tokens(TOKENS, special_tokens=True)
        tokenizer.save_pretrained(shutil.copytree(weights, tmp_path / "base"))
        return tmp_path / "base"

    return save


def data(tmp_path, *chats):
    return "--data", write_records(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])


CASES = {
    "qwen3": (
        QWEN3,
        [THOUGHTS, [*chat("q"), call("f"), call("g")], [*chat("q"), call("f"), RESULT, call("g")]],
        "|<|im_start|>user:q?<|im_end|> <|im_start|>assistant:[<think>hm</think>a<|im_end|>]"
        "|<|im_start|>user:q?<|im_end|> <|im_start|>assistant:a<|im_end|> <|im_start|>user:r?<|im_end|> "
        "<|im_start|>assistant:[<think>so</think>b<|im_end|>]"
        f"|<|im_start|>user:q<|im_end|> <|im_start|>assistant:[{CALLED % 'f'}] <|im_start|>assistant:[{CALLED % 'g'}]"
        f"|<|im_start|>user:q<|im_end|> <|im_start|>assistant:[{CALLED % 'f'}]"
        f"|<|im_start|>user:q<|im_end|> <|im_start|>assistant:{CALLED[15:] % 'f'} <|im_start|>tool:3<|im_end|> "
        f"<|im_start|>assistant:[{CALLED % 'g'}]",
        ["<|im_end|>"],
    ),
    "glm": (
        GLM,
        [TWO, TOOL],
        "|<sop><|user|>q<|assistant|>[<think></think>a<|user|>]r<|assistant|>[<think></think>b<|user|>]"
        "|<sop><|user|>q<|assistant|>[<think></think><tool_call>f</tool_call><|observation|>]3"
        "<|assistant|>[<think></think>a<|user|>]",
        ["<|user|>", "<|observation|>"],
    ),
    "deepseek": (
        DEEPSEEK,
        [THOUGHTS, chat("q", "<think>hm</think>a"), TOOL],
        "|<s><|user|>q?<|assistant|><think>[hm</think>a</s>]"
        "|<s><|user|>q?<|assistant|>a</s><|user|>r?<|assistant|><think>[so</think>b</s>]"
        "|<s><|user|>q<|assistant|>[<think>hm</think>a</s>]"
        '|<s><|user|>q<|assistant|>[<|call|>f {"a": 1}</s>]<|tool|>3<|assistant|>[a</s>]',
        [],
    ),
    "gpt-oss": (
        GPT_OSS,
        [[*TWO[:3], TWO[3] | {"thinking": "so"}], TOOL],
        "|<|start|>user:q<|end|><|start|>assistant[:a<|return|>]"
        "|<|start|>user:q<|end|><|start|>assistant:a<|end|><|start|>user:r<|end|>"
        "<|start|>assistant[ analysis:so<|end|><|start|>assistant:b<|return|>]"
        "|<|start|>user:q<|end|><|start|>assistant[ to=f<|call|>]<|start|>tool:3<|end|>"
        "<|start|>assistant[:a<|return|>]",
        ["<|call|>", "<|return|>"],
    ),
    "llama4": (
        LLAMA4,
        [TOOL, chat("q", "a</s>b ")],
        "|<s><|header|>user:q<|eot|><|header|>assistant:[<|python|>f<|/python|><|eom|>]<|header|>ipython:3<|eot|>"
        "<|header|>assistant:[a<|eot|>]|<s><|header|>user:q<|eot|><|header|>assistant:[a</s>b<|eot|>]",
        ["<|eom|>", "<|eot|>"],
    ),
    "mistral": (
        MISTRAL,
        [[{"role": "system", "content": "s"}, *TWO], TOOL],
        "|<s>[INST]s q[/INST][a</s>]|<s>[INST]q[/INST]a</s>[INST]s r[/INST][b</s>]"
        "|<s>[INST]q[/INST][[CALLS]f call00000</s>][RESULT]3 call00000[/RESULT][a</s>]",
        [],
    ),
    "gemma4": (
        GEMMA4,
        [chat("q", "a", "r", "<b>")],
        "|<|start|>user:q<|end|><|start|>assistant:<|channel>thought <channel|>[a<|end|>]"
        "|<|start|>user:q<|end|><|start|>assistant:a<|end|><|start|>user:r<|end|>"
        "<|start|>assistant:<|channel>thought <channel|>[<b><|end|>]",
        ["<|end|>"],
    ),
    "no token of its own": (
        PLAIN,
        [TWO],
        "|user:q assistant:[a </s>]|user:q assistant:a user:r assistant:[b </s>]",
        [],
    ),
}


@pytest.mark.parametrize("family", CASES)
def test_each_answer_is_trained_on_through_the_token_that_stops_the_result(with_template, tmp_path, family):
    template, chats, expected, stops = CASES[family]
    base = with_template(template)
    assert trained_on(base, tmp_path / "run", *data(tmp_path, *chats)) == expected
    ends = transformers.GenerationConfig.from_pretrained(tmp_path / "run").eos_token_id
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    assert set(tokenizer.convert_tokens_to_ids(stops)) <= set(ends if isinstance(ends, list) else [ends])


@pytest.mark.parametrize(
    ("template", "inline", "expected"),
    [
        (QWEN3, "<think>hm</think>a", "assistant:[<think>hm</think>a<|im_end|>]"),
        (GPT_OSS, None, "assistant[ analysis:hm<|end|><|start|>assistant:a<|return|>]"),
        (GEMMA4, "<|channel>thought hm<channel|>a", "assistant:[<|channel>thought hm<channel|>a<|end|>]"),
        (DEEPSEEK4, "<think>\nhm\n</think>\n\na", "<|assistant|><think>[hm</think>a</s>]"),
        (DEEPSEEK.replace("endswith('?')", "strip()"), "<think>hm</think>a", "<|assistant|><think>[hm</think>a</s>]"),
    ],
    ids=["qwen3", "gpt-oss", "gemma4", "deepseek4", "deepseek-r1"],
)
def test_reasoning_is_trained_on_wherever_the_record_has_it(with_template, tmp_path, template, inline, expected):
    answers = [{"content": "a", key: "hm"} for key in ("reasoning_content", "reasoning", "thinking")]
    answers += [{"content": inline}] if inline else []
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    records = [thinking | {"messages": [*chat("q"), {"role": "assistant"} | answer]} for answer in answers]
    more = "--data", write_records(tmp_path / "a.jsonl", records)
    assert trained_on(with_template(template), tmp_path / "run", *more).count(expected) == len(answers)


def test_with_the_loss_on_all_the_tokens_are_the_templates_and_what_it_cuts_is_told(with_template, tmp_path, capsys):
    base = with_template(QWEN3)
    text = trained_on(base, tmp_path / "run", *data(tmp_path, THOUGHTS), "--loss-on", "all", "--sequence-length", 16)
    whole = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(THOUGHTS, tokenize=False)
    assert text == whole + "</s>" and "1 chats have reasoning" in capsys.readouterr().out


def test_a_part_that_the_template_never_shows_is_told_of_on_every_start(with_template, tmp_path, capsys):
    base = with_template(DEEPSEEK)
    chats = [*chat("q"), TWO[1] | {"reasoning_content": "hm"}], chat("q?", "a")
    for _ in range(2):
        trained_on(base, tmp_path / "run", *data(tmp_path, *chats))
        output = capsys.readouterr().out
        assert '1 answers lose their "reasoning_content"' in output and "1 answers do not follow" in output


@pytest.mark.parametrize("loss_on", ["all", "answers"])
def test_a_call_that_the_template_drops_is_refused(with_template, tmp_path, capsys, loss_on):
    more = *data(tmp_path, TOOL, [*chat("q"), call("f", "g")]), "--loss-on", loss_on
    message = refusal(capsys, arguments(with_template(GPT_OSS), tmp_path / "run", *more))
    assert 'line 2: the model\'s chat template leaves out its "tool_calls" after' in message


@pytest.mark.parametrize("loss_on", ["all", "answers"])
def test_a_base_model_stops_at_the_end_of_its_turn_once_it_is_tuned(with_template, tmp_path, loss_on):
    base, question = with_template(LLAMA4), chat("q")
    # A chat has 23 tokens, and with the end token that fills a sequence.
    more = "--loss-on", loss_on, "--steps", 40, "--precision", "bf16", "--sequence-length", 23
    finetune(base, tmp_path / "run", *data(tmp_path, *[chat("q", "ab")] * 40), *more)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    prompt = torch.tensor([tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]])
    written = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run").generate(prompt, max_new_tokens=9)
    assert tokenizer.decode(written[0, prompt.shape[1] :]) == "ab<|eot|>"
    before, after = (json.loads((path / "generation_config.json").read_text()) for path in (base, tmp_path / "run"))
    assert after == before | {"eos_token_id": [before["eos_token_id"], tokenizer.convert_tokens_to_ids("<|eot|>")]}


def test_an_adapter_stops_where_its_generation_config_is_not_read(with_template, tmp_path):
    peft, base = pytest.importorskip("peft"), with_template(LLAMA4)
    more = "--loss-on", "answers", "--steps", 40, "--precision", "bf16", "--lora", 8, "--lora-modules", "lm_head"
    finetune(
        base, tmp_path / "run", *data(tmp_path, *[chat("q", "ab", "q", "ab")] * 40), *more, "--learning-rate", 0.05
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = torch.tensor([tokenizer.apply_chat_template(chat("q"), add_generation_prompt=True)["input_ids"]])
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "run")
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :]) == "ab<|eot|></s>"


@pytest.mark.parametrize("template", [LLAMA4, QWEN3], ids=["one pass", "a pass for each answer"])
def test_the_work_on_a_long_chat_follows_the_tokens_that_are_kept(
    with_template, tmp_path, monkeypatch, capsys, template
):
    base, rendered, render = with_template(template), [], transformers.PreTrainedTokenizerBase.apply_chat_template

    def counted(tokenizer, messages, **options):
        rendered.append(len(messages))
        return render(tokenizer, messages, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "apply_chat_template", counted)
    more = *data(tmp_path, chat(*["q", "a"] * 200)), "--sequence-length", 100
    assert trained_on(base, tmp_path / "run", *more).count("a<|") >= 4
    assert sum(rendered) < 5 * 400 and "more answers begin past the 100 tokens" in capsys.readouterr().out


def test_an_answer_that_fits_again_once_old_reasoning_is_dropped_is_kept(with_template, tmp_path):
    long = call("f") | {"reasoning_content": "hm" * 200}
    more = *data(tmp_path, [*chat("q"), long, RESULT, *chat("", "a", "r", "b", "s", "c")[1:]]), "--sequence-length", 200
    assert "</think>b<|im_end|>]" in trained_on(with_template(QWEN3), tmp_path / "run", *more)
