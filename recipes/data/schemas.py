"""What a record means: a text, a prompt with its completion, or a chat. A bad record raises ValueError."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

WITH_ANSWERS = (
    '"messages"; "conversations"; "instruction" and "output"; '
    'or "prompt" and "completion", both strings or both lists of messages'
)
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names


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
        """The messages to train on. OpenAI's format leaves one out with "weight": 0."""
        chosen = (n for n, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight") != 0)
        return [n for n in chosen if n >= max(self.first_answer, 1)]


def meanings(record: Any) -> Iterator[Text | Chat]:
    """Each way to read the record; a caller takes the first that suits it. Alpaca has its chat as a text too."""
    if not isinstance(record, dict):
        raise ValueError(f"it holds a {type(record).__name__}, but must hold an object")
    given = {key: value for key, value in record.items() if value is not None}
    if "messages" in given:
        yield _chat(given, _messages(given, "messages"))
    if isinstance(given.get("text"), str):
        yield Text(given["text"])
    prompt, completion = given.get("prompt"), given.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        yield Text(prompt + completion, ((len(prompt), len(prompt + completion)),))
    elif isinstance(prompt, list) and isinstance(completion, list):
        yield _chat(given, _messages(given, "prompt"), _messages(given, "completion"))
    if "conversations" in given:
        yield _chat(given, _messages(given, "conversations"))
    if "instruction" in given and "output" in given:
        yield _chat(given, _alpaca(given))


def unsuited(record: dict[str, Any], wanted: str) -> ValueError:
    """The error for a record that has no meaning which suits the caller."""
    keys = ", ".join(f"{key} ({'null' if value is None else type(value).__name__})" for key, value in record.items())
    return ValueError(f"it has {keys or 'no keys'}, but {wanted}")


def _chat(record: dict[str, Any], messages: list[Message], completion: list[Message] | None = None) -> Chat:
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        messages = [_message({"role": "system", "content": record["system"]}), *messages]
    context = dict(_decoded(record, "chat_template_kwargs", dict))
    context |= {key: value for key in ("tools", "documents") if (value := _decoded(record, key, list))}
    return Chat(messages + (completion or []), context, 0 if completion is None else len(messages))


def _decoded(holder: dict[str, Any], key: str, kind: type) -> Any:
    """A list or an object, which tables and OpenAI's format store as a string of JSON."""
    value = holder.get(key) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, kind):
        raise ValueError(f'"{key}" must be {"a list" if kind is list else "an object"}, but is {holder[key]!r:.60}')
    return value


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
    message = {key: value for key, value in given.items() if value is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if not isinstance(role, str):
        raise ValueError(f'"role" is {role!r:.60}, but must be a string, such as "user"')
    if calls := _decoded(message, "tool_calls", list):
        message["tool_calls"], content = [_tool_call(call) for call in calls], content or ""
    else:
        message.pop("tool_calls", None)
    if isinstance(content, list) and content:
        content = "".join(map(_text_part, content))
    if not isinstance(content, str):
        raise ValueError(f'"content" is {"missing or null" if content is None else repr(content)[:60]}, not a string')
    role = role.strip().lower()
    return message | {"role": ROLES.get(role, role), "content": content}


def _text_part(part: Any) -> str:
    if not (isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)):
        raise ValueError(f'"content" has the part {part!r:.60}, but only {{"type": "text", "text": ...}} can be read')
    return part["text"]


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, and would quote a string of JSON a second time."""
    if not (isinstance(call, dict) and isinstance(function := call.get("function", call), dict)):
        raise ValueError(f'"tool_calls" holds {call!r:.60}, but must hold objects with "name" and "arguments"')
    function = function | {"arguments": _decoded(function, "arguments", dict)}
    return call | {"function": function} if "function" in call else function


def _alpaca(record: dict[str, Any]) -> list[Message]:
    for key in ("instruction", "input", "output"):
        if not isinstance(record.get(key, ""), str):
            raise ValueError(f'"{key}" is {record[key]!r:.60}, but must be a string')
    question = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
    messages = []
    for turn in (*_decoded(record, "history", list), [question, record["output"]]):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise ValueError(f'"history" holds {turn!r:.60}, but must hold pairs of a question and its answer')
        messages += [
            _message({"role": "user", "content": turn[0]}),
            _message({"role": "assistant", "content": turn[1]}),
        ]
    return messages
