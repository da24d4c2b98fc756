"""The key under which a group is stored.

The fruit group of a builder that groups by `type` has the key `{"type":"fruit"}`, as text. Values
that MongoDB holds equal, such as 1 and 1.0, give the same key. `values_in` reads the values back
out of a key.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from json.encoder import encode_basestring
from operator import add
from types import NoneType
from typing import Any

from bson import Decimal128, Int64, ObjectId

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.encoding import from_json_pairs, to_json
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document

PLAIN = (str, int, Int64, float, bool, ObjectId, datetime)
"""The types of value that a query compares just as grouping does."""
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def group_key(properties: Sequence[str], key_field: str) -> Callable[[Sequence[Any]], Any]:
    """Return a function from grouping values to the group's key.

    The key is text such as `{"type":"fruit"}`. If the target's key field is the grouping
    property, the key is its value, unless that is null or a list, which cannot be keys.
    """
    labels = [f"{_encode(name)}:" for name in properties]

    prefix = "{" + "".join(labels[:1])

    def as_text(values: Sequence[Any]) -> str:
        # The two usual cases give the same text as the last line, in half the time.
        if len(values) == 1:
            return f"{prefix}{_as_json(values[0])}}}"
        if len(values) == 2:
            return f"{{{labels[0]}{_as_json(values[0])},{labels[1]}{_as_json(values[1])}}}"
        return "{" + ",".join(map(add, labels, map(_as_json, values))) + "}"

    def as_value(values: Sequence[Any]) -> Any:
        (value,) = values
        looks_encoded = isinstance(value, str) and value.startswith(prefix)
        if value is None or isinstance(value, list) or looks_encoded:
            return as_text(values)
        return value

    if key_field not in properties:
        return as_text
    if len(properties) > 1:
        raise ConfigurationError(
            f"the target's key {key_field!r} is one of several grouping properties, so it cannot "
            'tell the groups apart. Give the target another key, such as key="group".'
        )
    return as_value


def group_criteria(properties: Sequence[str], key_field: str, keys: Sequence[Any]) -> Document:
    """Return criteria that every member of these groups matches, as other documents may too."""
    groups = [values_in(key, properties, key_field) for key in keys]
    criteria = {}
    for name in properties:
        values = [group[name] for group in groups if name in group]
        # A query reads other values in ways of its own, so their property narrows nothing.
        # Nor does null along a path: to a query, "tags.0" of an empty list is not null.
        queryable = PLAIN if "." in name else (*PLAIN, NoneType)
        if all(type(value) in queryable for value in values):
            criteria[name] = {"$in": values}
    return criteria


def values_in(key: Any, properties: Sequence[str], key_field: str) -> Document:
    """Return the grouping values that a key stands for, or none if no group can have the key."""
    if isinstance(key, str) and key.startswith("{" + _encode(properties[0]) + ":"):
        with suppress(ValueError):
            return dict(json.loads(key, object_pairs_hook=from_json_pairs, parse_int=_number))
    return {key_field: key} if key_field in properties else {}


def _number(digits: str) -> int | float | Decimal:
    """Read a whole number. One that is too large for 64 bits was a float or a decimal."""
    number = int(digits)
    if abs(number) < 2**63:
        return number
    return float(digits) if float(digits) == number else Decimal(digits)


def _as_json(value: Any) -> str:
    """Return a grouping value as JSON text."""
    if type(value) is int:  # The two usual types come first, as this runs for every key.
        return str(value)
    if type(value) is str:
        return encode_basestring(value)
    return _encode(_canonical(value))


def _canonical(value: Any) -> Any:
    """Return one JSON value for all the values that MongoDB holds equal."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Decimal128 | Decimal):  # A store's codec may give the latter.
        number = value if isinstance(value, Decimal) else value.to_decimal()
        if number.is_finite() and number == number.to_integral_value():
            return int(number)
        if number.is_nan() or number == float(number):
            return _canonical(float(number))
        return {"$numberDecimal": f"{number:f}".rstrip("0")}
    if isinstance(value, float):
        return int(value) if math.isfinite(value) and value.is_integer() else value
    if isinstance(value, dict):
        return {name: _canonical(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_canonical(member) for member in value]
    if isinstance(value, datetime):
        return {"$date": f"{to_datetime(value).isoformat(timespec='milliseconds')}Z"}
    return json.loads(to_json(value))
