"""From files of chats to tokens."""

import csv
import datetime
import gzip
import json

import pytest

from moe_mx.errors import UsageError
from moe_mx.recipes.data.first_reading import FirstReading
from moe_mx.recipes.data.tokenizer import Answers, Tokenizer
from tests.recipes.runs import losses
from tests.recipes.tuning import PAIRS, TEMPLATE, chat, finetune, make_tokenizer, tokens_of, write_records

SCHEMAS = {
    "messages": lambda q, a: {"id": 1, "prompt": q, "messages": chat(q, a)},
    "parts": lambda q, a: {"messages": chat(*([{"type": "text", "text": t} for t in (x[:2], x[2:])] for x in (q, a)))},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "strings": lambda q, a: {"prompt": f"<s>user: {q}</s>\nassistant: ", "completion": f"{a}</s>\n"},
    "lists": lambda q, a: {"prompt": chat(q, a)[:1], "completion": chat(q, a)[1:]},
}
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL_CHAT = {
    "tools": [{"name": "add"}],
    "messages": [
        {"role": "user", "content": "1+2"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "Three"},
    ],
}


def save(folder, records, name):
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    path = folder / name
    if name == "a.parquet":
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(records), path)
    elif name == "a.csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in records)
    else:
        array = json.dumps(records, indent=1, ensure_ascii=False)
        text = array if name.startswith("array") else "\n".join(lines)
        if "windows" in name:
            text = "\ufeff\r\n" + text.replace("\n", "\r\n\r\n") + "\r\n \r\n"
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return path


FILES = ["a.jsonl", "a.json", "array.json", "windows.jsonl", "array-windows.json", "windows.jsonl.gz", "array.json.gz"]


@pytest.mark.parametrize("name", [*FILES, "a.parquet", "a.csv"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_schema_in_every_format_gives_the_same_tokens(tmp_path, schema, name):
    files = [save(tmp_path, [SCHEMAS[schema](*pair) for pair in PAIRS], name)]
    assert tokens_of(files) == "".join(f"<s>user: {q}</s>\nassistant: {a}</s>\n" for q, a in PAIRS)
    assert tokens_of(files, Answers) == "".join(f"|<s>user: {q}</s>\nassistant: [{a}</s>]" for q, a in PAIRS)


def test_and_so_the_same_losses(chat_base, tmp_path, no_plot):
    runs = []
    for schema, name in (("messages", "a.jsonl"), ("sharegpt", "a.parquet"), ("alpaca", "array-windows.json")):
        data = save(tmp_path, [SCHEMAS[schema](*pair) for pair in PAIRS], name)
        runs.append(
            losses(finetune(chat_base, tmp_path / schema, "--data", data, "--loss-on", "answers", "--steps", 2))
        )
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"messages": chat("a", "b", "c", "d", "e")},
            "|<s>user: a</s>\nassistant: [b</s>]\nuser: c</s>\nassistant: [d</s>]",
        ),
        (
            {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
            "|<s>user: a</s>\nassistant: b</s>\nuser: c</s>\nassistant: [d</s>]",
        ),
        (
            {"messages": [m | {"weight": int(m["content"] == "d")} for m in chat("a", "b", "c", "d")]},
            "|<s>user: a</s>\nassistant: b</s>\nuser: c</s>\nassistant: [d</s>]",
        ),
        (
            {"system": "s", "instruction": "a", "input": "b", "output": "c", "text": "another wording"},
            "|<s>system: s</s>\nuser: a\n\nb</s>\nassistant: [c</s>]",
        ),
        (
            {"history": [["a", "b"]], "instruction": "c", "output": "d"},
            "|<s>user: a</s>\nassistant: [b</s>]\nuser: c</s>\nassistant: [d</s>]",
        ),
        ({"prompt": "2+2=", "completion": "4\n"}, "|<s>2+2=[4\n</s>]"),
        ({"prompt": "", "completion": "4"}, "|<s>[4</s>]"),
    ],
)
def test_what_counts_as_an_answer(tmp_path, record, expected):
    assert tokens_of([write_records(tmp_path / "a.jsonl", [record, {"messages": chat("alone")}])], Answers) == expected


def test_where_a_template_rewrites_earlier_turns_each_answer_gets_its_own_prompt(tmp_path):
    drops_old_reasoning = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('/')[-1]")
    files = [write_records(tmp_path / "a.jsonl", [{"messages": chat("a", "hm/b", "c", "so/d")}])]
    assert tokens_of(files, Answers, drops_old_reasoning) == (
        "|<s>user: a</s>\nassistant: [hm/b</s>]|<s>user: a</s>\nassistant: b</s>\nuser: c</s>\nassistant: [so/d</s>]"
    )
    opens_reasoning = TEMPLATE.replace("assistant: ", "assistant: <think>")
    assert tokens_of(files, Answers, opens_reasoning) == tokens_of(files, Answers)
    counts = "{{ messages | length }}"
    assert tokens_of(files, Answers, counts + TEMPLATE).startswith("|1<s>user: a</s>\nassistant: [hm/b</s>]|3<s>")
    with pytest.raises(UsageError, match="rewrites the prompt once message 2 answers it"):
        tokens_of(files, Answers, TEMPLATE.replace("</s>", counts + "</s>"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_tools_and_their_calls_reach_the_template(tmp_path, name):
    files = [save(tmp_path, [TOOL_CHAT], name)]
    expected = (
        '|[{"name": "add"}]user: 1+2</s>assistant: [{"name": "add", "arguments": {"a": 1}}</s>]'
        "tool: 3</s>assistant: [Three</s>]"
    )
    assert tokens_of(files, Answers, WITH_TOOLS) == expected
    assert '[{"name": "add"}]user' in tokens_of(files, Tokenizer, WITH_TOOLS)
    wants_a_string = WITH_TOOLS.replace("call.function | tojson", "call.function.name + call.function.arguments")
    assert '[add{"a": 1}</s>]' in tokens_of(files, Answers, wants_a_string)


def test_values_that_parquet_holds_as_json_are_read_as_they_were_given(tmp_path):
    """The datasets library stores so whatever has another shape in each record."""
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    properties, contents = {"a": {"default": None}}, ([{"type": "text", "text": "q"}], "a", "5", '{"b": 1}')
    record = {"tools": [{"name": "f", "properties": properties}], "messages": chat(*contents)}
    expected = tokens_of([write_records(tmp_path / "a.jsonl", [record])], Answers, WITH_TOOLS)
    tools = [{"name": "f", "properties": json.dumps(properties)}]
    stored = (*map(json.dumps, contents[:2]), *contents[2:])  # It does not quote a string that is JSON already.
    for messages, kind in (
        (chat(*stored), pa.struct({"role": pa.string(), "content": pa.json_()})),
        ([*map(json.dumps, record["messages"])], pa.json_()),
    ):
        types = {
            "tools": pa.list_(pa.struct({"name": pa.string(), "properties": pa.json_()})),
            "messages": pa.list_(kind),
        }
        table = pa.Table.from_pylist([{"tools": tools, "messages": messages}]).cast(pa.schema(types))
        parquet.write_table(table, tmp_path / "a.parquet")
        assert tokens_of([tmp_path / "a.parquet"], Answers, WITH_TOOLS) == expected


def test_a_tool_does_not_get_the_keys_of_others_from_a_table_that_was_saved_as_json(tmp_path):
    tool = {"name": "add", "strict": None, "properties": {"a": {"default": None, "enum": None}, "b": None}}
    text = tokens_of([write_records(tmp_path / "a.jsonl", [TOOL_CHAT | {"tools": [tool]}])], Answers, WITH_TOOLS)
    assert text.startswith('|[{"name": "add", "properties": {"a": {"default": null}}}]user')


@pytest.mark.parametrize("kind", [Tokenizer, Answers])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (TOOL_CHAT, 'leaves out its "tools"'),
        ({"messages": TOOL_CHAT["messages"]}, 'leaves out its "tool_calls"'),
        ({"messages": [{"role": "narrator", "content": "x"}, *chat("a", "b")]}, 'leaves out its "narrator" messages'),
        ({"messages": [{"role": "user"}]}, 'message 1 of "messages", "content" is missing or null'),
        ({"messages": chat("a", None)}, 'message 2 of "messages", "content" is missing or null'),
        ({"messages": chat("a", 7)}, '"content" is 7'),
        ({"messages": chat([{"type": "image", "url": "a.png"}], "b")}, "has the part {'type': 'image'"),
        ({"conversations": [{"value": "a"}]}, '"role" is None'),
        ({"messages": [{"role": "assistant", "tool_calls": ["add"]}]}, "\"tool_calls\" holds 'add'"),
        ({"messages": ["a"]}, "must be an object"),
        ({"instruction": "a", "output": 4}, '"output" is 4'),
        (
            {"prompt": chat("a"), "completion": "b"},
            r"prompt \(list\), completion \(str\), .*both strings or both lists",
        ),
        ({"messages": chat("a", "b"), "chat_template_kwargs": {"chat_template": "x"}}, "template refuses"),
        ({"messages": chat("a", "\ud800")}, "surrogates"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_line(tmp_path, kind, record, message):
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'narrator'")
    with pytest.raises(UsageError, match=f"a.jsonl, line 2: .*{message}"):
        tokens_of([write_records(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, record])], kind, template)


def test_a_template_gets_the_day_on_which_the_run_began():
    tokenizer = make_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    encoders = [Tokenizer(tokenizer, "", 258) for _ in range(2)]
    for day, encoder in enumerate(encoders, 3):
        encoder.begin_on(datetime.date(2001, 2, day))
    tokens = memoryview(b"".join(encoders[0].record({"messages": chat("a")}))).cast("I").tolist()
    assert tokenizer.decode(tokens).startswith("2001-02-03") and encoders[0].name != encoders[1].name


def test_the_first_reading_keeps_its_faults(tmp_path):
    files = [write_records(tmp_path / name, [TOOL_CHAT]) for name in ("a.jsonl", "b.json")]
    text = tokens_of(files, lambda *arguments: FirstReading(Tokenizer(*arguments)))
    chats = make_tokenizer().apply_chat_template(TOOL_CHAT["messages"], tokenize=False)
    assert text == f"{chats}<s>{json.dumps(TOOL_CHAT)}\n</s>"
