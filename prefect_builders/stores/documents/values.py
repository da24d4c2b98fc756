"""MongoDB's order of values, dotted paths, and combining criteria."""

import re
from collections.abc import Mapping, Sequence, Set
from datetime import datetime
from typing import Any
from uuid import UUID

import bson

from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents.paths import MISSING as MISSING
from prefect_builders.stores.documents.paths import get_path as get_path
from prefect_builders.stores.documents.paths import opened
from prefect_builders.stores.documents.python_types import simplify

Document = dict[str, Any]

# MongoDB's ranks for its types. They are also part of the SQLite file format.
MIN_KEY, NULL, NUMBER, TEXT, OBJECT, ARRAY, BINARY, OBJECT_ID = -1, 5, 10, 15, 20, 25, 30, 35
BOOLEAN, DATE, TIMESTAMP, REGEX, CODE, MAX_KEY = 40, 45, 47, 50, 60, 127
_OWN_KEYS = {int, str}
NAN = (NUMBER,)  # A shorter tuple sorts first, as NaN does among numbers.


def order_key(value: Any) -> Any:
    """A hashable key that compares as MongoDB compares whole values under simple collation."""
    kind = type(value)
    if kind is int:
        return (NUMBER, value)
    if kind is str:
        return (TEXT, value)
    if value is None:
        return (NULL,)
    if kind is bson.ObjectId:
        return (OBJECT_ID, value.binary)
    if kind is bool:
        return (BOOLEAN, value)
    if kind is float:
        return (NUMBER, int(value) if value.is_integer() else value) if value == value else NAN
    if kind is dict:
        keys = zip(value, map(order_key, value.values()), strict=True)
        return (OBJECT, tuple((key[0], name, key) for name, key in keys))
    if kind is list:
        return (ARRAY, tuple(map(order_key, value)))
    if kind is datetime:
        return (DATE, int(bson.DatetimeMS(value)))
    return _rare_order_key(value)


def equality_key(value: Any) -> Any:
    """A hashable key that is equal for the values that MongoDB holds equal."""
    if type(value) in _OWN_KEYS:
        return value
    key = order_key(value)
    return key[1] if key[0] in (NUMBER, TEXT) and key != NAN else key


def equality_keys(values: Sequence[Any]) -> Sequence[Any]:
    """The `equality_key` of each. For the usual keys that takes no loop."""
    return values if _OWN_KEYS.issuperset(map(type, values)) else list(map(equality_key, values))


def _rare_order_key(value: Any) -> Any:
    match value:
        case bson.Int64():
            return (NUMBER, int(value))
        case bson.Decimal128():
            number = value.to_decimal()
            if number.is_nan():
                return NAN
            if number.is_infinite() or float(number) == number:
                return order_key(float(number))
            whole = number == number.to_integral_value() and abs(number) < 2**63
            return (NUMBER, int(number) if whole else number)
        case UUID():
            return (BINARY, 16, 4, value.bytes)
        case bytes():
            return (BINARY, len(value), getattr(value, "subtype", 0), bytes(value))
        case bson.DatetimeMS():
            return (DATE, int(value))
        case bson.Timestamp():
            return (TIMESTAMP, value.time, value.inc)
        case bson.Regex() | re.Pattern():
            letters = {"i": re.I, "l": re.L, "m": re.M, "s": re.S, "u": re.U, "x": re.X}
            return (REGEX, value.pattern, "".join(c for c in letters if value.flags & letters[c]))
        case bson.Code():
            return (CODE, str(value))
        case bson.DBRef():
            return order_key(opened(value))
        case bson.MinKey():
            return (MIN_KEY,)
        case bson.MaxKey():
            return (MAX_KEY,)
    if (simpler := simplify(value)) is not value:
        return order_key(simpler)
    if isinstance(value, Set):
        return (ARRAY, tuple(sorted(map(order_key, value))))
    try:  # A subclass of one of BSON's types comes back as that type.
        return order_key(bson.decode(bson.encode({"": value}))[""])
    except (bson.errors.BSONError, ValueError, OverflowError):
        problem = f"it holds a value of type {type(value).__name__}, which BSON cannot store"
        raise InvalidDocument(problem) from None


def both(*criteria: Mapping[str, Any] | None) -> Document:
    """Criteria for the documents that match all of `criteria`."""
    merged: Document = {}
    clashing: list[Document] = []
    for one in filter(None, criteria):
        if clash := {field: merged[field] for field in one if field in merged}:
            clashing.append(clash)
        merged.update(one)
    if clashing:
        merged["$and"] = [*merged.get("$and", ()), *clashing]
    return merged


def among(field: str, values: list[Any]) -> Document:
    """Criteria for `field` equal to one of `values`, none of which is read as an operator."""
    if _OWN_KEYS.issuperset(map(type, values)):
        return {field: {"$in": list(values)}}
    plain, special = [], []
    for value in values:
        if not _reads_as_operator(value):
            plain.append(value)
        else:
            special.append({field: {"$eq": value}})
    listed = {field: {"$in": plain}}
    return {"$or": [listed, *special]} if special else listed


def _reads_as_operator(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(str(name).startswith("$") for name in value)
    return isinstance(value, re.Pattern | bson.Regex)
