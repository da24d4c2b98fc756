"""Integers above 2^53, whose last digits are lost whenever pandas makes floats of a column."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import pandas as pd

MAX_EXACT = 2**53
"""A float holds every integer up to this one."""
INT64_LIMIT = 2**63
"""Every 64-bit integer is less than this one."""


def is_large_integer(value: Any) -> bool:
    return type(value) is not float and isinstance(value, Integral) and abs(int(value)) > MAX_EXACT


def has_large_integers(values: Any) -> bool:
    """Return whether a column, an index, a list or a single value has a large integer."""
    if isinstance(values, pd.Series | pd.Index):
        if values.dtype.kind in "iu":
            return bool(((values > MAX_EXACT) | (values < -MAX_EXACT)).any())
        if values.dtype != object:
            return False
    return any(map(is_large_integer, values if isinstance(values, Iterable) else [values]))


def exact_column(cells: list[Any]) -> pd.Series[Any]:
    """Return a column in which no integer has lost a digit to a gap or to a float beside it."""
    column: pd.Series[Any] = pd.Series(cells)
    if column.dtype.kind != "f":
        return column
    is_large = has_large_integers(cells)
    if (is_large or None in cells) and pd.api.types.infer_dtype(cells) == "integer":
        whole = [None if pd.isna(cell) else cell for cell in cells]
        if all(cell is None or abs(int(cell)) < INT64_LIMIT for cell in whole):
            return pd.Series(whole, dtype="Int64")
    return pd.Series(cells, dtype=object) if is_large else column
