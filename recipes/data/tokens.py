"""Turning files into one file of tokens, which later runs reuse."""

import abc
import contextlib
import datetime
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from moe_mx.errors import UsageError
from moe_mx.files import replacing
from moe_mx.recipes.data.records import holds_records, read_records
from moe_mx.recipes.data.schemas import Text, meanings, unsuited
from moe_mx.recipes.data.text import pieces


class Encoder(abc.ABC):
    """Yields tokens as the bytes of `dtype`."""

    name: str  # changes whenever the tokens would
    dtype: str
    vocabulary: int

    def file(self, path: Path) -> Iterator[bytes]:
        return self.records(path) if holds_records(path) else self.text(pieces(path))

    def records(self, path: Path) -> Iterator[bytes]:
        for place, record in read_records(path):
            try:
                yield from self.record(record)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, {place}: {error}") from None

    @abc.abstractmethod
    def text(self, document: Iterable[str]) -> Iterator[bytes]:
        """The tokens of one document, which comes in pieces."""

    @abc.abstractmethod
    def record(self, record: Any) -> Iterator[bytes]:
        """Raises ValueError for a bad record."""

    def on(self, today: datetime.date) -> "Encoder":
        """This encoder, for a run that began on that day."""
        return self

    def notes(self) -> list[str]:
        """What the user should know about the files that were read."""
        return []


class Bytes(Encoder):
    """Each byte of UTF-8 is a token."""

    name, dtype = "bytes", "u1"

    def __init__(self, vocabulary: int = 256) -> None:
        self.vocabulary, self.used = vocabulary, False

    def text(self, document: Iterable[str]) -> Iterator[bytes]:
        if self.vocabulary < 256:
            raise UsageError(f"model.vocab_size is {self.vocabulary}, but text is read as bytes, which take 256")
        self.used = True
        return (piece.encode() for piece in document)

    def notes(self) -> list[str]:
        note = f"text is read as bytes, so it uses 256 of the {self.vocabulary:,} tokens; token shards can use all"
        return [note] if self.used and self.vocabulary > 256 else []

    def record(self, record: Any) -> Iterator[bytes]:
        text = next((meaning.text for meaning in meanings(record) if isinstance(meaning, Text)), None)
        if text is None:
            raise unsuited(record, 'needs a string under "text", or "prompt" and "completion". Chats are for finetune')
        return self.text([text, "\n"] if text and not text.endswith("\n") else [text])


def remembered(index: Path, name: str, files: Sequence[Path], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result of `compute`, which is kept in `index` until `name` or one of the files changes."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    sources = hashlib.sha256(json.dumps([name, stamps]).encode()).hexdigest()
    if (known := _read_index(index)).get("sources") == sources:
        return known
    index.unlink(missing_ok=True)
    known = {"sources": sources} | compute()
    with replacing(index, sole_writer=True) as draft:
        draft.write_text(json.dumps(known))
    return known


def _read_index(index: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):  # It is only a cache.
        return dict(json.loads(index.read_bytes()))
    return {}


def tokenize(files: Sequence[Path], encoder: Encoder, path: Path) -> str:
    """Writes the tokens to `path`, unless it holds those of these very files already. Returns their SHA-256."""

    def write() -> dict[str, Any]:
        digest = hashlib.sha256()
        bar = tqdm(desc="reading", unit="token", unit_scale=True, delay=2, leave=False, disable=None)
        with bar, replacing(path, sole_writer=True) as draft, draft.open("wb") as out:
            for file in files:
                for tokens in encoder.file(file):
                    out.write(tokens)
                    digest.update(tokens)
                    bar.update(len(tokens) // np.dtype(encoder.dtype).itemsize)
        return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}

    index = path.with_suffix(".json")
    if not path.exists() or _read_index(index).get("bytes") != path.stat().st_size:
        index.unlink(missing_ok=True)
    return remembered(index, encoder.name, files, write)["sha256"]
