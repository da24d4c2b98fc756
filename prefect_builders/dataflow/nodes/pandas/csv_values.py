"""The typed columns of a CSV table.

pandas is not left to choose the types, because it would turn codes such as `007` into numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, Literal

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.csv_numbers import DECIMAL_MARKS, ERROR_CELL, as_numbers
from prefect_builders.dataflow.nodes.pandas.csv_units import as_quantity, count_unit_rows
from prefect_builders.dataflow.nodes.pandas.large_integers import has_large_integers
from prefect_builders.errors import ConfigurationError

ColumnType = Literal["text", "number", "boolean", "date"]
Readings = dict[str, dict[str, Any]]
"""For each decimal mark that fits a column, the value of each of the column's texts."""
NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
"""These texts stand for a missing value in a column that is not text."""
MAX_STRAY_CELLS = 3
BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class ValueRules:
    """The loader's parameters that concern values, and the function that logs its warnings."""

    warn: Callable[[str], None]
    types: Mapping[str, ColumnType]
    na_values: Collection[str]
    decimal: str | None
    date_format: str | None


def typed_table(
    table: pd.DataFrame, rules: ValueRules, delimiter: str, may_have_units: bool
) -> pd.DataFrame:
    """Convert a table of text, whose index holds line numbers, column by column."""
    columns = [TextColumn(name, table[name], rules) for name in table.columns]
    if may_have_units:
        _refuse_unit_rows(columns)
    readings = {column: column.as_numbers() for column in columns}
    # No column decides the decimal mark of another. In a file with commas between its cells,
    # `1.250` is plain CSV for 1.25, unless a column with decimal commas puts that in doubt.
    has_decimal_commas = any(list(found) == [","] for found in readings.values())
    is_plain_csv = delimiter == "," and not has_decimal_commas
    for column in columns:
        column.refuse_unclear_decimals(readings[column], is_plain_csv)
    return pd.DataFrame({column.name: column.typed(readings[column]) for column in columns})


def _refuse_unit_rows(columns: list[TextColumn]) -> None:
    """Refuse a first row that has more labels on top of numbers than it has numbers."""
    unit_rows = {}
    numbers = 0
    for column in columns:
        if column.wanted not in (None, "number") or not column.starts_with_value():
            continue
        if as_quantity(column.texts[0]):
            numbers += 1
        elif count := count_unit_rows(column.cells, column.texts):
            unit_rows[column] = count
    if len(unit_rows) > numbers:
        first = next(iter(unit_rows))
        header_rows = max(unit_rows.values()) + 1
        raise first.error(
            first.texts[0],
            f"stands above numbers, as in a row of units. Give header_rows={header_rows} if it "
            "belongs to the header, or header_rows=1 if it is data.",
        )


class TextColumn:
    """One column of cells. Each distinct text is converted once, and pandas fills in the rows."""

    def __init__(self, name: str, cells: pd.Series[Any], rules: ValueRules) -> None:
        self.name = name
        self.cells = cells
        self.rules = rules
        self.wanted = rules.types.get(name)
        self._codes, distinct = pd.factorize(cells.to_numpy())
        self._distinct: list[str] = distinct.tolist()
        self._present = [t for t in self._distinct if t and t.strip() not in rules.na_values]
        self.texts = [text for text in self._present if text.strip().lower() not in NO_NUMBER]
        """The distinct texts that could be values of a type other than text."""

    def error(self, text: str, problem: str) -> ConfigurationError:
        """Return an error that names the first cell with this text."""
        line = self.cells.eq(text).idxmax()
        return ConfigurationError(f"line {line}, column {self.name!r}: {text[:80]!r} {problem}")

    def starts_with_value(self) -> bool:
        """Return whether the first cell is neither missing nor a spreadsheet's error."""
        if not self.texts or self.cells.iloc[0] != self.texts[0]:
            return False
        return not ERROR_CELL.fullmatch(self.texts[0])

    def as_numbers(self) -> Readings:
        """Read the column as numbers, with each decimal mark that fits it."""
        if self.wanted == "number":
            numerals = self._without_unit()
        elif self.wanted is None and self.texts:
            numerals = {text: text for text in self.texts}
        else:
            return {}
        readings = {}
        for mark in self.rules.decimal or DECIMAL_MARKS:
            values = as_numbers(numerals.values(), mark, strict=self.wanted is None)
            if values is not None:
                readings[mark] = {text: values[numeral] for text, numeral in numerals.items()}
        return readings

    def refuse_unclear_decimals(self, readings: Readings, is_plain_csv: bool) -> None:
        """Refuse a column that has other values with the other decimal mark, as `1,250` has."""
        if len(readings) < len(DECIMAL_MARKS):
            return
        for text, with_point in readings["."].items():
            with_comma = readings[","][text]
            if with_point != with_comma and ("," in text or not is_plain_csv):
                problem = f'could be {with_point} or {with_comma}. Give decimal="." or ",".'
                raise self.error(text, problem)

    def typed(self, readings: Readings) -> pd.Series[Any]:
        """Return the column in the type that was asked for, or else the one that all cells fit."""
        if readings:
            return self._numbers(readings["."] if "." in readings else readings[","])
        if self.wanted == "number":
            numerals = self._without_unit()
            bad = self._non_numbers(numerals.values())[0]
            text = next(text for text, numeral in numerals.items() if numeral == bad)
            if bad.strip().lstrip("+-").isdecimal():
                raise self.error(text, 'has too many digits for a number. Give the type "text".')
            raise self.error(text, "is not a number. Correct it, or add it to na_values.")
        if self.wanted == "date":
            return self._dates()
        all_boolean = self.texts and all(text.strip().lower() in BOOLEANS for text in self.texts)
        if self.wanted == "boolean" or (self.wanted is None and all_boolean):
            values = self._parse(lambda text: BOOLEANS[text.lower()], "is neither TRUE nor FALSE.")
            return self._series(values, "boolean")
        if self.wanted is None:
            self._check_for_units()
            self._check_for_stray_cells()
        return self._series({text: text for text in self._present}, None)

    def _series(self, values: dict[str, Any], dtype: str | None) -> pd.Series[Any]:
        """Put each text's value in every row that has the text. The other rows are missing."""
        distinct = pd.Series([values.get(text) for text in self._distinct], dtype=dtype)
        return distinct.take(self._codes).reset_index(drop=True)

    def _numbers(self, values: dict[str, Any]) -> pd.Series[Any]:
        if float in map(type, values.values()):
            dtype = "object" if has_large_integers(values.values()) else "float64"
        else:
            has_gaps = len(values) < len(self._distinct)
            dtype = "Int64" if has_gaps else "int64"
        return self._series(values, dtype)

    def _dates(self) -> pd.Series[Any]:
        if pattern := self.rules.date_format:
            problem = f"does not fit {pattern}."
            dates = self._parse(lambda text: datetime.strptime(text, pattern), problem)
        else:
            problem = 'is not a date like 2013-12-31. Give date_format, such as "%d/%m/%Y".'
            dates = self._parse(datetime.fromisoformat, problem)
        without_zone = [text for text, date in dates.items() if date.tzinfo is None]
        if len(without_zone) == len(dates):
            return self._series(dates, "datetime64[us]")
        if without_zone:
            raise self.error(without_zone[0], "has no time zone, and others have.")
        return self._series(dates, "datetime64[us, UTC]")

    def _parse(self, parse: Callable[[str], Any], problem: str) -> dict[str, Any]:
        values = {}
        for text in self.texts:
            try:
                values[text] = parse(text.strip())
            except (KeyError, ValueError):
                raise self.error(text, problem) from None
        return values

    def _without_unit(self) -> dict[str, str]:
        """Map each text to its numeral, and refuse a column whose cells differ in their unit."""
        numerals = {}
        first_with_unit: dict[str, str] = {}
        for text in self.texts:
            numeral = text
            if quantity := as_quantity(text):
                numeral = quantity.number
                first_with_unit.setdefault(quantity.unit, text)
            if numeral not in NO_NUMBER:
                numerals[text] = numeral
        if len(first_with_unit) > 1:
            first, other, *_ = first_with_unit.values()
            raise self.error(other, f"is not in the same unit as {first!r}. Correct it.")
        return numerals

    def _are_few(self, count: int) -> bool:
        """Return whether this many of the distinct texts are only strays among the others."""
        return count <= min(MAX_STRAY_CELLS, len(self.texts) // 2)

    def _check_for_units(self) -> None:
        """Ask whether numbers that each have a unit are wanted as numbers or as text."""
        with_unit = {}
        other_texts = 0
        for text in self.texts:
            quantity = as_quantity(text)
            if quantity is None:
                other_texts += 1
                if other_texts > MAX_STRAY_CELLS:
                    return
            elif quantity.unit:
                with_unit[text] = quantity
        if self._are_few(len(with_unit)):
            return
        text, first = next(iter(with_unit.items()))
        error = self.error(
            text,
            f'is a number with a unit. Give types={{{self.name!r}: "number"}} to read the column '
            f'without its {first.unit}, or "text" to keep it as it is.',
        )
        if first.has_symbol:
            raise error
        if len(with_unit) > 1 and all(each.unit == first.unit for each in with_unit.values()):
            self.rules.warn(str(error))

    def _check_for_stray_cells(self) -> None:
        """Point out a cell or two that make text of a column of numbers."""
        strays = self._non_numbers(self.texts)
        if not strays or not self._are_few(len(strays)):
            return
        advice = "Correct it, or add it to na_values."
        if ERROR_CELL.fullmatch(strays[0]):
            raise self.error(strays[0], f"is a spreadsheet's error. {advice}")
        problem = f"makes the whole column text. {advice} If it is text, say so in types."
        self.rules.warn(str(self.error(strays[0], problem)))

    def _non_numbers(self, texts: Collection[str]) -> list[str]:
        """Return the first few texts that are no numbers, with the decimal mark that fits best."""
        found = []
        for mark in self.rules.decimal or DECIMAL_MARKS:
            others = (text for text in texts if not as_numbers([text], mark, strict=False))
            found.append(list(islice(others, MAX_STRAY_CELLS + 1)))
        return min(found, key=len)
