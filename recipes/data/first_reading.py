"""How runs whose run.json has no "reading" read their data. Such a run keeps this reading to its end."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from moe_mx.recipes.data.records import READERS
from moe_mx.recipes.data.text import pieces
from moe_mx.recipes.data.tokenizer import Tokenizer
from moe_mx.recipes.data.tokens import Encoder


class FirstReading(Encoder):
    """Every file but JSON Lines is text, and the chat template gets the messages alone, just as they are."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.dtype, self.vocabulary = encoder, encoder.dtype, encoder.vocabulary
        self.tokenizer = tokenizer = encoder.tokenizer if isinstance(encoder, Tokenizer) else None
        self.name, self.options = encoder.name, "as at first"
        if tokenizer is not None:  # By this name the run finds its tokens, which may hold the date of their making.
            self.name = f"{tokenizer.name_or_path}, {len(tokenizer)} tokens, {tokenizer.chat_template}"

    def file(self, path: Path) -> Iterator[bytes]:
        suffix = path.suffix.lower()
        return self.records(path, READERS[suffix]) if suffix in (".jsonl", ".ndjson") else self.text(pieces(path))

    def text(self, document: Iterable[str]) -> Iterator[bytes]:
        return self.encoder.text(document)

    def record(self, record: Any) -> Iterator[bytes]:
        if not isinstance(record, dict):
            return self.encoder.record(record)
        if self.tokenizer is None or "messages" not in record:
            for parts in ([record.get("text")], [record.get("prompt"), record.get("completion")]):
                if all(isinstance(part, str) for part in parts):
                    return self.encoder.document("".join(map(str, parts)))
            raise ValueError('it needs a string under "text", or "prompt" and "completion"')
        from jinja2 import TemplateError

        try:
            text = self.tokenizer.apply_chat_template(record["messages"], tokenize=False) if record["messages"] else ""
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses its messages: {error}") from None
        return self.document(text)
