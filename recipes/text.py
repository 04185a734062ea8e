"""Finding and reading the files that users hand to a recipe."""

import contextlib
import io
import json
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from moe_mx.errors import UsageError

PIECE = 1 << 20  # characters held in memory at a time
JSON_LINES = (".jsonl", ".ndjson")
NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, UTF-16 or UTF-32, with or without a BOM. Every kind of line end reads as a newline."""
    try:
        with open(path, "rb") as raw:
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text ({error}); save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _walk(folder: Path, enter: Callable[[Path], bool]) -> list[Path]:
    """The files below a folder, but for hidden ones, in an order that is the same on every machine."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link has led back here.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and enter(Path(parent, name)))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def standard_library() -> list[Path]:
    """The source of Python's standard library without its tests: about 11 MB of real text that every user has."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = [path for path in _walk(folder, lambda path: path.name not in NOT_LIBRARY) if path.suffix == ".py"]
    if not files:
        raise UsageError(f"{folder} holds no Python source to train on; name some text with --data")
    return files


def find_files(paths: Sequence[Path], out: Path) -> list[Path]:
    """Expands folders, leaving out the run's own."""
    files = []
    for path in paths:
        if path.is_dir() and path.resolve() == out.resolve():
            raise UsageError(f"--data and --out are both {path}; give the run a folder of its own")
        if path.suffix.lower() == ".json" and path.is_file():
            raise UsageError(
                f"--data names {path}, which may hold records or be the text itself; "
                "name it .jsonl, with one record a line, or .txt"
            )
        found = _walk(path, lambda folder: folder.resolve() != out.resolve()) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"--data names the folder {path}, which holds no files")
        files += found
    for file in files:
        if not file.is_file():
            raise UsageError(
                f"--data names {file}, which {'is not a plain file' if file.exists() else 'does not exist'}"
            )
    return files


def documents(path: Path, render: Callable[[dict[str, Any]], str]) -> Iterator[Iterator[str]]:
    """A file's documents, each in pieces: one for each record of JSON Lines, and otherwise the whole file.

    `render` gives a record's text, or raises ValueError. Read each document before asking for the next.
    """
    with open_text(path) as file:
        if path.suffix.lower() not in JSON_LINES:
            if file.read(1):
                yield _pieces(path)
            return
        for number, line in enumerate(file, 1):
            if line.strip() and (text := _record(line, render, f"{path}, line {number}")):
                yield iter([text])


def _pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        last = "\n"
        # Pieces end with a line where they can, so that a tokenizer sees no word cut in two.
        while piece := file.read(PIECE) + file.readline(PIECE):
            if "\0" in piece:
                raise UsageError(f"{path} holds NUL bytes, so it is not text; leave it out, or save it as UTF-8")
            last = piece[-1]
            yield piece
        if last != "\n":
            yield "\n"


def _record(line: str, render: Callable[[dict[str, Any]], str], where: str) -> str:
    try:
        record = json.loads(line)
        if not isinstance(record, dict):
            raise ValueError(f"it holds a {type(record).__name__}, but must hold an object")
        text = render(record)
        text.encode()  # JSON can spell half of a surrogate pair, which is no character.
        return text
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{where} is not JSON ({error.msg}, column {error.colno}); put one object on each line"
        ) from None
    except ValueError as error:
        raise UsageError(f"{where}: {error}") from None


def text_of(record: dict[str, Any]) -> str:
    """The text of a record with "text", or with "prompt" and "completion"."""
    for keys in (["text"], ["prompt", "completion"]):
        if all(isinstance(record.get(key), str) for key in keys):
            return "".join(record[key] for key in keys)
    raise ValueError(f'its keys are {list(record)}, but it needs a string under "text", or "prompt" and "completion"')
