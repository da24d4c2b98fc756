"""Units in a CSV table: in a row under the header, or beside each number, as in `$1234.5`."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import Any, NamedTuple

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.csv_numbers import DECIMAL_MARKS, as_numbers, is_number

MAX_LENGTH = 64
MAX_UNIT_ROWS = 3
_CURRENCY_SIGN = r"[A-Z]{0,3}[$¢£¤¥฿\u20a0-\u20c0\uff04\uffe0\uffe1\uffe5\uffe6]"
_CURRENCY = (
    r"(?:USD|EUR|GBP|JPY|CHF|CNY|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|ZAR|kr\.?|zł|Kč)"
)
_SYMBOL = re.compile(rf"{_CURRENCY_SIGN}|{_CURRENCY}|[%‰]|° ?[CF]?")
_WORD = r"(?<=\s)[^\W\d_]|[^\W\d_](?:[^\W\d_]|[/²³]){1,7}"
_UNIT_FIRST = re.compile(
    rf"(?P<before>[-+(]?)\s*(?P<unit>{_CURRENCY_SIGN}|{_CURRENCY}(?=\s))\s*(?P<after>.+)"
)
_UNIT_LAST = re.compile(
    rf"(?P<before>.*?[-\d)])\s*(?P<unit>{_SYMBOL.pattern}|{_WORD})(?P<after>\)?)"
)


class Quantity(NamedTuple):
    """A cell's number, still as text, and its unit, which is empty if it has none."""

    number: str
    unit: str

    @property
    def has_symbol(self) -> bool:
        """Whether the unit is surely one. A word may be part of a name, as in `12 Elm`."""
        return bool(_SYMBOL.fullmatch(self.unit))


def as_quantity(text: str) -> Quantity | None:
    """Split `$5`, `($5)`, `5 €`, `5%`, `5 kg` or `5`. Return None for any other text."""
    text = text.strip()
    if is_number(text):
        return Quantity(text, "")
    if len(text) > MAX_LENGTH:
        return None
    for pattern in (_UNIT_FIRST, _UNIT_LAST):
        if parts := pattern.fullmatch(text):
            quantity = Quantity(parts["before"] + parts["after"], parts["unit"])
            # Accountants' formats show an empty amount as "$ -".
            if is_number(quantity.number) or (quantity.number == "-" and quantity.has_symbol):
                return quantity
    return None


def count_unit_rows(cells: pd.Series[Any], texts: list[str]) -> int:
    """Return how many rows of labels stand on top of a column that is otherwise of numbers.

    `texts` holds the column's distinct texts, without the missing values.
    """
    top = list(takewhile(lambda cell: not as_quantity(cell), cells.head(MAX_UNIT_ROWS)))
    labels = set(top).intersection(texts[: len(top)])
    below = [text for text in texts if text not in labels]
    if not below or not any(as_numbers(below, mark, strict=True) for mark in DECIMAL_MARKS):
        return 0
    count = max(number for number, cell in enumerate(top, 1) if cell in labels)
    return count if labels.isdisjoint(cells.iloc[count:]) else 0
