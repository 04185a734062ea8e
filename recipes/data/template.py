"""A tokenizer's chat template: what it writes of a chat, and what it leaves out."""

import copy
import datetime
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moe_mx.recipes.data.schemas import REASONING, Chat, Message

NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")  # how a template asks for the date
# The tags around reasoning within a message.
OPENS = r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|<\|channel>thought"
CLOSES = r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<channel\|>"
THINK = re.compile(f"({OPENS}|{CLOSES})")
# A template is a program, so we learn what it does with a part of a chat by writing a mark into that part.
MARK, MARKS = "x7391n{}x", re.compile(r"x7391n\d+x")
CUT, BESIDE_CALLS = "the start of their content", "their content beside tool calls"
MESSAGE_KEYS = {"role", "content", "tool_calls", "weight", "name", "tool_call_id", *REASONING}


@dataclass(frozen=True)
class Probe:
    """A chat with marks in its parts."""

    messages: list[Message]
    text: str
    hidden: set[tuple[int, str]]  # the parts of answers that the text lacks, each with its message's number


class Template:
    """Raises ValueError for a chat that the template refuses, or of which it would drop what the model must see."""

    def __init__(self, tokenizer: Any, today: datetime.date) -> None:
        self.tokenizer, self.today = tokenizer, today
        self._written: set[str] = set()  # the keys of the context that have been seen to reach the text

    def render(self, messages: list[Message], context: dict[str, Any], as_prompt: bool = False) -> str:
        from jinja2 import TemplateError

        template = NOW.sub(lambda call: json.dumps(self.today.strftime(call[2])), self._source(context))
        texts, errors = [], []
        for spelled in _spellings([*map(_under_every_name, messages)]):
            try:
                # A record cannot set an argument that is named here, so it cannot bring a template of its own.
                text = self.tokenizer.apply_chat_template(
                    spelled, chat_template=template, tokenize=False, add_generation_prompt=as_prompt, **context
                )
            except (TemplateError, TypeError) as error:
                errors.append(error)
                continue
            # A template that expects a string prints an object as Python does, which is no JSON.
            arguments = (_function_of(call)["arguments"] for m in spelled for call in m.get("tool_calls", ()))
            if not any(isinstance(each, dict) and each and str(each) in text for each in arguments):
                return text
            texts.append(text)
        if texts:
            return texts[0]
        raise ValueError(f"the chat template refuses its messages: {errors[0]}")

    def probe(self, chat: Chat, first: int) -> Probe:
        """Checks the messages from number `first` on. A part may show only in the prompt for the last of them."""
        marked, parts = _marked(chat.messages, first)
        text = self.render(marked, chat.context)
        lacking = parts.keys() - MARKS.findall(text)
        if first < len(marked) - 1 and chat.first_answer == len(marked) - 1 and lacking:
            lacking -= set(MARKS.findall(self.render(marked[:-1], chat.context, as_prompt=True)))
        lost = [part for mark, (_, part, is_needed) in parts.items() if is_needed and mark in lacking]
        for key in chat.context.keys() & {"tools", "documents"} - self._written:
            if self._ignores(key, marked, chat.context, text):
                lost.insert(0, f'"{key}"')
            else:
                self._written.add(key)
        if lost:
            raise ValueError(f"the model's chat template leaves out its {lost[0]}; write them into a message's content")
        return Probe(marked, text, {parts[mark][:2] for mark in lacking})

    def unread(self, chat: Chat) -> set[str]:
        """The keys of messages that mean nothing here, and that the template does not name."""
        source = self._source(chat.context)
        keys = {key for message in chat.messages for key in message} - MESSAGE_KEYS
        return {f"{key} (of a message)" for key in keys if not re.search(rf"""[.'"]{re.escape(key)}\b""", source)}

    def _source(self, context: dict[str, Any]) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError('it is a chat, but the tokenizer has no chat template; give "prompt" and "completion"')
        return self.tokenizer.get_chat_template(tools=context.get("tools"))

    def _ignores(self, key: str, messages: list[Message], context: dict[str, Any], text: str) -> bool:
        try:
            return self.render(messages, context | {key: None}) == text
        except ValueError:
            return False


def _function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)


def _under_every_name(message: Message) -> Message:
    """Each template reads reasoning under one key, and older releases of transformers fill in none of the others."""
    reasoning = next(filter(None, map(message.get, REASONING)), None)
    return message | {key: message.get(key) or reasoning for key in REASONING} if reasoning else message


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The messages as they are, and then as templates want them that are strict about tool calls."""
    yield messages
    if any("tool_calls" in message for message in messages):
        completed = _with_ids(messages)
        yield from (_with_arguments_quoted(messages), completed, _with_arguments_quoted(completed))


def _with_arguments_quoted(messages: list[Message]) -> list[Message]:
    """DeepSeek-V3's takes the arguments only as a string of JSON."""
    messages = copy.deepcopy(messages)
    for function in (_function_of(call) for message in messages for call in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def _with_ids(messages: list[Message]) -> list[Message]:
    """Mistral's needs an id of nine characters on each call and on its result, which older formats lack."""
    completed, count = [], 0
    waiting: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [
                {"type": "function", "id": f"call{count + n:05}", "function": _function_of(call)} | call
                for n, call in enumerate(calls)
            ]
            message, count, waiting = message | {"tool_calls": calls}, count + len(calls), [c["id"] for c in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0)} | message
        completed.append(message)
    return completed


def _marked(messages: list[Message], first: int) -> tuple[list[Message], dict[str, tuple[int, str, bool]]]:
    """Also returns each mark's message, what part of it that is, and whether a chat is wrong without that part."""
    parts: dict[str, tuple[int, str, bool]] = {}

    def mark(number: int, part: str, is_needed: bool = False) -> str:
        parts[new := MARK.format(len(parts))] = number, part, is_needed
        return new

    marked = messages[:first] + copy.deepcopy(messages[first:])
    for n, message in enumerate(marked[first:], first):
        role, calls = message["role"], message.get("tool_calls", ())
        if role == "assistant":
            for key in REASONING:
                if isinstance(message.get(key), str) and message[key].strip():
                    message[key] += mark(n, f'their "{key}"')
            pieces = enumerate(THINK.split(message["content"]))  # Every second one is a tag.
            message["content"] = "".join(mark(n, CUT) + x if x.strip() and not i % 2 else x for i, x in pieces)
        if message["content"].strip():
            message["content"] += mark(n, BESIDE_CALLS) if calls else mark(n, f'"{role}" messages', True)
        for index, call in enumerate(calls):
            _function_of(call)["name"] += mark(n, '"tool_calls"' + " after a message's first" * bool(index), True)
    return marked, parts
