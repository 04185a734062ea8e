"""Chats as a tokenizer's template writes them, and where the answers lie in that text."""

import copy
import datetime
import json
import re
from typing import Any

from moe_mx.recipes.data.schemas import Chat, Message, Text

NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")  # how a template asks for the date


class Template:
    """Raises ValueError for a chat that the template refuses, or of which it would drop a part."""

    def __init__(self, tokenizer: Any, today: datetime.date) -> None:
        self.tokenizer, self.today = tokenizer, today
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self.closers = (*special, *tokenizer.all_special_tokens)  # Any of them may end a turn.
        self._written: set[str] = set()  # the kinds of part that have been seen to reach the text

    def whole(self, chat: Chat) -> str:
        text = self._render(chat.messages, chat.context)
        for kind, messages, context in _each_part_changed(chat):
            if kind not in self._written and self._renders_as(text, messages, context):
                raise ValueError(
                    f"the model's chat template leaves out its {kind}; write them into a message's content"
                )
            self._written.add(kind)
        return text

    def with_answers(self, chat: Chat) -> list[Text]:
        """Each answer follows the very prompt that the model would be given for it.

        That makes one text, unless the template rewrites earlier turns, as those that drop old reasoning do.
        """
        if not chat.answers():
            return []
        self.whole(chat)
        texts = [Text("")]
        for n in chat.answers():
            prompt = self._render(chat.messages[:n], chat.context, add_generation_prompt=True)
            text = self._render(chat.messages[: n + 1], chat.context)
            # A prompt may end in something that only generation has, such as an opened block of reasoning.
            start = _common_length(prompt, text)
            if start < len(prompt) and start < _common_length(prompt, self._render(chat.messages[:n], chat.context)):
                raise ValueError(
                    f"the chat template rewrites the prompt once message {n + 1} answers it, so the answer cannot be "
                    'found; give "prompt" and "completion" as strings'
                )
            earlier = texts.pop().answers if text.startswith(texts[-1].text) else ()
            end = len(text.rstrip() if text.rstrip().endswith(self.closers) else text)
            texts.append(Text(text, (*earlier, (start, end))))
        return texts

    def _render(self, messages: list[Message], context: dict[str, Any], add_generation_prompt: bool = False) -> str:
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            raise ValueError('it is a chat, but the tokenizer has no chat template; give "prompt" and "completion"')
        template = self.tokenizer.get_chat_template(tools=context.get("tools"))
        template = NOW.sub(lambda call: json.dumps(self.today.strftime(call[2])), template)
        try:
            # A record cannot set an argument that is named here, so it cannot bring a template of its own.
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **context,
            )
        except (TemplateError, TypeError) as error:
            if isinstance(error, TypeError) and (quoted := [_with_arguments_quoted(m) for m in messages]) != messages:
                return self._render(quoted, context, add_generation_prompt)
            raise ValueError(f"the chat template refuses its messages: {error}") from None

    def _renders_as(self, text: str, messages: list[Message], context: dict[str, Any]) -> bool:
        try:
            return self._render(messages, context) == text
        except ValueError:
            return False


def _with_arguments_quoted(message: Message) -> Message:
    """A few templates, such as DeepSeek-V3's, take a tool call's arguments only as a string of JSON."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        if isinstance(arguments := call.get("function", {}).get("arguments"), dict):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message


def _common_length(a: str, b: str) -> int:
    return len(a) if b.startswith(a) else next((n for n in range(len(b)) if a[n] != b[n]), len(b))


def _each_part_changed(chat: Chat) -> list[tuple[str, list[Message], dict[str, Any]]]:
    """For each kind of part that a chat has, the chat with those parts changed."""
    messages, context = chat.messages, chat.context
    changed = [(f'"{key}"', messages, context | {key: None}) for key in ("tools", "documents") if key in context]
    if any("tool_calls" in message for message in messages):
        changed.append(('"tool_calls"', [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages], context))
    for role in dict.fromkeys(m["role"] for m in messages if "tool_calls" not in m):
        longer = [m | {"content": m["content"] + "."} if m["role"] == role else m for m in messages]
        changed.append((f'"{role}" messages', longer, context))
    return changed
