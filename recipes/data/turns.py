"""One answer of a chat, as the model meets it in use: the prompt that it gets, and all it writes until it stops."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from moe_mx.recipes.data.schemas import Chat, Message
from moe_mx.recipes.data.template import BESIDE_CALLS, CLOSES, CUT, MARK, MARKS, OPENS, THINK, Probe, Template

HERE = MARK.format(0)
NO_REASONING = re.compile(rf"(?:(?:{OPENS})\s*)?({CLOSES})\s*\Z")  # ends a prompt that asks for none


@dataclass(frozen=True)
class Answer:
    text: str  # the prompt, and then the answer
    start: int  # of the answer
    stop: str | None  # the token that ends it
    remarks: list[str]  # each is the rest of a sentence that starts with a count


class Turns:
    """stops: the tokens at which the model's generation is known to end, beside the tokenizer's own."""

    def __init__(self, template: Template, stops: Sequence[int]) -> None:
        self.template, tokenizer = template, template.tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.special = _longest_first([*(t.content for t in added if t.special), *tokenizer.all_special_tokens])
        self._added = _longest_first([*(token.content for token in added), *self.special])
        known = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens([n for n in stops if 0 <= n < len(tokenizer)])]
        stop = _any_of(token for token in known if token in self._added)
        self._stops, self._opener = re.compile(rf"({stop})(\s*({stop}))*"), re.compile(rf"\s*({_any_of(self._added)})")

    def answer(self, chat: Chat, n: int, checked: int) -> Answer:
        """Message `n`. Those from `checked` on have not been seen to reach the text yet."""
        messages, context = chat.messages[: n + 1], chat.context
        prompt, text = self.template.render(messages[:n], context, True), self.template.render(messages, context)
        probe = self.template.probe(Chat(messages, context, n), checked)
        hidden, remarks = {part for number, part in probe.hidden if number == n}, []
        if BESIDE_CALLS in hidden:
            hidden.discard(CUT)
        if CUT in hidden and (restored := self._restored(messages, context, prompt)):
            hidden.remove(CUT)
            text = restored
            remarks.append("answers keep the reasoning that the chat template cuts from them, as the model writes it")
        remarks += [f"answers lose {part}, which the chat template never shows" for part in sorted(hidden)]
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._after_prompt(messages, context, prompt, text)
        closed = NO_REASONING.search(prompt) if start < len(prompt) else None
        if closed and start >= closed.start() and closed[1] not in text[closed.start() :]:
            text, start = prompt + text[closed.start() :], len(prompt)
        if start < len(prompt):
            cure = "chat_template_kwargs that switch reasoning on"
            cure = cure if closed else "reasoning, or chat_template_kwargs that switch it off"
            remarks.append(
                f"answers do not follow the {prompt[-20:]!r} that ends their prompt in use, and are trained on as the "
                f"template writes them; give them {cure}"
            )
        text, stop = self._stopped(text, start, probe, context)
        return Answer(text, start, stop, remarks)

    def _restored(self, messages: list[Message], context: dict[str, Any], prompt: str) -> str | None:
        """The chat with its last content whole. None if the prompt has closed the reasoning already."""
        content = messages[-1]["content"]
        rendered = self.template.render([*messages[:-1], messages[-1] | {"content": HERE}], context)
        head, found, tail = rendered.partition(HERE)
        if not head.startswith(prompt) or THINK.search(head, len(prompt)):
            head = prompt
        tag = next((tag for tag in THINK.findall(head) if head.rstrip().endswith(tag)), "")
        if not found or re.fullmatch(CLOSES, tag):
            return None
        if tag:
            content = content.lstrip().removeprefix(tag)
        return head + (content.lstrip() if tag and not head.endswith(tag) else content) + tail

    def _after_prompt(
        self, messages: list[Message], context: dict[str, Any], prompt: str, text: str
    ) -> tuple[str, int]:
        """The text and its answer's start, where the template writes the prompt in another way once it is answered.

        A prompt may end in something that only generation has, such as an opened block of reasoning. Or earlier turns
        change, and then the answer is what the template writes after the message before it.
        """
        start = _shared(prompt, text)
        if start >= _shared(prompt, self.template.render(messages[:-1], context)):
            return text, start
        before = [*messages[:-2], messages[-2] | {"content": messages[-2]["content"] + HERE}]
        asked, plain, answered = (
            self.template.render(chat, context, as_prompt).partition(HERE)[2]
            for chat, as_prompt in ((before, True), (before, False), ([*before, messages[-1]], False))
        )
        shared = _shared(asked, answered)
        if not answered or shared < _shared(asked, plain) or not prompt.endswith(asked[shared:]):
            raise ValueError(
                f"the chat template rewrites the prompt once message {len(messages)} answers it, so the answer cannot "
                'be found; end the chat before it, or give "prompt" and "completion" as strings'
            )
        start = len(prompt) - len(asked) + shared
        return prompt[:start] + answered[shared:], start

    def _stopped(self, text: str, start: int, probe: Probe, context: dict[str, Any]) -> tuple[str, str | None]:
        """The text through the token that stops the model, and that token."""
        ending = MARKS.split(probe.text)[-1]  # what the template writes after the answer's own words
        after = max(len(text) - _shared(text[::-1], ending[::-1]), start)
        if runs := list(self._stops.finditer(text, after)):
            return text[: runs[-1].end(1)], runs[-1][1]
        if self._leaves_turns_open:
            if opener := self._opener.match(self._next_turn(probe, context, ending)):
                return text + opener[0], opener[1]
        elif closer := next(filter(text[after:].rstrip().endswith, self._added), None):
            return text.rstrip(), closer
        end = self.template.tokenizer.eos_token
        return text + (end or ""), end

    @functools.cached_property
    def _leaves_turns_open(self) -> bool:
        """As GLM's template does. Such a model stops by writing the token that begins the next turn."""
        messages = [{"role": "user", "content": "."}, {"role": "assistant", "content": HERE}]
        try:
            return not self.template.render(messages, {}).rstrip().endswith(self._added)
        except ValueError:
            return False

    def _next_turn(self, probe: Probe, context: dict[str, Any], ending: str) -> str:
        role = "tool" if "tool_calls" in probe.messages[-1] else "user"
        longer = self.template.render([*probe.messages, {"role": role, "content": "."}], context)
        rest = MARKS.split(longer)[-1]
        return rest[len(ending) :] if rest.startswith(ending) else ""


def _shared(a: str, b: str) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _longest_first(tokens: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(tokens), key=len, reverse=True))


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, tokens)) or "(?!)"
