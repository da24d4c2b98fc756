"""Units in a CSV table: in a row under the header, or beside each number, as in `$1234.5`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from prefect_builders.dataflow.nodes.pandas.csv_numbers import (
    DECIMAL_MARKS,
    ERROR_CELL,
    as_numbers,
    is_number,
)

MAX_LENGTH = 64
MAX_UNIT_ROWS = 3
_SIGN = r"[A-Z]{0,3}[$¢£¤¥฿\u20a0-\u20c0\uff04\uffe0\uffe1\uffe5\uffe6]"
_CODE = "(?:USD|EUR|GBP|JPY|CHF|CNY|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|ZAR|kr\\.?|zł|Kč)"
_SYMBOL = re.compile(rf"{_SIGN}|{_CODE}|[%‰]|° ?[CF]?")
_WORD = r"(?<=\s)[^\W\d_]|[^\W\d_](?:[^\W\d_]|[/²³]){1,7}"
_UNIT_FIRST = re.compile(rf"([-+(]?)\s*({_SIGN}|{_CODE}(?=\s))\s*(.+)")
_UNIT_LAST = re.compile(rf"(.*?[-\d)])\s*({_SYMBOL.pattern}|{_WORD})(\)?)")


class Quantity(NamedTuple):
    """A cell's number, still as text, and its unit, which is empty if it has none."""

    number: str
    unit: str

    @property
    def has_symbol(self) -> bool:
        """Whether the unit is surely one. A word may be part of a name, as in `12 Elm`."""
        return bool(_SYMBOL.fullmatch(self.unit))


def as_quantity(text: str) -> Quantity | None:
    """The parts of `$5`, `($5)`, `5 €`, `5%`, `5 kg` or `5`, and None for any other text."""
    if is_number(text := text.strip()):
        return Quantity(text, "")
    for pattern in (_UNIT_FIRST, _UNIT_LAST) if len(text) <= MAX_LENGTH else ():
        if parts := pattern.fullmatch(text):
            quantity = Quantity(parts[1] + parts[3], parts[2])
            # Accountants' formats show an empty amount as "$ -".
            if is_number(quantity.number) or (quantity.number == "-" and quantity.has_symbol):
                return quantity
    return None


def find_unit_rows(
    columns: Mapping[str, list[str]], texts: Mapping[str, list[str]]
) -> tuple[str, int] | None:
    """If the first rows look like units: a column that shows it, and the number of those rows.

    They do if the first has more texts on top of columns of numbers than it has numbers.
    `texts` has the distinct texts, without missing values, of the columns that may be of numbers.
    """
    depths, numbers = {}, 0
    for name, distinct in texts.items():
        cells = columns[name]
        if not distinct or cells[0] != distinct[0] or ERROR_CELL.fullmatch(cells[0]):
            continue
        top = cells[:MAX_UNIT_ROWS]
        depth = next((at for at, cell in enumerate(top) if as_quantity(cell)), len(top))
        labels = set(top[:depth]).intersection(distinct[:depth])
        below = [text for text in distinct if text not in labels]
        if not depth:
            numbers += 1
        elif below and any(as_numbers(below, mark, strict=True) for mark in DECIMAL_MARKS):
            depth = max(at for at, cell in enumerate(top[:depth], 1) if cell in labels)
            if labels.isdisjoint(cells[depth:]):
                depths[name] = depth
    return (next(iter(depths)), max(depths.values())) if len(depths) > numbers else None
