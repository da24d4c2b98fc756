"""Turning the Python values that builders return into values that BSON can hold."""

from collections.abc import Callable, Set
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

import bson
from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.errors import BSONError

from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents.python_types import simplify
from prefect_builders.stores.documents.values import order_key

Codec = CodecOptions[dict[str, Any]]

CODEC: Codec = CodecOptions(
    uuid_representation=UuidRepresentation.STANDARD,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
)
ENCODING_ERRORS = (BSONError, ValueError, TypeError, OverflowError, RecursionError)
MAX_DEPTH = 180  # The deepest document that mongod stores.

Fallback = Callable[[Any], Any]
"""A function that converts a value of a type that is unknown here."""


def storable(
    value: Any, fallback: Fallback | None = None, path: tuple[str, ...] = (), codec: Codec = CODEC
) -> Any:
    """Return a copy of `value` that is made of BSON's types, or raise `InvalidDocument`.

    `path` says where the value lies in its document, for the error's message.
    """
    kind = type(value)
    # The commonest values come first. Text that is not ASCII may be invalid, and is tried below.
    if value is None or kind is float or kind is bool or (kind is int and abs(value) < 2**63):
        return value
    if kind is str and value.isascii():
        return value
    if len(path) > MAX_DEPTH:
        raise InvalidDocument(
            f"field {path[0]!r} is nested more than {MAX_DEPTH} levels deep, or contains itself"
        )
    if kind is dict:
        names = [_field_name(name, path) for name in value]
        if len(set(names)) < len(names):
            raise _refusal(path, "has two keys that are the same once written as text")
        pairs = zip(names, value.values(), strict=True)
        return {name: storable(item, fallback, (*path, name), codec) for name, item in pairs}
    if kind is list:
        return [storable(item, fallback, (*path, str(at)), codec) for at, item in enumerate(value)]
    if codec is not CODEC and _can_encode(value, codec):  # A store's own encoders come first.
        return value
    simpler = simplify(value)
    if simpler is not value:
        return storable(simpler, fallback, path, codec)
    if isinstance(value, Set):
        return storable(sorted(value, key=order_key), fallback, path, codec)
    if _can_encode(value, codec):
        return value
    if fallback is None:
        raise _refusal(path, f"holds {_describe(value)}, which BSON cannot store")
    try:
        converted = fallback(value)
    except TypeError:
        converted = value
    return storable(converted, None, path, codec)


def _can_encode(value: Any, codec: Codec) -> bool:
    try:
        bson.encode({"": value}, codec_options=codec)
    except ENCODING_ERRORS:
        return False
    return True


def _field_name(name: Any, path: tuple[str, ...]) -> str:
    """Return a dict's key as text, which is all that BSON allows for the name of a field."""
    if not isinstance(name, date) and not isinstance(name, Decimal):
        name = simplify(name)
    if not isinstance(name, str | int | float | date | Decimal | UUID | bson.ObjectId | None):
        raise _refusal(path, f"has a key of type {type(name).__name__}; use text")
    text = name.isoformat() if isinstance(name, date) else str(name)
    is_valid_unicode = text.encode(errors="replace").decode() == text
    if "\0" in text or not is_valid_unicode:
        raise _refusal(path, f"has the key {text!r}, which BSON cannot store")
    return text


def _describe(value: Any) -> str:
    if isinstance(value, int):
        return "an integer of more than 64 bits"
    if isinstance(value, str):
        return "text that is not valid Unicode"
    return f"a value of type {type(value).__name__}"


def _refusal(path: tuple[str, ...], problem: str) -> InvalidDocument:
    return InvalidDocument(f"field {'.'.join(path)!r} {problem}" if path else f"it {problem}")
