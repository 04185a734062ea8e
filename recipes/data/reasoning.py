"""An answer's reasoning, which records and templates keep either between tags in its content or under a key."""

import dataclasses
import json
import re
from dataclasses import dataclass
from typing import Any

from moe_mx.recipes.data.schemas import REASONING, Chat, Message
from moe_mx.recipes.data.template import MARK, Template

OPEN, CLOSE = "<think>", "</think>"
INLINE = re.compile(rf"\s*{OPEN}\s*(.*?)\s*{CLOSE}\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Place:
    """Where a template needs it, if it takes only one of the two."""

    under_key: bool = False  # It would write an empty block of its own before the one in the content.
    in_content: bool = False  # Its prompt opens a block, and it reads no key.
    newline: str = ""  # what it puts after the opening tag


class Reasoning:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._places: dict[str, Place] = {}  # by the chat's chat_template_kwargs

    def placed(self, chat: Chat) -> Chat:
        """The chat, with all reasoning where the template reads it."""
        switches = {key: value for key, value in chat.context.items() if key not in ("tools", "documents")}
        if (name := json.dumps(switches, default=str)) not in self._places:
            self._places[name] = self._place(switches)
        messages = [_moved(m, self._places[name]) if m["role"] == "assistant" else m for m in chat.messages]
        return dataclasses.replace(chat, messages=messages)

    def _place(self, switches: dict[str, Any]) -> Place:
        question, mark = {"role": "user", "content": "."}, MARK.format(0)
        answers = {"content": "."}, {"content": f"{OPEN}.{CLOSE}."}, {"content": ".", REASONING[0]: mark}
        try:
            prompt = self.template.render([question], switches, as_prompt=True)
            plain, inline, keyed = (
                self.template.render([question, {"role": "assistant"} | answer], switches) for answer in answers
            )
        except ValueError:  # The record's own messages will show whether they are refused too.
            return Place()
        if mark in keyed:
            return Place(under_key=0 < plain.count(CLOSE) < inline.count(CLOSE))
        return Place(in_content=prompt.rstrip().endswith(OPEN), newline="\n" * prompt.endswith("\n"))


def _moved(message: Message, place: Place) -> Message:
    keyed = next((message[key] for key in REASONING if isinstance(message.get(key), str) and message[key].strip()), "")
    inline, rest = INLINE.fullmatch(message["content"]), {k: v for k, v in message.items() if k not in REASONING}
    if place.under_key and inline and not keyed:
        return rest | {REASONING[0]: inline[1], "content": inline[2]}
    if place.in_content and keyed and not inline:
        gap = place.newline
        return rest | {"content": f"{OPEN}{gap}{keyed.strip()}{gap}{CLOSE}{2 * gap}{message['content']}"}
    return message
