"""Turning files into one file of tokens, which later runs reuse."""

import abc
import contextlib
import datetime
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from moe_mx.errors import UsageError
from moe_mx.files import replacing
from moe_mx.recipes.data.records import Records, reader_of
from moe_mx.recipes.data.schemas import Meaning, Text, interpret
from moe_mx.recipes.data.text import pieces

READING = 3  # the version of the way in which files become tokens
EMPTY = "records are empty or have an empty answer, and are left out"


@dataclass
class Findings:
    """What reading has shown, beside the tokens."""

    counts: Counter[str] = field(default_factory=Counter)  # by the rest of a sentence that starts with the count
    unread: set[str] = field(default_factory=set)  # keys
    remarks: set[str] = field(default_factory=set)
    stops: set[int] = field(default_factory=set)  # the tokens that end an answer

    def notes(self) -> list[str]:
        notes = [f"{count:,} {what}" for what, count in self.counts.items() if count] + sorted(self.remarks)
        if unread := sorted(self.unread - {""}):
            notes.append(f"these keys are not read: {', '.join(unread[:20])}{', ...' * (len(unread) > 20)}")
        return notes


class Encoder(abc.ABC):
    """Yields tokens as the bytes of `dtype`."""

    name: str  # With `options`, it changes whenever the tokens would.
    options = ""
    dtype: str
    vocabulary: int
    found: Findings

    def file(self, path: Path) -> Iterator[bytes]:
        return self.records(path, reader) if (reader := reader_of(path)) else self.text(pieces(path))

    def records(self, path: Path, reader: Callable[[Path], Records]) -> Iterator[bytes]:
        for place, record in reader(path):
            try:
                yield from self.record(record)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, {place}: {error}") from None

    def meaning(self, record: Any, suits: Callable[[Meaning], bool], wanted: str) -> Meaning | None:
        meaning, unread = interpret(record, suits, wanted)
        self.found.unread |= unread
        self.found.counts[EMPTY] += meaning is None
        return meaning

    @abc.abstractmethod
    def text(self, document: Iterable[str]) -> Iterator[bytes]:
        """The tokens of one document, which comes in pieces."""

    def document(self, text: str) -> Iterator[bytes]:
        """Those of a record's text."""
        return self.text([text] if text else [])

    @abc.abstractmethod
    def record(self, record: Any) -> Iterator[bytes]:
        """Raises ValueError for a bad record."""

    def begin_on(self, today: datetime.date) -> None:  # noqa: B027
        """Takes the day on which the run began."""


class Bytes(Encoder):
    """Each byte of UTF-8 is a token."""

    name, dtype = "bytes", "u1"

    def __init__(self, vocabulary: int = 256) -> None:
        self.vocabulary, self.found = vocabulary, Findings()

    def text(self, document: Iterable[str]) -> Iterator[bytes]:
        if self.vocabulary < 256:
            raise UsageError(f"model.vocab_size is {self.vocabulary}, but text is read as bytes, which take 256")
        if self.vocabulary > 256:
            self.found.remarks.add(
                f"text is read as bytes, so it uses 256 of the {self.vocabulary:,} tokens; token shards can use all"
            )
        return (piece.encode() for piece in document)

    def document(self, text: str) -> Iterator[bytes]:
        return self.text([text, "\n"] if text and not text.endswith("\n") else [text])

    def record(self, record: Any) -> Iterator[bytes]:
        wanted = 'needs a string under "text", or "prompt" and "completion". Chats are for finetune'
        meaning = self.meaning(record, lambda meaning: isinstance(meaning, Text), wanted)
        return self.document(meaning.text if isinstance(meaning, Text) else "")


def _stamp(name: str, files: Sequence[Path]) -> str:
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(json.dumps([name, stamps]).encode()).hexdigest()


def remembered(index: Path, name: str, files: Sequence[Path], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result of `compute`, which is kept in `index` until `name` or one of the files changes."""
    sources = _stamp(name, files)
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


def kept_tokens(files: Sequence[Path], name: str, path: Path) -> dict[str, Any] | None:
    """What is known of the tokens at `path`, if an encoder of that name made them of these very files."""
    known = _read_index(path.with_suffix(".json"))
    is_whole = path.exists() and known.get("bytes") == path.stat().st_size
    return known if is_whole and known.get("sources") == _stamp(name, files) else None


def tokenize(files: Sequence[Path], encoder: Encoder, path: Path) -> dict[str, Any]:
    """Writes the tokens to `path`, unless it holds them already. Returns their "sha256", "notes" and "stops"."""

    def write() -> dict[str, Any]:
        digest = hashlib.sha256()
        encoder.found = Findings()
        bar = tqdm(desc="reading", unit="token", unit_scale=True, delay=2, leave=False, disable=None)
        with bar, replacing(path, sole_writer=True) as draft, draft.open("wb") as out:
            for file in files:
                for tokens in encoder.file(file):
                    out.write(tokens)
                    digest.update(tokens)
                    bar.update(len(tokens) // np.dtype(encoder.dtype).itemsize)
        found = {"notes": encoder.found.notes(), "stops": sorted(encoder.found.stops)}
        return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()} | found

    name = f"{encoder.name}, reading {READING}, {encoder.vocabulary} {encoder.options}"
    index = path.with_suffix(".json")
    if not kept_tokens(files, name, path):
        index.unlink(missing_ok=True)
    return remembered(index, name, files, write)
