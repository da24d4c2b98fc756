"""Storing a combiner's result, such that it comes back as exactly the same value.

BSON alone would turn a tuple or a set into a list, and a dict's numeric keys into text. A combiner
that was given those back could miscount without any error. So each value that BSON would change is
stored as a list that starts with the name of its type. Pickles are not used, because whoever can
write to the database could then run code in the builder.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from fractions import Fraction
from types import NoneType
from typing import Any

from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, Counter)}
_READ_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "Decimal": Decimal,
    "Fraction": Fraction,
    "date": date.fromisoformat,
}
_NUMPY_NUMBERS = "biufc"
"""The kinds of NumPy's types whose bytes are all that there is to them."""


class _NotExact(Exception):
    """The value is of a type that would not come back as it is."""


def pack(value: Any, codec: Codec) -> bytes | None:
    """Return the value as bytes, or None if it cannot be stored exactly."""
    try:
        return to_bson({"": _described(value, codec)}, codec=codec)
    except (_NotExact, InvalidDocument, RecursionError):
        return None


def unpack(data: bytes, codec: Codec) -> Any:
    """Return a new copy of the value that was packed."""
    return _rebuilt(from_bson(data, codec)[""])


def _described(value: Any, codec: Codec) -> Any:
    kind = type(value)
    if kind in (str, float, bool, NoneType):
        return value
    if kind is int:
        # BSON gives a larger one back as an `Int64`, or cannot hold it at all.
        return value if abs(value) < 2**31 else ["int", hex(value)]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *[_described(member, codec) for member in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *[_described(item, codec) for item in value.items()]]
    if kind in (Decimal, Fraction, date):
        return [kind.__name__, str(value)]
    if _is_numpy_number(value):
        form = "array" if kind.__name__ == "ndarray" else "scalar"
        return [form, value.dtype.str, list(value.shape), value.tobytes()]
    stored = from_bson(to_bson({"": value}, codec=codec), codec)[""]
    if type(stored) is not kind or stored != value:
        raise _NotExact
    return value


def _is_numpy_number(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return False
    return value.dtype.kind in _NUMPY_NUMBERS


def _rebuilt(described: Any) -> Any:
    if type(described) is not list:
        return described
    name, *parts = described
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](map(_rebuilt, parts))
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(map(_rebuilt, parts)))
    if name == "int":
        return int(parts[0], 16)
    if name in _READ_FROM_TEXT:
        return _READ_FROM_TEXT[name](parts[0])
    import numpy

    dtype, shape, data = parts
    array = numpy.frombuffer(data, dtype).reshape(shape).copy()
    return array if name == "array" else array[()]
