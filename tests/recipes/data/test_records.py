"""Records as people and their programs really save them give the run of a clean file, or a message with the cause."""

import csv
import io
import json
import shutil

import pytest

from moe_mx.recipes.data import tokens
from tests.recipes import runs
from tests.recipes.runs import losses, refusal
from tests.recipes.tuning import arguments, chat, finetune, make_tokenizer, save_base, trained_on

pytestmark = pytest.mark.usefixtures("no_plot")

TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool.function.name }}!{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
ADD = {"name": "add", "arguments": {"a": 1}}
CALLED = f"|<s>add!user:Q</s>assistant:[{json.dumps(ADD)}</s>]tool:3</s>assistant:[A</s>]"
CHAT, PAIRS = "|<s>user:Q</s>assistant:[A</s>]", "|<s>Q1[A1</s>]|<s>Q2[A2</s>]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    base = save_base(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=256)
    make_tokenizer(TEMPLATE).save_pretrained(base)
    return base


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(*rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


OLDER_OPENAI = [
    *chat("Q"),
    {"role": "assistant", "content": "", "function_call": ADD | {"arguments": '{"a": 1}'}},
    {"role": "function", "name": "add", "content": "3"},
    chat("Q", "A")[1],
]
SHAREGPT = sharegpt(("human", "Q"), ("function_call", json.dumps(ADD)), ("observation", "3"), ("gpt", "A"))
WEIGHED = [m | {"weight": weight} for m, weight in zip(chat("P", "B", "Q", "A"), "1011", strict=True)]
LISTS = [json.dumps([message]) for message in chat("Q", "A")]

READ = {  # the file's name and text, what is trained on, and what the user is told
    "a call in ShareGPT": ("a.jsonl", jsonl({"conversations": SHAREGPT, "tools": '[{"name": "add"}]'}), CALLED, ""),
    "OpenAI's older call": ("a.jsonl", jsonl({"messages": OLDER_OPENAI, "functions": [{"name": "add"}]}), CALLED, ""),
    "an empty completion": ("a.csv", "prompt,completion\nQ1,A1\nQ0,\nQ2,A2\nQ3, \n", PAIRS, "2 records are empty"),
    "an empty output": (
        "a.jsonl",
        jsonl(*({"instruction": "Q", "output": output} for output in ("", "A", None))),
        CHAT,
        "2 records are empty",
    ),
    "an empty answer": ("a.jsonl", jsonl({"messages": chat("Q", "A", "R", "")}), CHAT, "1 empty answers"),
    "an empty chat beside a pair": (
        "a.csv",
        "messages,prompt,completion\n,Q1,A1\n[],Q2,A2\n",
        PAIRS,
        "",
    ),
    "lists in cells": ("a.csv", table(["prompt", "completion"], LISTS), CHAT, ""),
    "typed quotes": (
        "a.tsv",
        'prompt\tcompletion\nSay\t"Hello"\nSay\t"Hello," she said.\nSay\t"open\nSay\tshut"\n',
        '|<s>Say["Hello"</s>]|<s>Say["Hello," she said.</s>]|<s>Say["open</s>]|<s>Say[shut"</s>]',
        "",
    ),
    "typed quotes alone": ("a.tsv", 'prompt\tcompletion\nSay\t"Hello"\n', '|<s>Say["Hello"</s>]', ""),
    "a program's quotes": (
        "a.tsv",
        table(["prompt", "completion"], ["Say", '"Hello"'], ["Say", "a\tb\nc"], delimiter="\t"),
        '|<s>Say["Hello"</s>]|<s>Say[a\tb\nc</s>]',
        "",
    ),
    "keys in capitals": (
        "a.json",
        jsonl({"Instruction": "Q", "Input": "I", "output ": "A", "context": "C"}),
        "|<s>user:Q\n\nI</s>assistant:[A</s>]",
        "these keys are not read: context",
    ),
    "a weight as text": (
        "a.jsonl",
        jsonl({"messages": WEIGHED}),
        "|<s>user:P</s>assistant:B</s>user:Q</s>assistant:[A</s>]",
        "",
    ),
    "a key of another trainer": (
        "a.jsonl",
        jsonl({"messages": [m | {"loss": False} for m in chat("Q", "A")]}),
        CHAT,
        "not read: loss (of a message)",
    ),
    **{name: (name, jsonl({"messages": chat("Q", "A")}), CHAT, "") for name in ("a.jsonl.txt", "a.jsonlines", "xaa")},
    "joined tables": (
        "a.csv",
        "prompt,completion\nQ1,A1\n\ufeffCompletion,Prompt\nA2,Q2\nCompletion,Prompt\n",
        PAIRS,
        "",
    ),
    "Excel's separator": ("a.csv", "sep=;\r\nprompt;completion\r\nQ1;A1\r\nQ2;A2\r\n", PAIRS, ""),
    "a title": ("a.csv", "Questions, by week\n;\nid;prompt;completion\n1;Q1;A1\n2;Q2;A2\n", PAIRS, ""),
    "spaces after commas": ("a.csv", 'prompt, completion\nQ1, A1\nQ2, "A2"\n', PAIRS, ""),
    "bare lists": ("a.jsonl", jsonl(chat("Q", "A"), chat("Q", "A")), CHAT * 2, ""),
}


@pytest.mark.parametrize("case", READ)
def test_it_is_read(model, tmp_path, capsys, case):
    name, text, expected, note = READ[case]
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    assert trained_on(model, tmp_path / "run", "--data", tmp_path / name) == expected
    assert note in capsys.readouterr().out


def test_with_the_loss_on_all_an_empty_value_hides_nothing_and_teaches_nothing(model, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,prompt,completion\n,Q1,A1\nDoc,,\n,Q2,\n")
    chats = [{"messages": chat("Q", "A", "R", "", "S", "B")}, {"messages": chat("Q", "")}]
    (tmp_path / "b.jsonl").write_text(jsonl({"messages": [], "text": "Doc"}, {"text": ""}, {"text": None}, *chats))
    more = "--data", tmp_path / "a.csv", tmp_path / "b.jsonl", "--loss-on", "all", "--sequence-length", 8
    assert trained_on(model, tmp_path / "run", *more) == "<s>Q1A1</s><s>Doc</s><s>Doc</s><s>user:Q</s>assistant:A</s>"
    output = capsys.readouterr().out
    assert "4 records are empty" in output and "1 chats are cut short" in output


NAMED = {
    "system beside a string": ("a.csv", "system,prompt,completion\nS,Q,A\n", 'line 2: "system" is for a chat'),
    "a column twice": ("a.csv", "prompt,completion,Completion\nQ,A,B\n", 'line 1: it has "completion" twice'),
    "a key twice": ("a.jsonl", '{"prompt": "Q", "completion": "A", "completion": "B"}', 'has "completion" twice'),
    "half a weight": ("a.jsonl", jsonl([m | {"weight": 0.5} for m in chat("Q", "A")]), '"weight" is 0.5'),
    "lists as Python prints them": ("a.csv", table(["prompt", "completion"], [chat("Q"), chat("A")]), "as JSON"),
    "quotes in doubt": (
        "a.tsv",
        'prompt\tcompletion\nQ\tA\nSay\t"a, b"\n',
        "line 3 has a cell that starts with a quote",
    ),
    "an open quote": ("a.csv", 'prompt,completion\nQ,"A\nR,B\nS,C\n', "line 2: unexpected end of data. A cell that"),
    "no header": ("a.csv", "\nQ1,A1\nQ2,A2\n", "line 2 was taken as the header"),
    "a bad byte": (
        "a.jsonl",
        jsonl(*[{"prompt": "Q", "completion": "A"}] * 2000) + '"\udce9"',
        "line 2001 is not UTF-8",
    ),
}


@pytest.mark.parametrize("case", NAMED)
def test_it_is_refused_with_its_cause(model, tmp_path, capsys, case):
    name, text, message = NAMED[case]
    (tmp_path / name).write_text(text, encoding="utf-8", errors="surrogateescape")
    assert message in refusal(capsys, arguments(model, tmp_path / "run", "--data", tmp_path / name))


def test_sequences_longer_than_the_models_positions_are_told_of(base, tmp_path, capsys):
    finetune(base, tmp_path, "--steps", 1, "--sequence-length", 64)
    assert "--sequence-length is 64, but the model was made for 32 positions" in capsys.readouterr().out


def test_a_run_of_the_second_reading_keeps_its_tokens_or_moves_on_when_told_to(tmp_path, capsys):
    """That reading trained on a repeated header. The folder is what release 0.2.0 wrote, and is never written again."""
    stored = runs.ROOT / "tests" / "recipes" / "data" / "run-reading-2"
    out, data = shutil.copytree(stored / "run", tmp_path / "run"), shutil.copy(stored / "data.csv", tmp_path)
    options = "--data", data, "--set", "model.hidden_size=4", "--set", "model.intermediate_size=8"
    assert "delete" in refusal(capsys, runs.arguments(tmp_path, *options))

    # Its cache knows the file by its place and time, which a checkout does not keep.
    index = json.loads((out / ".cache" / "tokens.json").read_text())
    index["sources"] = tokens._stamp("bytes", [tmp_path / "data.csv"])
    (out / ".cache" / "tokens.json").write_text(json.dumps(index))
    rows = runs.train(tmp_path, *options, "--stop-after", 3)
    assert rows[2]["loss"] == pytest.approx(runs.rows_of(stored)[2]["loss"], rel=1e-4)

    shutil.rmtree(out / ".cache")
    assert losses(runs.train(tmp_path, *options))[:3] == losses(rows)
    assert "reads it better" in capsys.readouterr().out and len(runs.train(tmp_path, *options, "--steps", 5)) == 5
