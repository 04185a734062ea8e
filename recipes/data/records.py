"""Files of records: JSON Lines, JSON arrays, tables and parquet."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.recipes.data.schemas import check_unique, is_message, makes_a_record, plain_key
from moe_mx.recipes.data.tables import read_csv, read_tsv
from moe_mx.recipes.data.text import PIECE, lines, open_text

Records = Iterator[tuple[str, Any]]  # each with its place in the file, such as "line 3"

# Read as text, these would be noise, or would end in a message about encodings.
UNREAD = {
    **dict.fromkeys((".7z", ".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst"), "unpack it, or compress it with gzip"),
    **dict.fromkeys((".arrow", ".feather", ".xls", ".xlsx"), "export it as JSONL, parquet or CSV"),
}


def reader_of(path: Path) -> Callable[[Path], Records] | None:
    """None for plain text. Notepad and browsers add .txt to a name, and `split` leaves a file with no suffix."""
    name = path.name.lower().removesuffix(".gz")
    if way_out := UNREAD.get(suffix := Path(name).suffix):
        raise UsageError(f"{path} cannot be read as {suffix}; {way_out}")
    return READERS.get(Path(name.removesuffix(".txt")).suffix) or (_json if _starts_with_a_record(path) else None)


def _starts_with_a_record(path: Path) -> bool:
    with open_text(path) as file:
        start = file.read(PIECE).lstrip("[ \t\n")
    with contextlib.suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(start)
        return isinstance(first, dict) and (is_message(first) or makes_a_record({*map(plain_key, first)}))
    return False


def _json(path: Path) -> Records:
    """Either suffix is used for either layout: the datasets library writes JSON Lines into .json."""
    with open_text(path) as file:
        filled = ((number, line) for number, line in enumerate(lines(file), 1) if line.strip())
        for before, (number, line) in enumerate(filled):
            try:
                value = _parse(line.rstrip(), path, number)
            except UsageError:
                if before or not line.lstrip().startswith("["):
                    raise
                value = _parse(line + file.read(), path, number)
            if isinstance(value, list) and not (value and is_message(value[0])):
                place = f"line {number}, " * bool(before)
                yield from ((f"{place}record {n}", record) for n, record in enumerate(value, 1))
            else:
                yield f"line {number}", value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        check_unique(key for key, _ in pairs)
    return result


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {line + error.lineno - 1} is not JSON ({error.msg}, column {error.colno}); the file must "
            "hold a record on each line, or one array of records. To train on it as text, make .txt its only suffix"
        ) from None
    except RecursionError:
        raise UsageError(f"{path}, line {line} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path}, line {line}: {error}") from None


def _parquet(path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"reading {path} needs pyarrow: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_unique((schema := file.schema_arrow).names)
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", {key: _as_given(x, schema.field(key).type, key) for key, x in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _as_given(value: Any, kind: Any, key: str) -> Any:
    """Parquet gives each object every key that any other has, with null where it had none.

    What has another shape in each row is stored as JSON instead. kind: the value's type in Arrow.
    """
    if isinstance(value, dict):
        return {name: _as_given(x, kind.field(name).type, name) for name, x in value.items() if x is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_given(item, kind.value_type, key) for item in value]
    if value is None or getattr(kind, "extension_name", None) != "arrow.json":
        return value
    decoded = json.loads(value)
    has_parts = isinstance(decoded, list) and decoded and all(isinstance(x, dict) and "type" in x for x in decoded)
    # The datasets library does not quote a text that is JSON already, as a tool's result often is.
    return decoded if key != "content" or isinstance(decoded, str | None) or has_parts else value


READERS: dict[str, Callable[[Path], Records]] = {
    **dict.fromkeys((".json", ".jsonl", ".jsonlines", ".ndjson"), _json),
    ".csv": read_csv,
    ".parquet": _parquet,
    ".tsv": read_tsv,
}
