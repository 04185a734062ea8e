"""A Hugging Face tokenizer as an encoder: of whole documents, or of conversations with their answers marked."""

import copy
import datetime
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from moe_mx.errors import UsageError
from moe_mx.recipes.data.chat import Template
from moe_mx.recipes.data.packing import ANSWER, FIRST
from moe_mx.recipes.data.records import holds_records
from moe_mx.recipes.data.schemas import WITH_ANSWERS, Chat, Text, meanings, unsuited
from moe_mx.recipes.data.tokens import Encoder


class Tokenizer(Encoder):
    """Each document starts as the tokenizer starts a text, and ends with its end token."""

    dtype = "<u4"

    def __init__(self, tokenizer: Any, fingerprint: str, vocabulary: int) -> None:
        self.tokenizer, self.vocabulary = tokenizer, vocabulary
        self.name = f"{type(self).__name__} {fingerprint} {vocabulary}"
        self.start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.template = Template(tokenizer, datetime.date.today())
        self.saw_answers = False

    def on(self, today: datetime.date) -> Self:
        """Some chat templates write the date into the prompt."""
        dated = copy.copy(self)
        dated.template = Template(self.tokenizer, today)
        if "strftime_now" in str(self.tokenizer.chat_template):
            dated.name += f" {today}"
        return dated

    def text(self, document: Iterable[str]) -> Iterator[bytes]:
        start, piece = self.start, ""
        for piece in document:
            ids = self._encode(piece)["input_ids"]
            # A chat template writes the start and end tokens itself.
            yield np.array(ids if ids[:1] == start else start + ids, self.dtype).tobytes()
            start = []
        if piece and self.tokenizer.eos_token_id is not None and not piece.rstrip().endswith(self.tokenizer.eos_token):
            yield np.array([self.tokenizer.eos_token_id], self.dtype).tobytes()

    def record(self, record: Any) -> Iterator[bytes]:
        if (first := next(meanings(record), None)) is None:
            raise unsuited(record, f'needs a string under "text"; {WITH_ANSWERS}')
        self.saw_answers |= isinstance(first, Chat) or bool(first.answers)
        text = first.text if isinstance(first, Text) else self.template.whole(first) if first.messages else ""
        return self.text([text] if text else [])

    def notes(self) -> list[str]:
        note = "the loss covers prompts too, and conversations are cut anywhere; for instruction tuning, add"
        return [f"{note} --loss-on answers"] if self.saw_answers else []

    def _encode(self, text: str, **options: bool) -> Any:
        text.encode()  # JSON can spell half of a surrogate pair, which is no character.
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, **options)
        if (largest := max(encoded["input_ids"], default=0)) >= self.vocabulary:
            raise UsageError(f"the tokenizer gave the token {largest}, but the model has only {self.vocabulary}")
        return encoded


class Answers(Tokenizer):
    """Writes what `packing.Conversations` reads."""

    def __init__(self, tokenizer: Any, fingerprint: str, vocabulary: int) -> None:
        super().__init__(tokenizer, fingerprint, vocabulary)
        if not tokenizer.is_fast:
            raise UsageError("--loss-on answers needs each token's place in the text; give the model a tokenizer.json")
        self.unanswered = self.split = 0

    def file(self, path: Path) -> Iterator[bytes]:
        if not holds_records(path):
            raise UsageError(f"{path} is plain text, in which --loss-on answers finds no answers; leave either out")
        return self.records(path)

    def record(self, record: Any) -> Iterator[bytes]:
        first = next((meaning for meaning in meanings(record) if isinstance(meaning, Chat) or meaning.answers), None)
        if first is None:
            raise unsuited(record, f"--loss-on answers needs {WITH_ANSWERS}")
        texts = [first] if isinstance(first, Text) else self.template.with_answers(first)
        conversations = [tokens for tokens in map(self._marked, texts) if any(token & ANSWER for token in tokens[1:])]
        self.unanswered += not conversations
        self.split += len(conversations) > 1
        return (np.array([first | FIRST, *rest], self.dtype).tobytes() for first, *rest in conversations)

    def notes(self) -> list[str]:
        notes = {
            "records have no answer, and are left out": self.unanswered,
            "chats take several passes, as the template rewrites earlier turns and an answer needs its own": self.split,
        }
        return [f"{count:,} {note}" for note, count in notes.items() if count]

    def _marked(self, text: Text) -> list[int]:
        """A token that lies across the border belongs to the answer. Nothing follows the last answer's end token."""
        closed = text.text[text.answers[-1][0] :].rstrip().endswith(self.template.closers)
        encoded = self._encode(text.text.rstrip() if closed else text.text, return_offsets_mapping=True)
        ids = encoded["input_ids"]
        tokens = [
            token | ANSWER if any(begin < stop and end > start for start, stop in text.answers) else token
            for token, (begin, end) in zip(ids, encoded["offset_mapping"], strict=True)
        ]
        if tokens and not closed and self.tokenizer.eos_token_id is not None:
            tokens.append(self.tokenizer.eos_token_id | ANSWER)
        return tokens if ids[:1] == self.start else self.start + tokens
