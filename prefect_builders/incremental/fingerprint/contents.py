"""The contents by which `values.py` digests an object of Python's or of a library's.

An object's private layout may change with the library's version, or hold addresses in memory. So
well-known kinds, such as dates, patterns and arrays, are described by their public parts. Other
objects are described by the state that pickling would save.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import sys
import typing
from collections.abc import Iterable, Iterator, MappingView
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from types import CodeType, MethodType, UnionType
from typing import Any, cast
from uuid import UUID

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.classes import evaluated

_SHOWN_IN_FULL = (Decimal, Fraction, UUID, timedelta, range, slice, itertools.count)
_MEANINGS = ("__value__", "__bound__", "__supertype__")
_VERSION_FIELDS = ("@version", "_sklearn_version")


def known_contents(value: Any) -> list[Any] | None:
    """Return the parts of an object whose inner layout changes from version to version."""
    match value:
        case Enum():
            return [type(value), value.name, value.value]
        case date() | time():
            zone: tzinfo | None = getattr(value, "tzinfo", None)
            return [type(value), value.isoformat(), getattr(zone, "key", None)]
        case _ if isinstance(value, _SHOWN_IN_FULL):
            return [type(value), str(value)]
        case re.Pattern():
            return ["pattern", value.pattern, int(value.flags)]
        case MethodType():
            return ["method", value.__func__, value.__self__]
        case functools.partial() | functools.partialmethod():
            return ["partial", value.func, value.args, value.keywords]
        case staticmethod() | classmethod():
            return [type(value), value.__func__]
        case property():
            return [type(value), value.fget, value.fset, value.fdel]
        case functools.cached_property():
            return [type(value), value.func]
        case functools.singledispatchmethod():
            return [type(value), value.dispatcher]
        case MappingView():
            return ["view", list(cast(Iterable[Any], value))]
        case CodeType():
            return ["code", source_code.bytecode(value)]
    for describe in (_annotation, _adapter, _unordered, _array):
        if contents := describe(value):
            return contents
    return None


def _adapter(value: Any) -> list[Any] | None:
    """Return the parts of pydantic's `TypeAdapter`, whose own schema holds addresses in memory."""
    adapters = sys.modules.get("pydantic.type_adapter")
    if adapters and isinstance(value, adapters.TypeAdapter):
        return [type(value), evaluated(value._type, value._module_name), value._config]
    return None


def _annotation(value: Any) -> list[Any] | None:
    """Return the parts of a type annotation such as `list[int]`, or None for another value."""
    if origin := typing.get_origin(value):
        union = origin in (typing.Union, UnionType)
        name = "Annotated" if origin is typing.Annotated else origin
        return ["union" if union else name, typing.get_args(value)]
    if isinstance(value, typing.ForwardRef):
        return ["reference", value.__forward_arg__]
    if type(value).__module__ in ("typing", "typing_extensions"):  # a TypeVar, NewType or alias
        meanings = (getattr(value, name, None) for name in _MEANINGS)
        meaning = next((each for each in meanings if each), None)
        return [str(value).rpartition(".")[2], meaning and evaluated(meaning, value.__module__)]
    return None


def _unordered(value: Any) -> list[Any] | None:
    """Return the members of jsonschema's maps and sets, which each process orders differently."""
    rpds = sys.modules.get("rpds")
    if rpds and isinstance(value, rpds.HashTrieMap):
        return ["map", sorted(value.items(), key=lambda pair: ascii(pair[0]))]
    if rpds and isinstance(value, rpds.HashTrieSet):
        return [set(value)]
    return None


def _array(value: Any) -> list[Any] | None:
    """Return the parts of an array or a table. A library that is not imported has no objects."""
    pandas = sys.modules.get("pandas")
    numpy = sys.modules.get("numpy")
    torch = sys.modules.get("torch")
    if pandas and isinstance(value, pandas.DataFrame):
        return ["table", value.columns, [column for _, column in value.items()], value.index]
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        names = [value.name, value.index] if isinstance(value, pandas.Series) else [*value.names]
        kind = [str(value.dtype), getattr(value.dtype, "categories", None)]
        return ["column", names, kind, value.to_numpy()]
    if torch and isinstance(value, torch.Tensor):
        return ["tensor", value.numpy(force=True)]
    if not numpy or not (
        type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)
    ):
        return None
    if fields := value.dtype.names:  # the gaps between the fields hold anything
        return ["records", {name: value[name] for name in fields}]
    if value.dtype.hasobject:
        return ["array", value.shape, value.ravel().tolist()]
    flat = numpy.ascontiguousarray(value).reshape(-1)
    return ["array", value.shape, value.dtype.str, memoryview(flat.view("uint8"))]


def saved_state(value: Any) -> list[Any]:
    """Return what pickling the object would save. This raises for a lock, a socket and the like."""
    if dataclasses.is_dataclass(value):
        return [{field.name: getattr(value, field.name) for field in dataclasses.fields(value)}]
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
        raise TypeError("only some Python versions can save an iterator")
    # The objects of monty, such as pymatgen's, save themselves through `as_dict`.
    is_msonable = hasattr(type(value), "as_dict") and hasattr(type(value), "from_dict")
    saved = (None, (), value.as_dict()) if is_msonable else value.__reduce_ex__(4)
    if isinstance(saved, str):
        return [saved]
    parts = [list(part) if isinstance(part, Iterator) else part for part in saved]
    return [_repeatable(part) if type(part) is dict else part for part in parts]


def _repeatable(state: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out the library's version, and any note of where another attribute lies in memory."""
    addresses = set(map(id, state.values()))
    return {
        name: value
        for name, value in state.items()
        if name not in _VERSION_FIELDS and not (type(value) is int and value in addresses)
    }
