"""What a record means: a text, a prompt with its completion, or a chat. A bad record raises ValueError."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

WITH_ANSWERS = (
    '"messages"; "conversations"; "instruction" and "output"; '
    'or "prompt" and "completion", both strings or both lists of messages'
)
# The keys that make a record, and those that add to a chat.
FORMS = ({"messages"}, {"text"}, {"prompt", "completion"}, {"conversations"}, {"instruction", "output"})
CONTEXT = {"system", "tools", "functions", "documents", "chat_template_kwargs"}
KEYS = set().union(*FORMS, CONTEXT, {"input", "history"})
LISTS = {"messages", "conversations", "history", "tools", "functions", "documents"}  # in a table, strings of JSON
REASONING = ("reasoning_content", "reasoning", "thinking")  # keys of a message
# What ShareGPT, Gemini and OpenAI's older format call the roles.
ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
CALLERS = ("function_call", "tool_call")  # roles of a message that is nothing but a tool call, as JSON
WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Text:
    text: str
    answers: tuple[tuple[int, int], ...] = ()  # ranges of characters


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    context: dict[str, Any] = field(default_factory=dict)  # what else the template takes, such as tools
    first_answer: int = 0  # The messages before this one are a prompt, even those of the assistant.

    def answers(self) -> list[int]:
        """The messages to train on, empty ones included. OpenAI's format leaves one out with "weight": 0."""
        chosen = (n for n, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight") != 0)
        return [n for n in chosen if n >= max(self.first_answer, 1)]


Meaning = Text | Chat


def says_nothing(message: Message) -> bool:
    return all(_is_empty(message.get(key)) for key in ("content", "tool_calls", *REASONING))


def is_message(value: Any) -> bool:
    keys = {plain_key(key) for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"}) and not makes_a_record(keys)


def makes_a_record(keys: Collection[str]) -> bool:
    return any(form.issubset(keys) for form in FORMS)


def plain_key(key: str) -> str:
    return key.strip().lower()


def check_unique(keys: Iterable[str]) -> None:
    """Of two values under one name, one would be lost."""
    read = [key for key in map(plain_key, keys) if key in KEYS or key in ("role", "content")]
    if twice := next((key for n, key in enumerate(read) if key in read[:n]), None):
        raise ValueError(f'it has "{twice}" twice; remove or rename one of them')


def interpret(record: Any, suits: Callable[[Meaning], bool], wanted: str) -> tuple[Meaning | None, set[str]]:
    """The record's first meaning that suits the caller, and the keys that play no part in it.

    An empty value counts as null. The meaning is None if what should be trained on is empty.
    """
    if isinstance(record, list) and record and is_message(record[0]):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise ValueError(f"it holds a {type(record).__name__}, but must hold an object")
    check_unique(record)
    record = {plain_key(key): value for key, value in record.items()}
    given = {key: value for key, value in record.items() if not _is_empty(value)}
    given = {key: value for key, value in given.items() if key not in LISTS or value not in ("[]", "null")}
    for meaning, keys in _meanings(record, given):
        if suits(meaning):
            return meaning, given.keys() - keys
    if makes_a_record(record) and not given.keys() & {"messages", "text", "completion", "conversations", "output"}:
        return None, set()
    kinds = ", ".join(f"{key} ({type(record[key]).__name__ if key in given else 'empty'})" for key in record)
    raise ValueError(f"it has {kinds or 'no keys'}, but {wanted}")


def _is_empty(value: Any) -> bool:
    """pandas writes NaN for null."""
    return not value.strip() if isinstance(value, str) else value is None or value in ([], {}) or value != value


def _meanings(record: dict[str, Any], given: dict[str, Any]) -> Iterator[tuple[Meaning, set[str]]]:
    """Each way to read the record, with the keys that it reads. Alpaca has its chat as a text too."""
    if messages := _messages(given, "messages"):
        yield _chat(given, {"messages"}, messages)
    if isinstance(given.get("text"), str):
        yield Text(given["text"]), {"text"}
    if "prompt" in record and "completion" in given:
        keys, completion = {"prompt", "completion"}, given["completion"]
        prompt = given.get("prompt", record["prompt"] if isinstance(record["prompt"], str) else "")
        if isinstance(prompt, str) and isinstance(completion, str) and not LIST_OF_MESSAGES.match(prompt):
            if extra := sorted(given.keys() & CONTEXT):
                raise ValueError(
                    f'"{extra[0]}" is for a chat, but "prompt" and "completion" are strings, which no template sees; '
                    "write it into the prompt, or give both as lists of messages"
                )
            yield Text(prompt + completion, ((len(prompt), len(prompt + completion)),)), keys
        elif all(isinstance(x, list) or LIST_OF_MESSAGES.match(str(x)) for x in (prompt, completion)):
            yield _chat(given, keys, _messages(given, "prompt"), _messages(given, "completion"))
    if messages := _messages(given, "conversations"):
        # ShareGPT lists its tools as bare functions.
        yield _chat(given | {"tools": _as_tools(given, "tools")}, {"conversations"}, messages)
    if "instruction" in record and "output" in given:
        yield _chat(given, {"instruction", "input", "output", "history"}, _alpaca(given))


def _chat(
    given: dict[str, Any], keys: set[str], messages: list[Message], completion: list[Message] | None = None
) -> tuple[Chat, set[str]]:
    systems = [message["content"] for message in messages if message["role"] == "system"]
    if "system" in given and not systems:
        messages = [_message({"role": "system", "content": given["system"]}), *messages]
    unread = {"system"} if systems and given.get("system") not in systems else set()
    context = dict(_decoded(given, "chat_template_kwargs", dict))
    tools = _without_nulls(_decoded(given, "tools", list) + _as_tools(given, "functions"))
    context |= {key: x for key, x in (("tools", tools), ("documents", _decoded(given, "documents", list))) if x}
    first_answer = 0 if completion is None else len(messages)
    return Chat(messages + (completion or []), context, first_answer), keys | CONTEXT - unread


def _without_nulls(schema: Any) -> Any:
    """A table that is saved as JSON gives each tool the keys of all others. Only a default can be meant as null."""
    if isinstance(schema, dict):
        return {key: _without_nulls(x) for key, x in schema.items() if x is not None or key == "default"}
    return [_without_nulls(item) for item in schema] if isinstance(schema, list) else schema


def _as_tools(given: dict[str, Any], key: str) -> list[Any]:
    tools = _decoded(given, key, list)
    return [_function(tool) if isinstance(tool, dict) and "function" not in tool else tool for tool in tools]


def _function(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _decoded(holder: dict[str, Any], key: str, kind: type) -> Any:
    """A list or an object, which tables and OpenAI's format store as a string of JSON."""
    value = holder.get(key) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        value = ""
    if value is not None and not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise ValueError(f'"{key}" must be {wanted}, or one written as JSON, but is {holder[key]!r:.60}')
    return value or kind()


def _messages(record: dict[str, Any], key: str) -> list[Message]:
    messages = []
    for number, message in enumerate(_decoded(record, key, list), 1):
        try:
            messages.append(_message(message))
        except ValueError as error:
            raise ValueError(f'in message {number} of "{key}", {error}') from None
    return messages


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f'there is {given!r:.60}, but there must be an object with "role" and "content"')
    check_unique(given)
    message = {plain_key(key): value for key, value in given.items() if value is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if not isinstance(role, str):
        raise ValueError(f'"role" is {role!r:.60}, but must be a string, such as "user"')
    role, calls = plain_key(role), _decoded(message, "tool_calls", list)
    if function := _decoded(message, "function_call", dict):
        calls = [*calls, _function(function)]
    if role in CALLERS:
        role, content, calls = "assistant", "", [*calls, *map(_function, _called(role, content))]
    message = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    if calls:
        message["tool_calls"], content = [_tool_call(call) for call in calls], content or ""
    if isinstance(content, list):
        content = "".join(map(_text_part, content))
    if not isinstance(content, str):
        raise ValueError(f'"content" is {"missing or null" if content is None else repr(content)[:60]}, not a string')
    if "weight" in message:
        if (weight := plain_key(str(message["weight"]))) not in WEIGHTS:
            raise ValueError(f'"weight" is {message["weight"]!r:.60}, but must be 0 or 1')
        message["weight"] = WEIGHTS[weight]
    return message | {"role": ROLES.get(role, role), "content": content}


def _called(role: str, content: Any) -> list[Any]:
    if isinstance(content, list) or str(content).lstrip().startswith("["):
        return _decoded({role: content}, role, list)
    return [_decoded({role: content}, role, dict)]


def _text_part(part: Any) -> str:
    if not (isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)):
        raise ValueError(f'"content" has the part {part!r:.60}, but only {{"type": "text", "text": ...}} can be read')
    return part["text"]


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, and would quote a string of JSON a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'"tool_calls" holds {call!r:.60}, but must hold objects with "name" and "arguments"')
    key = "parameters" if "parameters" in function and "arguments" not in function else "arguments"  # Llama's word
    function = {k: v for k, v in function.items() if k != "parameters"} | {"arguments": _decoded(function, key, dict)}
    return call | {"function": function} if "function" in call else function


def _alpaca(record: dict[str, Any]) -> list[Message]:
    for key in ("instruction", "input", "output"):
        if not isinstance(record.get(key, ""), str):
            raise ValueError(f'"{key}" is {record[key]!r:.60}, but must be a string')
    question = "\n\n".join(record[key] for key in ("instruction", "input") if key in record)
    messages = []
    for turn in (*_decoded(record, "history", list), [question, record["output"]]):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise ValueError(f'"history" holds {turn!r:.60}, but must hold pairs of a question and its answer')
        messages += [
            _message({"role": "user", "content": turn[0]}),
            _message({"role": "assistant", "content": turn[1]}),
        ]
    return messages
