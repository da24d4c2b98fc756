"""MongoDB's order and equality of values, and combining criteria."""

import math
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
MIN_KEY = -1
NULL = 5
NUMBER = 10
TEXT = 15
OBJECT = 20
ARRAY = 25
BINARY = 30
OBJECT_ID = 35
BOOLEAN = 40
DATE = 45
TIMESTAMP = 47
REGEX = 50
CODE = 60
MAX_KEY = 127

_OWN_KEYS = {int, str}  # Values of these types are their own `equality_key`.
NAN = (NUMBER,)  # A shorter tuple sorts first, as NaN does among numbers.


def order_key(value: Any) -> Any:
    """Return a hashable key that compares as MongoDB compares values under simple collation.

    The key is a tuple that starts with the rank of the value's type. The commonest types are tried
    first, because this runs for every key.
    """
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
        if math.isnan(value):
            return NAN
        return (NUMBER, int(value) if value.is_integer() else value)
    if kind is dict:
        # MongoDB compares each field by its type's rank, then by its name, then by its value.
        keys = zip(value, map(order_key, value.values()), strict=True)
        return (OBJECT, tuple((key[0], name, key) for name, key in keys))
    if kind is list:
        return (ARRAY, tuple(map(order_key, value)))
    if kind is datetime:
        return (DATE, int(bson.DatetimeMS(value)))
    return _rare_order_key(value)


def equality_key(value: Any) -> Any:
    """Return a hashable key that is equal for the values that MongoDB holds equal."""
    if type(value) in _OWN_KEYS:
        return value
    key = order_key(value)
    if key != NAN and key[0] in (NUMBER, TEXT):
        _, plain_value = key
        return plain_value
    return key


def equality_keys(values: Sequence[Any]) -> Sequence[Any]:
    """Return the `equality_key` of each value. For the usual keys that takes no loop."""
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
            return (BINARY, len(value.bytes), bson.binary.UUID_SUBTYPE, value.bytes)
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
    simpler = simplify(value)
    if simpler is not value:
        return order_key(simpler)
    if isinstance(value, Set):
        return (ARRAY, tuple(sorted(map(order_key, value))))
    try:  # A subclass of one of BSON's types comes back as that type.
        return order_key(bson.decode(bson.encode({"": value}))[""])
    except (bson.errors.BSONError, ValueError, OverflowError):
        problem = f"it holds a value of type {type(value).__name__}, which BSON cannot store"
        raise InvalidDocument(problem) from None


def both(*criteria: Mapping[str, Any] | None) -> Document:
    """Return criteria for the documents that match all of `criteria`."""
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
    """Return criteria for `field` equal to one of `values`, none of them read as an operator."""
    if _OWN_KEYS.issuperset(map(type, values)):
        return {field: {"$in": list(values)}}
    plain = []
    special = []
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
