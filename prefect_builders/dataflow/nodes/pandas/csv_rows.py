"""The rows of a CSV file, as the `csv` module reads them.

`pandas.read_csv` is not used, because it fills a short row with empty cells, accepts stray
quotation marks, and does not say on which line a row stands.
"""

from __future__ import annotations

import csv
import gzip
import io
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from prefect_builders.errors import ConfigurationError
from prefect_builders.limits import MEGABYTE

MAX_BYTES = 1024 * MEGABYTE
DELIMITERS = ",;\t|"
SAMPLE_LINES = 100
HEADER_CANDIDATES = 3
"""The header is among this many of the first lines that hold the delimiter."""
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(?P<delimiter>.)"?\s*')


class Row(NamedTuple):
    """The cells of one row, and the line of the file on which the row ends."""

    line: int
    cells: list[str]

    def has_text_after(self, columns: int) -> bool:
        """Return whether any cell to the right of the first `columns` is filled."""
        return any(map(str.strip, self.cells[columns:]))


def read_rows(
    path: Path, delimiter: str | None, encoding: str, skip_rows: int
) -> tuple[list[Row], str]:
    """Return the rows that are not empty, and the delimiter that was given or found."""
    try:
        with ExitStack() as stack:
            text = stack.enter_context(io.TextIOWrapper(_open(path, stack), encoding, newline=""))
            lines = islice(_checked_lines(text), skip_rows, None)
            head = list(islice(lines, SAMPLE_LINES)) or [""]
            if stated := _EXCEL_DELIMITER_LINE.fullmatch(head[0]):
                delimiter = delimiter or stated["delimiter"]
                head[0] = "\n"  # An empty line keeps the numbers of the others right.
            delimiter = delimiter or _find_delimiter(head)
            is_padded = head[0].count(delimiter) == head[0].count(f"{delimiter} ")
            return _parse(chain(head, lines), delimiter, is_padded, skip_rows), delimiter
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
    """Open the file for reading bytes, and unpack it if its name says so."""
    _check_size(path.stat().st_size)
    if path.suffix.lower() == ".gz":
        return gzip.open(path)
    if path.suffix.lower() != ".zip":
        return path.open("rb")
    archive = stack.enter_context(zipfile.ZipFile(path))
    files = [name for name in archive.namelist() if not re.search(r"/$|__MACOSX/", name)]
    if len(files) != 1:
        raise ConfigurationError(f"it holds {len(files)} files, and must hold one.")
    _check_size(archive.getinfo(files[0]).file_size)
    return archive.open(files[0])


def _checked_lines(text: IO[str]) -> Iterator[str]:
    """Yield the lines, and refuse a file that is binary or that unpacks to more than the limit."""
    size = 0
    while line := text.readline(MAX_BYTES + 1):
        size += len(line)
        _check_size(size)
        if "\0" in line:
            raise ConfigurationError("it holds a NUL character, as UTF-16 and binary files do.")
        yield line


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigurationError(f"it is over {MAX_BYTES // MEGABYTE:,} MB, the limit. Split it.")


class _Fit(NamedTuple):
    """A delimiter cuts this many lines into the same number of cells as it does the header."""

    lines: int
    cells: int


def _fit(head: list[str], delimiter: str) -> _Fit:
    widths = []
    with suppress(csv.Error):  # Reading the whole file reports the error with its line.
        for cells in csv.reader(head, delimiter=delimiter, skipinitialspace=True):
            if len(cells) > 1:
                widths.append(len(cells))
    fits = [_Fit(widths.count(width), width) for width in widths[:HEADER_CANDIDATES]]
    return max(fits, default=_Fit(0, 0))


def _find_delimiter(head: list[str]) -> str:
    """Return the delimiter that fits the first lines best, and refuse a tie.

    `csv.Sniffer` gives up on a file with a title, and settles a tie without saying so.
    """
    fits = {delimiter: _fit(head, delimiter) for delimiter in DELIMITERS}
    best, second, *_ = sorted(fits, key=lambda delimiter: fits[delimiter], reverse=True)
    if fits[best].lines and fits[best] == fits[second]:
        raise ConfigurationError(f"both {best!r} and {second!r} could be its delimiter. Give one.")
    filled_lines = sum(1 for line in head if line.strip())
    if best in head[0] or fits[best].lines > filled_lines / 2:
        return best
    return ","  # The table has one column, and the character is part of some cells.


def _parse(lines: Iterable[str], delimiter: str, is_padded: bool, skipped: int) -> list[Row]:
    """Return the rows that are not empty. A padded file has a space after each delimiter."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    rows = []
    line = skipped
    try:
        for cells in reader:
            line = skipped + reader.line_num
            if any(map(str.strip, cells)):
                # Most cells repeat, so sharing equal strings saves most of the memory.
                rows.append(Row(line, list(map(sys.intern, cells))))
    except csv.Error as error:
        raise ConfigurationError(
            f"line {line + 1}: {error}. Is a quotation mark missing, or not doubled?"
        ) from None
    return rows
