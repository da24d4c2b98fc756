"""Carrying a mapper's `Decimal`s to the reducer.

BSON would turn a `Decimal` into a `Decimal128`, which has no arithmetic and at most 34 digits. So
in a pair, each `Decimal` is replaced by a stand-in that holds its text.
"""

from __future__ import annotations

from collections.abc import Set
from datetime import datetime
from decimal import Decimal
from types import NoneType
from typing import Any

import bson

from prefect_builders.stores.documents.conversion import CODEC, ENCODING_ERRORS, Codec
from prefect_builders.stores.documents.python_types import simplify
from prefect_builders.stores.documents.values import order_key

_SIMPLE = frozenset([str, int, float, bool, NoneType, bytes, datetime, bson.Int64, bson.ObjectId])
_PREFIX = b"decimal.Decimal:"
_SUBTYPE = bson.binary.USER_DEFINED_SUBTYPE


def holds_decimal(value: Any, codec: Codec = CODEC) -> bool:
    """Return whether there is a `Decimal` or a `Decimal128` anywhere in the value."""
    if type(value) is not list:
        if isinstance(value, Decimal | bson.Decimal128):
            return True
        value = _opened(value, codec)
        if isinstance(value, dict):
            value = list(value.values())
        elif not isinstance(value, list):
            return False
    for member in value:  # noqa: SIM110 - this runs for every pair, and `any` is slower
        if type(member) not in _SIMPLE and holds_decimal(member, codec):
            return True
    return False


def with_stand_ins(value: Any, codec: Codec) -> Any:
    """Return a copy of the value, with a stand-in for each `Decimal`."""
    if isinstance(value, Decimal):
        return bson.Binary(_PREFIX + str(value).encode(), _SUBTYPE)
    value = _opened(value, codec)
    if isinstance(value, dict):
        return {name: with_stand_ins(member, codec) for name, member in value.items()}
    if isinstance(value, list):
        return [with_stand_ins(member, codec) for member in value]
    return value


def with_decimals(value: Any) -> Any:
    """Return a copy of a stored value, with a `Decimal` for each stand-in."""
    if isinstance(value, dict):
        return {name: with_decimals(member) for name, member in value.items()}
    if isinstance(value, list):
        return [with_decimals(member) for member in value]
    if isinstance(value, bson.Binary) and value.subtype == _SUBTYPE and value.startswith(_PREFIX):
        return Decimal(value.removeprefix(_PREFIX).decode())
    return value


def _opened(value: Any, codec: Codec) -> Any:
    """Return a container, such as a tuple or a model, as the dict or list that would be stored."""
    if type(value) in _SIMPLE or isinstance(value, dict | list):
        return value
    if type(value) is not tuple and codec is not CODEC and _has_encoder(value, codec):
        return value
    if isinstance(value, Set):
        return sorted(value, key=order_key)
    return simplify(value)


def _has_encoder(value: Any, codec: Codec) -> bool:
    try:
        bson.encode({"": value}, codec_options=codec)
    except ENCODING_ERRORS:
        return False
    return True
