"""Files of records: JSON Lines, JSON arrays, CSV and parquet."""

import contextlib
import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.recipes.data.text import PIECE, open_text, suffix_of

Records = Iterator[tuple[str, Any]]  # each with its place in the file, such as "line 3"

# Read as text, these would be noise, or would end in a message about encodings.
UNREAD = {
    **dict.fromkeys((".7z", ".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst"), "unpack it, or compress it with gzip"),
    **dict.fromkeys((".arrow", ".feather", ".xls", ".xlsx"), "export it as JSONL, parquet or CSV"),
}


def holds_records(path: Path) -> bool:
    if way_out := UNREAD.get(suffix := suffix_of(path)):
        raise UsageError(f"{path} cannot be read as {suffix}; {way_out}")
    return suffix in READERS


def read_records(path: Path) -> Records:
    return READERS[suffix_of(path)](path)


def _json(path: Path) -> Records:
    """Either suffix is used for either layout: the datasets library writes JSON Lines into .json."""
    with open_text(path) as file:
        is_array = file.read(PIECE).lstrip().startswith("[")
    with open_text(path) as file:
        if is_array:
            yield from ((f"record {number}", record) for number, record in enumerate(_parse(file.read(), path), 1))
        else:
            yield from ((f"line {n}", _parse(line.rstrip(), path, n)) for n, line in enumerate(file, 1) if line.strip())


def _parse(text: str, path: Path, line: int = 0) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {line or error.lineno} is not JSON ({error.msg}, column {error.colno}); the file must hold "
            "an object on each line, or one array of objects. To train on it as text, name it .txt"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}{f', line {line}' * bool(line)} is too long or nested too deeply: {error}") from None


def _table(path: Path) -> Records:
    with open_text(path) as file, contextlib.ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(2**31 - 1))  # It is the whole process's.
        header = next((line for line in file if line.strip()), "")
        file.seek(0)
        # Spreadsheets write semicolons where the comma is the decimal sign.
        delimiter = "\t" if suffix_of(path) == ".tsv" else max(",;\t", key=header.count)
        rows = csv.reader(file, delimiter=delimiter, strict=True)
        filled = (row for row in rows if any(cell.strip() for cell in row))
        try:
            names = [name.strip().lower() for name in next(filled, [])]
            for row in filled:
                if len(row) != len(names):
                    raise csv.Error(f"it has {len(row)} cells, but the header, {names}, has {len(names)}")
                yield f"line {rows.line_num}", dict(zip(names, row, strict=True))
        except csv.Error as error:
            raise UsageError(f"{path}, line {rows.line_num}: {error}") from None


def _parquet(path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"reading {path} needs pyarrow: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any other has, with null where it had none."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


READERS: dict[str, Callable[[Path], Records]] = {
    ".csv": _table,
    ".json": _json,
    ".jsonl": _json,
    ".ndjson": _json,
    ".parquet": _parquet,
    ".tsv": _table,
}
