"""Turning a CSV table's text into typed columns, without turning a code into a number."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, Literal

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.csv_numbers import DECIMAL_MARKS, as_numbers
from prefect_builders.dataflow.nodes.pandas.csv_table import Table
from prefect_builders.errors import ConfigurationError

ColumnType = Literal["text", "number", "boolean", "date"]
NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
"""What stands for a missing value in a column that is not text."""
MAX_NON_NUMBERS = 3
BOOLEANS = {"true": True, "false": False}
_NOT_ISO = 'is not a date like 2013-12-31. Give date_format, such as "%d/%m/%Y".'
_ERROR_CELL = re.compile(r"\s*#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|#+)\s*")


@dataclass(frozen=True)
class ColumnParser:
    """The loader's rules for values."""

    table: Table
    warn: Callable[[str], None]
    types: Mapping[str, ColumnType]
    na_values: Collection[str]
    decimal: str | None
    date_format: str | None

    def frame(self) -> pd.DataFrame:
        texts = {name: self._texts(name) for name in self.table.columns}
        numbers = {name: self._as_numbers(name, texts[name]) for name in texts}
        # A column that can be read in one way only shows which decimal mark the file uses.
        marks = {mark for readings in numbers.values() if len(readings) == 1 for mark in readings}
        columns = {}
        for name, cells in self.table.columns.items():
            values, dtype = self._values(name, texts[name], numbers[name], marks)
            column = list(map(values.get, cells))
            if dtype == "int64" and None in column:
                dtype = "Int64"
            columns[name] = pd.Series(column, dtype=dtype)
        return pd.DataFrame(columns)

    def _texts(self, name: str) -> list[str]:
        """The column's distinct texts that could be values of a type other than text."""
        distinct = dict.fromkeys(self.table.columns[name])
        return [t for t in distinct if t.strip().lower() not in NO_NUMBER and self._is_present(t)]

    def _is_present(self, text: str) -> bool:
        return bool(text) and text.strip() not in self.na_values

    def _as_numbers(self, name: str, texts: list[str]) -> dict[str, dict[str, Any]]:
        """The column as numbers, for each decimal mark that fits it."""
        wanted = self.types.get(name)
        if wanted != "number" and (wanted or not texts):
            return {}
        tried = {
            mark: as_numbers(texts, mark, not wanted) for mark in self.decimal or DECIMAL_MARKS
        }
        return {mark: values for mark, values in tried.items() if values is not None}

    def _values(
        self, name: str, texts: list[str], readings: dict[str, dict[str, Any]], marks: set[str]
    ) -> tuple[dict[str, Any], str | None]:
        """The value of each text that has one, and the column's dtype if pandas needs telling."""
        wanted = self.types.get(name)
        if readings:
            values = self._choose(name, readings, marks)
            return values, "float64" if float in map(type, values.values()) else "int64"
        if wanted == "number":
            mark = self.decimal or min(marks, default=".")
            bad = next(text for text in texts if not as_numbers([text], mark, False))
            raise self._error(name, bad, "is not a number. Correct it, or add it to na_values.")
        if wanted == "date":
            hint = f"does not fit {self.date_format}." if self.date_format else _NOT_ISO
            dates = self._parse(name, texts, self._date, hint)
            if len({date.tzinfo is None for date in dates.values()}) > 1:
                bad = next(text for text, date in dates.items() if date.tzinfo is None)
                raise self._error(name, bad, "has no time zone, and others have.")
            aware = any(date.tzinfo for date in dates.values())
            return dates, "datetime64[us, UTC]" if aware else "datetime64[us]"
        truths = texts and all(text.strip().lower() in BOOLEANS for text in texts)
        if wanted == "boolean" or (truths and not wanted):
            hint = "is neither TRUE nor FALSE."
            return self._parse(name, texts, lambda text: BOOLEANS[text.lower()], hint), "boolean"
        if not wanted:
            self._check_text(name, texts, marks)
        return {
            text: text for text in set(self.table.columns[name]) if self._is_present(text)
        }, None

    def _check_text(self, name: str, texts: list[str], marks: set[str]) -> None:
        """A column of numbers that a stray cell or two make text is most likely a mistake."""
        mark = self.decimal or min(marks, default=".")
        others = (text for text in texts if not as_numbers([text], mark, strict=False))
        non_numbers = list(islice(others, MAX_NON_NUMBERS + 1))
        if not 0 < len(non_numbers) <= min(MAX_NON_NUMBERS, len(texts) // 2):
            return
        advice = "Correct it, or add it to na_values."
        if _ERROR_CELL.fullmatch(non_numbers[0]):
            raise self._error(name, non_numbers[0], f"is a spreadsheet's error. {advice}")
        problem = f"makes the whole column text. {advice} If it is text, say so in types."
        self.warn(str(self._error(name, non_numbers[0], problem)))

    def _choose(
        self, name: str, readings: dict[str, dict[str, Any]], marks: set[str]
    ) -> dict[str, Any]:
        first, *others = readings.values()
        if not others or first == others[0]:
            return first
        if len(marks) == 1:
            return readings[min(marks)]
        text = next(text for text in first if first[text] != others[0][text])
        if self.table.delimiter == "," and not any("," in text for text in first):
            return readings["."]
        raise self._error(
            name, text, f'could be {first[text]} or {others[0][text]}. Give decimal="." or ",".'
        )

    def _date(self, text: str) -> datetime:
        if self.date_format:
            return datetime.strptime(text, self.date_format)
        return datetime.fromisoformat(text)

    def _parse(
        self, name: str, texts: list[str], parse: Callable[[str], Any], hint: str
    ) -> dict[str, Any]:
        values = {}
        for text in texts:
            try:
                values[text] = parse(text.strip())
            except (KeyError, ValueError):
                raise self._error(name, text, hint) from None
        return values

    def _error(self, name: str, text: str, problem: str) -> ConfigurationError:
        line = self.table.lines[self.table.columns[name].index(text)]
        return ConfigurationError(f"line {line}, column {name!r}: {text[:80]!r} {problem}")
