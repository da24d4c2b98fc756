"""The table among the rows of a CSV file: its header, its body and its footer."""

from __future__ import annotations

import re

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.column_names import require_distinct
from prefect_builders.dataflow.nodes.pandas.csv_rows import SAMPLE_LINES, Row
from prefect_builders.dataflow.nodes.pandas.csv_units import as_quantity
from prefect_builders.dataflow.nodes.pandas.csv_values import BOOLEANS
from prefect_builders.errors import ConfigurationError

FOOTER_LINES = 5
_DIGIT = re.compile(r"\d")
_DATE_OR_TIME = re.compile(r"\d+[-/.:]\d+[-/.:+\dTZ ]*")
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


def text_table(rows: list[Row], skip_footer: int | None, header_rows: int | None) -> pd.DataFrame:
    """Return the table with its cells still as text. Its index holds each row's line number."""
    if skip_footer is None:
        _refuse_totals(rows[1:])  # A header may start with "total".
    elif skip_footer:
        rows = rows[:-skip_footer]
    if not rows:
        raise ConfigurationError("it is empty.")
    if header_rows == 0:
        names = [f"column_{number + 1}" for number in range(len(rows[0].cells))]
        return _as_frame(rows, names, f"line {rows[0].line}")

    start = _header_position(rows[:SAMPLE_LINES])
    header = rows[start]
    if header_rows is None:
        _refuse_data_as_header(header, rows[start + 1 : SAMPLE_LINES])
    names = [name.strip() for name in header.cells]
    while not names[-1]:
        names.pop()
    body = rows[start + (header_rows or 1) :]
    _refuse_second_header(body, names)
    table = _as_frame(body, names, f"the header on line {header.line}")
    return _without_unnamed_columns(table, header.line)


def _refuse_totals(rows: list[Row]) -> None:
    """Refuse a row of totals that is the last, or has only notes below it."""
    for count, row in enumerate(reversed(rows[-FOOTER_LINES:]), 1):
        filled = [cell for cell in row.cells if cell.strip()]
        if _TOTAL.fullmatch(filled[0]):
            raise ConfigurationError(
                f"line {row.line} looks like a row of totals. "
                f"Give skip_footer={count} to leave it out, or skip_footer=0 to keep it."
            )
        if row.has_text_after(1):
            return


def _header_position(rows: list[Row]) -> int:
    """Return the number of titles above the header.

    A title has only its first cell filled, but so has the header of a table with one column.
    """
    start = next((position for position, row in enumerate(rows) if row.has_text_after(1)), 0)
    top = rows[0]
    header = rows[start]
    wide_rows = sum(1 for row in rows if len(row.cells) > 1)
    has_one_column = len(top.cells) == 1 and wide_rows < (len(rows) - start) / 2
    if start == 0 or has_one_column:
        return 0
    # People leave a line free below a title, and a spreadsheet pads a title to the table's width.
    has_gap = header.line - top.line > start
    is_padded = len(top.cells) > 1 and not _DIGIT.match(header.cells[0])
    if has_gap or is_padded or _heads_numbers(header, rows[start + 1 :]):
        return start
    raise ConfigurationError(
        f"line {top.line} could be a title or the header. Give skip_rows={header.line - 1} if it "
        "is a title, or a delimiter that no cell holds if the table has one column."
    )


def _heads_numbers(header: Row, below: list[Row]) -> bool:
    """Return whether a name without digits stands above a cell that has some."""
    return any(
        _DIGIT.search(cell) and not _DIGIT.search(name)
        for row in below
        for name, cell in zip(header.cells, row.cells, strict=False)
    )


def _refuse_data_as_header(header: Row, below: list[Row]) -> None:
    """Refuse a header with a number, a date, a boolean, or a text that its column has again."""
    others = [row.cells for row in below if row.cells != header.cells]
    for position, name in enumerate(map(str.strip, header.cells)):
        column = [cells[position].strip() for cells in others if position < len(cells)]
        if name and (name in column or _is_value(name)):
            raise ConfigurationError(
                f"line {header.line} could be the header or data, as it has {name[:80]!r}. Give "
                "header_rows=1 if it names the columns, or header_rows=0 if there is no header."
            )


def _is_value(text: str) -> bool:
    if quantity := as_quantity(text):
        return quantity.has_symbol or not quantity.unit
    return text.lower() in BOOLEANS or bool(_DATE_OR_TIME.fullmatch(text))


def _refuse_second_header(rows: list[Row], names: list[str]) -> None:
    for line, cells in rows:
        # The first cell is compared alone, which is quick and settles nearly every row.
        if cells[0].strip() == names[0] and [cell.strip() for cell in cells[: len(names)]] == names:
            raise ConfigurationError(f"line {line} repeats the header. Remove it.")


def _as_frame(rows: list[Row], names: list[str], first_line: str) -> pd.DataFrame:
    """Return the rows as a DataFrame. `first_line` names the line that set the table's width."""
    width = len(names)
    for row in rows:
        if len(row.cells) < width or row.has_text_after(width):
            raise ConfigurationError(
                f"{first_line} has {width} cells, and line {row.line} has {len(row.cells)}. "
                "Correct it, or give skip_rows or skip_footer to leave lines out."
            )
        del row.cells[width:]
    lines = [row.line for row in rows]
    return pd.DataFrame([row.cells for row in rows], index=lines, columns=names, dtype=object)


def _without_unnamed_columns(table: pd.DataFrame, header_line: int) -> pd.DataFrame:
    """Drop the empty columns that have no name, and refuse the filled ones, except the first."""
    kept = []
    for position, (name, cells) in enumerate(table.items()):
        if not name and not any(map(str.strip, cells)):
            continue
        if not name and position > 0:
            raise ConfigurationError(
                f"line {header_line}: column {position + 1} has no name. "
                "Name it, or give skip_rows if the header is further down."
            )
        kept.append(position)
    # pandas and R save the labels of rows in a first column with no name.
    table = table.iloc[:, kept].rename(columns={"": "index"})
    require_distinct(table.columns)
    return table
