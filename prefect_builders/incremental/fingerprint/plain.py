"""A digest of plain data, such as a name or a query.

Stored owners and ledger entries are made of these, so the rules must never change.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

from prefect_builders.stores.secrets import conceal

_SCALARS = (type(None), int, float, complex, str, bytes, date, time, timedelta, Decimal, PurePath)


def digest(value: Any, length: int = 12) -> str:
    """Return a short digest that is the same for equal values in any process on any machine."""
    return hashed(_describe(value), length)


def hashed(description: Any, length: int = 24) -> str:
    """Return a digest of nested lists of text and numbers, just as they are."""
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:length]


def _describe(value: Any) -> Any:
    """Return the value as nested plain data, with its mappings and sets in a fixed order."""
    if isinstance(value, Enum):
        return [value.name, _describe(value.value)]
    if isinstance(value, _SCALARS):
        value = conceal(value)  # the password in a URI
        return [isinstance(value, str), f"{value!r}" if isinstance(value, bytes) else f"{value}"]
    if isinstance(value, Mapping):
        return {"map": sorted(map(_describe, value.items()), key=ascii)}
    if isinstance(value, Set):
        return {"set": sorted(map(_describe, value), key=ascii)}
    if isinstance(value, list | tuple):
        return [_describe(member) for member in value]
    if isinstance(value, re.Pattern):
        return _describe([value.pattern, int(value.flags)])
    if isinstance(value, type):
        return _describe(value.__name__)
    if state := getattr(value, "__dict__", None):
        return _describe([type(value), state])
    _, arguments, *rest = value.__reduce_ex__(2)  # such as an ObjectId or a UUID
    return _describe([type(value), {"arguments": arguments, "rest": rest}])
