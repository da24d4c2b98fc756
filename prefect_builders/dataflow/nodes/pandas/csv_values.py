"""Turning a CSV table's text into typed columns, without turning a code into a number."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, Literal

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.csv_numbers import DECIMAL_MARKS, ERROR_CELL, as_numbers
from prefect_builders.dataflow.nodes.pandas.csv_table import Table
from prefect_builders.dataflow.nodes.pandas.csv_units import as_quantity, find_unit_rows
from prefect_builders.dataflow.nodes.pandas.large_integers import has_large_integers
from prefect_builders.errors import ConfigurationError

ColumnType = Literal["text", "number", "boolean", "date"]
Readings = dict[str, dict[str, Any]]
"""For each decimal mark that fits a column, the value of each of its texts."""
NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
"""What stands for a missing value in a column that is not text."""
MAX_NON_NUMBERS = 3
BOOLEANS = {"true": True, "false": False}
_NOT_ISO = 'is not a date like 2013-12-31. Give date_format, such as "%d/%m/%Y".'


@dataclass(frozen=True)
class ColumnParser:
    """The loader's rules for values."""

    table: Table
    warn: Callable[[str], None]
    types: Mapping[str, ColumnType]
    na_values: Collection[str]
    decimal: str | None
    date_format: str | None

    def frame(self, may_have_units: bool) -> pd.DataFrame:
        texts = {name: self._texts(name) for name in self.table.columns}
        if may_have_units:
            self._refuse_unit_rows(texts)
        numbers = {name: self._as_numbers(name, texts[name]) for name in texts}
        self._refuse_unclear_decimals(numbers)
        columns = {}
        for name, cells in self.table.columns.items():
            values, dtype = self._values(name, texts[name], numbers[name])
            column = list(map(values.get, cells))
            if dtype == "int64" and None in column:
                dtype = "Int64"
            columns[name] = pd.Series(column, dtype=dtype)
        return pd.DataFrame(columns)

    def _texts(self, name: str) -> list[str]:
        """The column's distinct texts that could be values of a type other than text."""
        distinct = dict.fromkeys(self.table.columns[name])
        return [t for t in distinct if t.strip().lower() not in NO_NUMBER and self._is_present(t)]

    def _refuse_unit_rows(self, texts: dict[str, list[str]]) -> None:
        numeric = {n: texts[n] for n in texts if self.types.get(n, "number") == "number"}
        if found := find_unit_rows(self.table.columns, numeric):
            name, count = found
            raise self._error(
                name,
                texts[name][0],
                f"stands above numbers, as in a row of units. Give header_rows={count + 1} if it "
                "belongs to the header, or header_rows=1 if it is data.",
            )

    def _is_present(self, text: str) -> bool:
        return bool(text) and text.strip() not in self.na_values

    def _as_numbers(self, name: str, texts: list[str]) -> Readings:
        """The column as numbers, for each decimal mark that fits it."""
        wanted = self.types.get(name)
        if wanted != "number" and (wanted or not texts):
            return {}
        bare = self._without_unit(name, texts) if wanted else {text: text for text in texts}
        return {
            mark: {text: values[number] for text, number in bare.items()}
            for mark in self.decimal or DECIMAL_MARKS
            if (values := as_numbers(bare.values(), mark, not wanted)) is not None
        }

    def _without_unit(self, name: str, texts: list[str]) -> dict[str, str]:
        """Each text without the unit that all have, unless only a missing value is then left."""
        found = {text: each for text in texts if (each := as_quantity(text))}
        first = next(iter(found), "")
        for text in (text for text in found if found[text].unit != found[first].unit):
            raise self._error(name, text, f"is not in the same unit as {first!r}. Correct it.")
        bare = {text: found[text].number if text in found else text for text in texts}
        return {text: number for text, number in bare.items() if number not in NO_NUMBER}

    def _values(
        self, name: str, texts: list[str], readings: Readings
    ) -> tuple[dict[str, Any], str | None]:
        """The value of each text that has one, and the column's dtype if pandas needs telling."""
        wanted = self.types.get(name)
        if readings:
            values = readings["."] if "." in readings else readings[","]
            if float not in map(type, values.values()):
                return values, "int64"
            return values, "object" if has_large_integers(values.values()) else "float64"
        if wanted == "number":
            bare = self._without_unit(name, texts)
            number = self._non_numbers(bare.values())[0]
            bad = next(text for text in bare if bare[text] == number)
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
            self._check_units(name, texts)
            self._check_text(name, texts)
        return {
            text: text for text in set(self.table.columns[name]) if self._is_present(text)
        }, None

    def _check_units(self, name: str, texts: list[str]) -> None:
        """Numbers that each have a unit may be wanted as numbers or as text."""
        others = islice((text for text in texts if not as_quantity(text)), MAX_NON_NUMBERS + 1)
        if len(list(others)) > MAX_NON_NUMBERS:
            return
        found = {text: each for text in texts if (each := as_quantity(text)) and each.unit}
        if len(found) <= min(MAX_NON_NUMBERS, len(texts) // 2):
            return
        text, quantity = next(iter(found.items()))
        error = self._error(
            name,
            text,
            f'is a number with a unit. Give types={{{name!r}: "number"}} to read the column '
            f'without its {quantity.unit}, or "text" to keep it as it is.',
        )
        if quantity.has_symbol:
            raise error
        if len(found) > 1 and len({each.unit for each in found.values()}) == 1:
            self.warn(str(error))

    def _check_text(self, name: str, texts: list[str]) -> None:
        """A column of numbers that a stray cell or two make text is most likely a mistake."""
        non_numbers = self._non_numbers(texts)
        if not 0 < len(non_numbers) <= min(MAX_NON_NUMBERS, len(texts) // 2):
            return
        advice = "Correct it, or add it to na_values."
        if ERROR_CELL.fullmatch(non_numbers[0]):
            raise self._error(name, non_numbers[0], f"is a spreadsheet's error. {advice}")
        problem = f"makes the whole column text. {advice} If it is text, say so in types."
        self.warn(str(self._error(name, non_numbers[0], problem)))

    def _non_numbers(self, texts: Collection[str]) -> list[str]:
        """Return the first few texts that are no numbers, with the decimal mark that fits best."""
        found = []
        for mark in self.decimal or DECIMAL_MARKS:
            others = (text for text in texts if not as_numbers([text], mark, strict=False))
            found.append(list(islice(others, MAX_NON_NUMBERS + 1)))
        return min(found, key=len)

    def _refuse_unclear_decimals(self, numbers: dict[str, Readings]) -> None:
        """Refuse a column that has other values with the other decimal mark, as `1,250` has.

        No column decides for another. In a file with commas between its cells, `1.250` is plain
        CSV for 1.25, unless a column with decimal commas puts that in doubt.
        """
        has_decimal_commas = any(list(readings) == [","] for readings in numbers.values())
        is_plain = self.table.delimiter == "," and not has_decimal_commas
        for name, readings in numbers.items():
            if len(readings) < len(DECIMAL_MARKS):
                continue
            with_point, with_comma = readings["."], readings[","]
            for text, value in with_point.items():
                if value != with_comma[text] and ("," in text or not is_plain):
                    problem = f'could be {value} or {with_comma[text]}. Give decimal="." or ",".'
                    raise self._error(name, text, problem)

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
