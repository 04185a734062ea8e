"""A Hugging Face tokenizer as an encoder: of whole documents, or of conversations with their answers marked."""

import bisect
import contextlib
import dataclasses
import datetime
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_mx.errors import UsageError
from moe_mx.recipes.data.packing import ANSWER, FIRST, TOKEN
from moe_mx.recipes.data.reasoning import Reasoning
from moe_mx.recipes.data.records import reader_of
from moe_mx.recipes.data.schemas import WITH_ANSWERS, Chat, Text, says_nothing
from moe_mx.recipes.data.template import Template
from moe_mx.recipes.data.tokens import EMPTY, Encoder, Findings
from moe_mx.recipes.data.turns import Turns

ON_PROMPTS_TOO = (
    "the loss covers prompts too, and conversations are cut anywhere; for instruction tuning, add --loss-on answers"
)
HIDDEN_IN_CHATS = (
    "chats have reasoning or other text in their answers that the chat template leaves out; "
    "--loss-on answers trains on each answer as the model writes it"
)
SEVERAL_PASSES = "chats take several passes, as the template rewrites earlier turns and an answer needs its own"


class Tokenizer(Encoder):
    """A text starts as the tokenizer starts one, and a chat as its template does. Both end with the end token.

    stops: the tokens at which the model's generation ends. length: of a sequence.
    is_adapter: whether the result is loaded beside the base model, which then goes by its own `stops`.
    """

    dtype = "<u4"

    def __init__(
        self,
        tokenizer: Any,
        fingerprint: str,
        vocabulary: int,
        stops: Sequence[int] = (),
        length: int = sys.maxsize,
        is_adapter: bool = False,
    ) -> None:
        self.tokenizer, self.vocabulary, self.length, self.found = tokenizer, vocabulary, length, Findings()
        self.name, self.options = f"{type(self).__name__} {fingerprint} {vocabulary}", f"{stops} {length} {is_adapter}"
        self.fixed_stops = stops if is_adapter else ()
        self.start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.template = Template(tokenizer, datetime.date.today())
        self.turns, self.reasoning = Turns(self.template, stops), Reasoning(self.template)
        self._ends_seen: set[bool] = set()  # whether with a tool call or without

    def begin_on(self, today: datetime.date) -> None:
        """Some chat templates write the date into the prompt."""
        self.template.today = today
        if "strftime_now" in str(self.tokenizer.chat_template):
            self.name += f" {today}"

    def text(self, document: Iterable[str], is_chat: bool = False) -> Iterator[bytes]:
        start, piece = [] if is_chat else self.start, ""
        for piece in document:
            ids = self._encode(piece)["input_ids"]
            yield np.array(ids if ids[:1] == start else start + ids, self.dtype).tobytes()
            start = []
        if piece and self.tokenizer.eos_token_id is not None and not piece.rstrip().endswith(self.tokenizer.eos_token):
            yield np.array([self.tokenizer.eos_token_id], self.dtype).tobytes()

    def record(self, record: Any) -> Iterator[bytes]:
        meaning = self.meaning(record, lambda meaning: True, f'needs a string under "text"; {WITH_ANSWERS}')
        if isinstance(meaning, Chat) or (meaning and meaning.answers):
            self.found.remarks.add(ON_PROMPTS_TOO)
        if isinstance(meaning, Chat):
            return self.text(self._whole(self.reasoning.placed(meaning)), is_chat=True)
        if meaning and meaning.answers:
            self._closed(meaning)
        return self.document(meaning.text if meaning else "")

    def _whole(self, chat: Chat) -> list[str]:
        """The loss covers every token, so a chat ends with the last answer before an empty one."""
        self.found.unread |= self.template.unread(chat) | {"weight" for m in chat.messages if m.get("weight") == 0}
        answers = chat.answers()
        if empty := next((n for n in answers if says_nothing(chat.messages[n])), 0):
            answers = [n for n in answers if n < empty]
            self.found.counts["chats are cut short before an empty answer" if answers else EMPTY] += 1
            if not answers:
                return []
            chat = dataclasses.replace(chat, messages=chat.messages[: answers[-1] + 1])
        text = self.template.render(chat.messages, chat.context)
        self.found.counts[HIDDEN_IN_CHATS] += bool(self.template.probe(chat, 0).hidden)
        for n in answers:
            if (calls := "tool_calls" in chat.messages[n]) not in self._ends_seen:
                self._ends_seen.add(calls)
                with contextlib.suppress(ValueError):  # The whole chat needs no answer to be found.
                    self._stops_at(self.turns.answer(chat, n, n).stop)
        return [text]

    def _closed(self, text: Text) -> Text:
        """A prompt and its completion, through the token that ends it."""
        stop = next(filter(text.text.rstrip().endswith, self.turns.special), None)
        self._stops_at(stop or self.tokenizer.eos_token)
        closed = text.text.rstrip() if stop else text.text + (self.tokenizer.eos_token or "")
        return Text(closed, ((text.answers[0][0], len(closed)),))

    def _stops_at(self, token: str | None) -> None:
        if token:
            self.found.stops.add(self.tokenizer.convert_tokens_to_ids(token))

    def _encode(self, text: str, **options: bool) -> Any:
        text.encode()  # JSON can spell half of a surrogate pair, which is no character.
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, **options)
        if (largest := max(encoded["input_ids"], default=0)) >= self.vocabulary:
            raise UsageError(f"the tokenizer gave the token {largest}, but the model has only {self.vocabulary}")
        return encoded


class Answers(Tokenizer):
    """Writes what `packing.Conversations` reads."""

    def file(self, path: Path) -> Iterator[bytes]:
        if not self.tokenizer.is_fast:
            raise UsageError("--loss-on answers needs each token's place in the text; give the model a tokenizer.json")
        if not (reader := reader_of(path)):
            raise UsageError(f"{path} is plain text, in which --loss-on answers finds no answers; leave either out")
        return self.records(path, reader)

    def record(self, record: Any) -> Iterator[bytes]:
        wanted = f"--loss-on answers needs {WITH_ANSWERS}"
        meaning = self.meaning(record, lambda meaning: isinstance(meaning, Chat) or bool(meaning.answers), wanted)
        if meaning is None:
            return iter(())
        if isinstance(meaning, Text):
            marked = [self._marked(self._closed(meaning), self.start)]
        else:
            marked = [self._marked(text, []) for text in self._passes(self.reasoning.placed(meaning))]
        conversations = [tokens for tokens in marked if any(token & ANSWER for token in tokens[1:])]
        self.found.counts["records have no answer, and are left out"] += not conversations
        self.found.counts[SEVERAL_PASSES] += len(conversations) > 1
        for tokens in conversations:
            if self.fixed_stops and tokens[-1] & TOKEN not in self.fixed_stops:
                tokens.append(self.fixed_stops[0] | ANSWER)
        return (np.array([first | FIRST, *rest], self.dtype).tobytes() for first, *rest in conversations)

    def _passes(self, chat: Chat) -> list[Text]:
        """Each answer follows the very prompt that the model would be given for it.

        That makes one text, unless the template rewrites earlier turns, as those that drop old reasoning do. Each
        answer costs a rendering of all before it, so those past the sequence's end are skipped. The last is not: it
        shows how long the chat is.
        """
        counts, texts = self.found.counts, [Text("")]
        self.found.unread |= self.template.unread(chat)
        answers = [n for n in chat.answers() if not says_nothing(chat.messages[n])]
        counts["empty answers are left out"] += len(chat.answers()) - len(answers)
        checked, full, full_for_good = 0, False, False
        for n in answers:
            # A prompt gets shorter only where a user's turn lets the template drop the reasoning before it.
            after_user = chat.messages[n - 1]["role"] == "user"
            if full and (full_for_good or not after_user) and n != answers[-1]:
                counts[f"more answers begin past the {self.length} tokens of a sequence, and are left out"] += 1
                checked = n + 1
                continue
            answer, checked = self.turns.answer(chat, n, checked), n + 1
            counts.update(answer.remarks)
            self._stops_at(answer.stop)
            earlier = texts.pop().answers if answer.text.startswith(texts[-1].text) else ()
            texts.append(Text(answer.text, (*earlier, (answer.start, len(answer.text)))))
            full = n != answers[-1] and self._fills_a_sequence(answer.text[: answer.start])
            full_for_good = full and after_user
        return texts

    def _fills_a_sequence(self, text: str) -> bool:
        return len(text.encode()) > self.length and len(self._encode(text)["input_ids"]) > self.length + 1

    def _marked(self, text: Text, start: list[int]) -> list[int]:
        """A token that lies across the border belongs to the answer."""
        encoded = self._encode(text.text, return_offsets_mapping=True)
        ids, begins, tokens = encoded["input_ids"], [begin for begin, _ in text.answers], []
        for token, (begin, end) in zip(ids, encoded["offset_mapping"], strict=True):
            begun = bisect.bisect_left(begins, end)
            tokens.append(token | ANSWER if begun and begin < text.answers[begun - 1][1] else token)
        return tokens if ids[:1] == start else start + tokens
