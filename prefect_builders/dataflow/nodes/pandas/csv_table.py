"""Finding the table in a CSV file. Its cells are still text."""

from __future__ import annotations

import csv
import gzip
import io
import re
import sys
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from prefect_builders.builders import grouper
from prefect_builders.dataflow.nodes.pandas.column_names import require_distinct
from prefect_builders.dataflow.nodes.pandas.csv_units import as_quantity
from prefect_builders.errors import ConfigurationError

MAX_BYTES = 2**30
DELIMITERS = ",;\t|"
SAMPLE_LINES = 100
FOOTER_LINES = 5
PAGE = 5_000
_DIGIT = re.compile(r"\d")
_DATE_OR_TIME = re.compile(r"\d+[-/.:]\d+[-/.:+\dTZ ]*")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


@dataclass(frozen=True)
class Table:
    """The cells by column, and the line of the file on which each row ends."""

    columns: dict[str, list[str]]
    lines: list[int]
    delimiter: str


def read_table(
    path: Path,
    delimiter: str | None,
    encoding: str,
    skip_rows: int,
    skip_footer: int | None,
    header_rows: int | None,
) -> Table:
    try:
        with ExitStack() as stack:
            text = stack.enter_context(io.TextIOWrapper(_open(path, stack), encoding, newline=""))
            lines = islice(_limited(text), skip_rows, None)
            head = list(islice(lines, SAMPLE_LINES))
            if head and (hint := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's own
                delimiter, head[0] = delimiter or hint[1], "\n"
            delimiter = delimiter or _find_delimiter(head)
            padded = _pads_cells(head, delimiter)
            rows = _rows(chain(head, lines), delimiter, padded, skip_rows)
            body = (
                _without_totals(rows) if skip_footer is None else _without_last(rows, skip_footer)
            )
            return _table(body, delimiter, header_rows)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ConfigurationError(f"{error.strerror}.") from None
    except UnicodeError:
        raise ConfigurationError(
            f"it is not {encoding.removesuffix('-sig')} text. Save it as CSV UTF-8, "
            'or give its encoding, such as encoding="cp1252" or "utf-16".'
        ) from None
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ConfigurationError(f"it cannot be unpacked ({error}).") from None


def _open(path: Path, stack: ExitStack) -> Any:
    _check_size(path.stat().st_size)
    if path.suffix.lower() != ".zip":
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
    archive = stack.enter_context(zipfile.ZipFile(path))
    files = [f for f in archive.infolist() if not (f.is_dir() or "__MACOSX/" in f.filename)]
    if len(files) != 1:
        raise ConfigurationError(f"it holds {len(files)} files, and must hold one.")
    _check_size(files[0].file_size)
    return archive.open(files[0])


def _limited(text: IO[str]) -> Iterator[str]:
    size = 0
    while line := text.readline(MAX_BYTES + 1):
        _check_size(size := size + len(line))
        if "\0" in line:
            raise ConfigurationError("it holds a NUL character, as UTF-16 and binary files do.")
        yield line


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigurationError(f"it is over {MAX_BYTES // 2**20:,} MB, the limit. Split it.")


def _sample(head: list[str], delimiter: str) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):  # reading the whole file will say where
        for row in csv.reader(head, delimiter=delimiter, skipinitialspace=True):
            rows += [row] * (len(row) > 1)
    return rows


def _find_delimiter(head: list[str]) -> str:
    """The one that cuts the most lines into as many cells as it does the first line that it cuts.

    The header decides, because a decimal comma may be in every other line.
    """
    scores = {}
    for delimiter in DELIMITERS:
        widths = [len(row) for row in _sample(head, delimiter)]
        scores[delimiter] = max(((widths.count(w), w) for w in widths[:3]), default=(0, 0))
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best][0] and scores[best] == scores[second]:
        raise ConfigurationError(f"both {best!r} and {second!r} could be its delimiter. Give one.")
    filled = sum(1 for line in head if line.strip())
    in_header = any(best in line for line in head[:1])
    return best if in_header or 2 * scores[best][0] > filled else ","  # or else it is data


def _pads_cells(head: list[str], delimiter: str) -> bool:
    """Whether it was typed with a space after each delimiter."""
    return all(line.count(delimiter) <= line.count(f"{delimiter} ") for line in head[:1])


def _rows(lines: Iterable[str], delimiter: str, padded: bool, skipped: int) -> Iterator[Row]:
    """The rows that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    ended = 0
    try:
        for row in reader:
            ended = reader.line_num
            if any(map(str.strip, row)):
                yield skipped + ended, row
    except csv.Error as error:
        raise ConfigurationError(
            f"line {skipped + ended + 1}: {error}. Is a quotation mark missing, or not doubled?"
        ) from None


def _without_last(rows: Iterator[Row], count: int) -> Iterator[Row]:
    held = deque(islice(rows, count))
    for row in rows:
        held.append(row)
        yield held.popleft()


def _without_totals(rows: Iterator[Row]) -> Iterator[Row]:
    """Refuse a row of totals that is the last, or has only notes below it."""
    yield from islice(rows, 1)  # a header may start with "total"
    last = deque[Row](maxlen=FOOTER_LINES)
    for row in rows:
        last.append(row)
        yield row
    for count, (line, cells) in enumerate(reversed(last), 1):
        if _TOTAL.fullmatch(next(filter(str.strip, cells))):
            raise ConfigurationError(
                f"line {line} looks like a row of totals. "
                f"Give skip_footer={count} to leave it out, or skip_footer=0 to keep it."
            )
        if any(map(str.strip, cells[1:])):
            return


def _header_position(first: list[Row]) -> int:
    """A title has only its first cell filled. So has the header of a table with one column."""
    start = next((at for at, (_, row) in enumerate(first) if any(map(str.strip, row[1:]))), 0)
    (top_line, top), (line, header) = first[0], first[start]
    if len(top) == 1 and 2 * sum(len(row) > 1 for _, row in first) < len(first) - start:
        return 0
    # A spreadsheet pads a title to the table's width, and people leave a line free below one.
    set_apart = line - top_line > start or (len(top) > 1 and not _DIGIT.match(header[0]))
    below = (pair for _, row in first[start + 1 :] for pair in zip(header, row, strict=False))
    heads_numbers = any(_DIGIT.search(cell) and not _DIGIT.search(name) for name, cell in below)
    if start and not (set_apart or heads_numbers):
        raise ConfigurationError(
            f"line {top_line} could be a title or the header. Give skip_rows={line - 1} if it is a "
            "title, or a delimiter that no cell holds if the table has one column."
        )
    return start


def _table(rows: Iterator[Row], delimiter: str, header_rows: int | None) -> Table:
    first = list(islice(rows, SAMPLE_LINES))
    if not first:
        raise ConfigurationError("it is empty.")
    if header_rows == 0:
        return _table_without_header(first[0], chain(first, rows), delimiter)
    start = _header_position(first)
    header_line, header = first[start]
    if header_rows is None:
        _refuse_data_as_header(first[start], first[start + 1 :])
    names = [name.strip() for name in header]
    width = max(at for at, name in enumerate(names, 1) if name)
    body = islice(chain(first, rows), start + (header_rows or 1), None)
    checked = _without_second_header(body, names[:width])
    columns, lines = _by_column(checked, width, f"the header on line {header_line}")
    return Table(_named(names, columns, header_line), lines, delimiter)


def _table_without_header(top: Row, rows: Iterator[Row], delimiter: str) -> Table:
    line, cells = top
    columns, lines = _by_column(rows, len(cells), f"line {line}")
    named = {f"column_{place}": column for place, column in enumerate(columns, 1)}
    return Table(named, lines, delimiter)


def _refuse_data_as_header(header: Row, below: list[Row]) -> None:
    """Refuse a header with a number, a date, or a text that its own column has again."""
    line, names = header
    others = [row for _, row in below if row != names]
    for place, name in enumerate(map(str.strip, names)):
        repeated = any(row[place].strip() == name for row in others if place < len(row))
        if name and (repeated or _is_value(name)):
            raise ConfigurationError(
                f"line {line} could be the header or data, as it has {name[:80]!r}. Give "
                "header_rows=1 if it names the columns, or header_rows=0 if there is no header."
            )


def _is_value(text: str) -> bool:
    if quantity := as_quantity(text):
        return quantity.has_symbol or not quantity.unit
    return bool(_DATE_OR_TIME.fullmatch(text))


def _without_second_header(rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    for line, row in rows:
        if row[0].strip() == names[0] and [cell.strip() for cell in row[: len(names)]] == names:
            raise ConfigurationError(f"line {line} repeats the header. Remove it.")
        yield line, row


def _by_column(rows: Iterator[Row], width: int, model: str) -> tuple[list[list[str]], list[int]]:
    """Return the cells by column, and each row's line. `model` names the line that has `width`."""
    columns = [list[str]() for _ in range(width)]
    lines = []
    for page in grouper(rows, PAGE):
        for line, row in page:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise ConfigurationError(
                    f"{model} has {width} cells, and line {line} has {len(row)}. "
                    "Correct it, or give skip_rows or skip_footer to leave lines out."
                )
            lines.append(line)
        for column, cells in zip(columns, zip(*(r for _, r in page), strict=False), strict=False):
            column += map(sys.intern, cells)  # most cells repeat, so this saves most of the memory
    return columns, lines


def _named(names: list[str], columns: list[list[str]], line: int) -> dict[str, list[str]]:
    kept = []
    for place, (name, cells) in enumerate(zip(names, columns, strict=False), 1):
        if name or any(map(str.strip, cells)):
            if not name and place > 1:
                raise ConfigurationError(
                    f"line {line}: column {place} has no name. "
                    "Name it, or give skip_rows if the header is further down."
                )
            kept.append((name or "index", cells))  # pandas and R save row labels with no name
    require_distinct(name for name, _ in kept)
    return dict(kept)
