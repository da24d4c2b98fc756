"""BSON's values in the forms that other systems take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import bson
import orjson

from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents.encoding import jsonable


def plain_value(value: Any) -> Any:
    """Return a value of a type that only BSON has as text, a number, bytes or Extended JSON."""
    if isinstance(value, bson.ObjectId):
        return str(value)
    if isinstance(value, bson.Decimal128):
        return value.to_decimal()
    if isinstance(value, bytes):
        return bytes(value)
    return jsonable(value)


def as_json(value: Any, spell_bytes: Callable[[bytes], str]) -> bytes:
    """Return JSON without any of MongoDB's notation.

    Dates are in ISO format with their zone. Decimals, NaN and the infinities are text.
    """

    def converted(member: Any) -> Any:
        if isinstance(member, bytes):
            return spell_bytes(member)
        if isinstance(member, bson.Decimal128):
            return str(member)
        return plain_value(member)

    try:
        text = orjson.dumps(value, converted, orjson.OPT_NAIVE_UTC)
        if b"null" in text:  # orjson writes that for NaN too.
            text = orjson.dumps(_with_finite_floats(value), converted, orjson.OPT_NAIVE_UTC)
    except TypeError as error:
        raise InvalidDocument(f"it cannot be written as JSON: {error}") from None
    return text


def _with_finite_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_finite_floats(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_with_finite_floats(member) for member in value]
    if not isinstance(value, float) or math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"
