"""How a value is written in a cell of a CSV file."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Number
from typing import Any
from uuid import UUID

import bson
import pandas as pd

from prefect_builders.stores.documents.conversion import storable
from prefect_builders.stores.documents.encoding import jsonable

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_AND_TIME_KINDS = "biufcmM"  # These are numpy's codes for the kinds of dtype.
_PLAIN_NUMBER = re.compile(r"-\d+(\.\d+)?")


def as_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Convert every value that pandas would write as Python code, or as a formula."""
    columns = {}  # They are kept by position, because two may have the same name.
    for position, (_, column) in enumerate(table.items()):
        if column.dtype.kind in _NUMBER_AND_TIME_KINDS:
            columns[position] = column
        else:
            columns[position] = pd.Series(list(map(_cell, column)), column.index, object)
    return pd.DataFrame(columns).set_axis(list(map(_cell, table.columns)), axis=1)


def _cell(value: Any) -> Any:
    if not isinstance(value, str | Number | date | time | timedelta):
        value = _json_value(value)
        if isinstance(value, dict | list):
            return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value)
    return f"'{value}" if is_formula and not _PLAIN_NUMBER.fullmatch(value) else value


def _json_value(value: Any) -> Any:
    """Ids, dates and bytes become text, and what is missing becomes None."""
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    match value:
        case str() | int():
            return value
        case float():
            if math.isnan(value):
                return None
            return value if math.isfinite(value) else str(value)
        case Mapping():
            return {str(_json_value(name)): _json_value(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_json_value, value))
        case date() | time():
            return value.isoformat()
        case bson.ObjectId() | UUID() | Decimal() | bson.Decimal128():
            return str(value)
        case bson.Binary(subtype=bson.binary.UUID_SUBTYPE):
            return str(value.as_uuid())
        case bytes():
            return base64.b64encode(value).decode()
        case bson.DBRef():
            return _json_value(value.as_doc())
    simpler = storable(value, fallback=str)
    return jsonable(value) if simpler is value else _json_value(simpler)
