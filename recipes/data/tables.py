"""Records in CSV and TSV files, as spreadsheets save them and as people type them."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.recipes.data.schemas import KEYS, check_unique, makes_a_record, plain_key
from moe_mx.recipes.data.text import lines, open_text

Rows = Iterator[tuple[str, dict[str, str]]]

SEPARATOR = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # a line by which Excel is told the delimiter
QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
MOST_TITLE_LINES = 20


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    is_quoted: bool
    is_spaced: bool  # A space follows each delimiter, and so is no part of a cell.


def read_csv(path: Path) -> Rows:
    # Spreadsheets write semicolons where the comma is the decimal sign.
    return _rows(path, _header(path, ",;\t|"), csv.QUOTE_MINIMAL)


def read_tsv(path: Path) -> Rows:
    header = _header(path, "\t")
    return _rows(path, header, csv.QUOTE_MINIMAL if _uses_quoting(path, header) else csv.QUOTE_NONE)


def _header(path: Path, delimiters: str) -> Header:
    """The first line that names a record's columns, if all above it are narrower, as titles are."""
    candidates: list[Header] = []
    with open_text(path) as file:
        for number, line in enumerate(itertools.islice(lines(file), MOST_TITLE_LINES), 1):
            if told := SEPARATOR.fullmatch(line):
                delimiters = told[1]
                continue
            delimiter = max(delimiters, key=line.count)
            cells = next(csv.reader([line[:65536]], delimiter=delimiter), [])
            names = [plain_key(cell).strip('"') for cell in cells]
            header = Header(number, delimiter, names, '"' in line, {cell[:1] for cell in cells[1:]} == {" "})
            if makes_a_record(names) and all(_width(title) < max(_width(header), 2) for title in candidates):
                return header
            candidates += [header] if any(names) else []
    if not candidates:
        return Header(0, delimiters[0], [], False, False)
    raise UsageError(
        f"{path}, line {candidates[0].line} was taken as the header, but its columns are {candidates[0].names!s:.200}; "
        'they must have "text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
    )


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def _uses_quoting(path: Path, header: Header) -> bool:
    """Programs quote a TSV file's cells as they do CSV's. People do not, and then a quote is part of the text."""
    typed = doubled = needless = False
    doubt = 0
    with open_text(path) as file:
        for number, line in itertools.islice(enumerate(lines(file), 1), header.line, None):
            cells = line.rstrip("\n").split("\t")
            if line.strip() and len(cells) != len(header.names):  # A quoted cell holds a tab or a line's end.
                return True
            for cell in (cell for cell in cells if '"' in cell):
                doubt = doubt or number * cell.startswith('"')
                if not QUOTED.fullmatch(cell):
                    typed = True
                elif '""' in cell[1:-1]:
                    doubled = True
                elif "," not in cell:  # Excel quotes a cell that has a comma.
                    needless = True
    # In a single column, a quoted cell of several lines looks like typed lines.
    if header.is_quoted or not doubt or (doubled and (not typed or len(header.names) == 1)):
        return True
    if (typed or needless) and len(header.names) > 1:
        return False
    raise UsageError(
        f"{path}, line {doubt} has a cell that starts with a quote, and the quotes may be part of its text or may "
        "only enclose it; save the table as CSV or JSONL"
    )


def _rows(path: Path, header: Header, quoting: int) -> Rows:
    with open_text(path) as file, contextlib.ExitStack() as stack:
        stack.callback(csv.field_size_limit, csv.field_size_limit(2**31 - 1))  # It is the whole process's.
        skipped = max(header.line - 1, 0)
        text = itertools.islice(lines(file), skipped, None)
        dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.is_spaced}
        rows = csv.reader(text, quoting=quoting, strict=True, **dialect)  # type: ignore[arg-type]
        names, line = header.names, skipped + 1
        try:
            for row in rows:
                cells = [plain_key(cell[:100]) for cell in row]
                # Files that were joined each bring their header, perhaps in another order.
                is_header = sorted(cells) == sorted(names) or (makes_a_record(cells) and {*cells} <= KEYS)
                if is_header or line == header.line:
                    check_unique(names := cells)
                elif any(cell.strip() for cell in row) and not SEPARATOR.fullmatch(header.delimiter.join(row)):
                    if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
                        raise ValueError(f"it has {len(row)} cells, but the header, {names}, has {len(names)}")
                    yield f"line {line}", dict(zip(names, row, strict=False))
                line = skipped + rows.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line}: {error}. A cell that starts with a quote must end with one, and have the "
                "quotes within it doubled"
            ) from None
        except UnicodeDecodeError:
            raise
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}") from None
