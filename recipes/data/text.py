"""Finding the files that users hand to a recipe, and reading those that are text."""

import contextlib
import gzip
import io
import itertools
import json
import os
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from moe_mx.errors import UsageError

PIECE = 1 << 20  # characters held in memory at a time
NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}


@contextlib.contextmanager
def _decoding(path: Path, errors: str) -> Iterator[TextIO]:
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as raw:
        yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors)


def _first_bad_line(path: Path) -> int:
    with _decoding(path, "ignore") as a, _decoding(path, "replace") as b:
        return next((n for n, (x, y) in enumerate(itertools.zip_longest(a, b), 1) if x != y), 1)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, UTF-16 or UTF-32, with or without a BOM or gzip. Every kind of line end reads as a newline."""
    try:
        with _decoding(path, "strict") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path}, line {_first_bad_line(path)} is not UTF-8 or UTF-16 text ({error.reason}); save it as UTF-8"
        ) from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to read") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def pieces(path: Path) -> Iterator[str]:
    """A file's text, which ends with a newline unless it is empty."""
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


def lines(file: TextIO) -> Iterator[str]:
    """Where files were joined, the BOM of each is left at the start of a line."""
    return (line.removeprefix("\ufeff") for line in file)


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


def python_sources(folder: Path) -> list[Path]:
    """The Python files of a library, without its tests."""
    return [path for path in _walk(folder, lambda path: path.name not in NOT_LIBRARY) if path.suffix == ".py"]


def standard_library() -> list[Path]:
    """About 11 MB of real text that every user has."""
    folder = Path(sysconfig.get_path("stdlib"))
    if not (files := python_sources(folder)):
        raise UsageError(f"{folder} holds no Python source to train on; name some text with --data")
    return files


def find_files(paths: Sequence[Path], out: Path, option: str = "--data") -> list[Path]:
    """Expands folders, leaving out the run's own."""
    files = []
    for path in paths:
        if path.is_dir() and path.resolve() == out.resolve():
            raise UsageError(f"{option} and --out are both {path}; give the run a folder of its own")
        found = _walk(path, lambda folder: folder.resolve() != out.resolve()) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{option} names the folder {path}, which holds no files")
        files += found
    for file in files:
        if not file.is_file():
            raise UsageError(
                f"{option} names {file}, which {'is not a plain file' if file.exists() else 'does not exist'}"
            )
    return files
