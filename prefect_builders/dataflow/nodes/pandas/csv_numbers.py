"""Numbers as spreadsheets write them, told apart from codes that only look like numbers."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache

from prefect_builders.dataflow.nodes.pandas.large_integers import INT64_LIMIT, MAX_EXACT

DECIMAL_MARKS = {".": ",", ",": "."}
"""Each decimal mark, and the thousands separator that goes with it."""
ERROR_CELL = re.compile(r"\s*#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|#+)\s*")
_SPACES = " \u00a0\u202f'\u2019"
# East Asian keyboards type the signs and digits in full width, and typesetters have a minus sign.
_FULL_WIDTH_OFFSET = 0xFEE0
_TO_ASCII = {ord(character) + _FULL_WIDTH_OFFSET: character for character in "+,-./0123456789"}
_TO_ASCII[ord("\N{MINUS SIGN}")] = "-"
_MAX_INT64_LENGTH = len(str(-INT64_LIMIT))
_WHOLE = re.compile(r"([-+]?\d{1,18})\.0+")
_ACCOUNTING = re.compile(r"\((\d.*)\)|(\d.*)-")


@cache
def _pattern(point: str, strict: bool) -> re.Pattern[str]:
    """Return the pattern of a number with this decimal mark.

    A strict pattern takes 007, +4912 and 0E8 for codes, as a spreadsheet writes 7, 4912 and 1E+08.
    """
    grouped = "|".join(
        rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in (DECIMAL_MARKS[point], _SPACES)
    )
    whole = rf"(?:{grouped}|0|[1-9]\d*)" if strict else rf"(?:{grouped}|\d+)"
    exponent = r"[eE][-+]?\d+"
    fraction = rf"[-+]?{whole}?[{point}]\d+(?:{exponent})?"
    sign = "-?" if strict else "[-+]?"
    power = r"[eE][-+]\d+" if strict else exponent
    return re.compile(rf"{fraction}|{sign}(?:{whole}(?:{power})?|inf)", re.ASCII)


def is_number(text: str) -> bool:
    """Return whether the text is a number with either decimal mark."""
    return any(as_numbers([text], mark, strict=False) for mark in DECIMAL_MARKS)


def as_numbers(texts: Collection[str], point: str, strict: bool) -> dict[str, int | float] | None:
    """Return each text's value with this decimal mark, or None if any text is no number."""
    if strict and all(_ACCOUNTING.fullmatch(text.strip()) for text in texts):
        return None  # (12) is minus twelve only beside ordinary numbers
    plain = str.maketrans({point: "."} | dict.fromkeys(DECIMAL_MARKS[point] + _SPACES))
    values: dict[str, int | float] = {}
    for text in texts:
        spelled = text.strip().translate(_TO_ASCII)
        if negative := _ACCOUNTING.fullmatch(spelled):
            spelled = f"-{negative[1] or negative[2]}"
        if not _pattern(point, strict).fullmatch(spelled):
            return None
        digits = spelled.translate(plain)
        if not digits.lstrip("+-").isdigit():
            values[text] = float(digits)
            if abs(values[text]) >= MAX_EXACT and (whole := _WHOLE.fullmatch(digits)):
                values[text] = int(whole[1])
        elif len(digits) <= _MAX_INT64_LENGTH and abs(int(digits)) < INT64_LIMIT:
            values[text] = int(digits)
        else:
            return None  # a long id, whose last digits a float would lose
    return values
