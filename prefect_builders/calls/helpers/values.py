"""A helper's arguments and results as JSON, from which a result comes back with the same types.

Text, numbers, booleans and None stand for themselves. Any other value is a list that starts with
the name of its kind. Nothing is pickled, so reading the cache runs no code that the cache names.

For example, `(1, {"a": None})` becomes `["tuple", 1, ["dict", ["a", null]]]`.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import sys
from collections.abc import Callable, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PosixPath
from typing import Any
from uuid import UUID

from prefect_builders.stores.documents.encoding import from_bson, to_bson

_PLAIN = {type(None), bool, int, float, str}
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_TEXT_TYPES = (datetime, date, time, Decimal, UUID, PosixPath)
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "Decimal": Decimal,
    "UUID": UUID,
    "PosixPath": Path,
}


class NotData(Exception):
    """A value cannot be encoded or restored. The message is the name of its type."""


def encode_result(result: Any) -> bytes:
    return _as_json(_ResultEncoder().encode(result))


def encode_argument(value: Any, untracked: Set[str], is_users: Callable[[type], bool]) -> bytes:
    """Encode an argument. It is never restored, so it may be any object of a user's class."""
    return _as_json(_ArgumentEncoder(untracked, is_users).encode(value))


def decode_result(data: bytes, scope: Mapping[str, Any]) -> Any:
    """Restore a result. Its classes are looked for in `scope`, and then in their own modules."""
    return _decode(json.loads(data), scope)


def _as_json(tree: Any) -> bytes:
    return json.dumps(tree, separators=(",", ":"), ensure_ascii=False).encode(
        errors="surrogatepass"
    )


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _ResultEncoder:
    """Turns a result into plain lists."""

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in (list, tuple):
            return [kind.__name__, *map(self.encode, value)]
        if kind in (set, frozenset):
            return [kind.__name__, *sorted(map(self.encode, value), key=_as_json)]
        if kind is dict:
            return ["dict", *([self.encode(key), self.encode(value[key])] for key in value)]
        if kind is bytes:
            return ["bytes", _as_text(value)]
        if kind in _TEXT_TYPES:
            return [kind.__name__, str(value)]
        if kind is timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if kind.__module__.startswith("bson.") and not isinstance(value, Mapping):
            return ["bson", _as_text(to_bson({"value": value}))]
        if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
            return self._array(value)
        return ["object", self._module(kind), kind.__qualname__, self.encode(self._state(value))]

    def _module(self, kind: type) -> str:
        return kind.__module__

    def _array(self, array: Any) -> list[Any]:
        if array.dtype.hasobject or array.dtype.names:
            raise NotData("NumPy array of objects or records")
        return ["array", array.dtype.str, list(array.shape), _as_text(array.tobytes())]

    def _state(self, value: Any) -> Any:
        """Return the content of an enum, a named tuple, a pydantic model or a dataclass."""
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return list(value)
        if _is_model(value):
            return value.__getstate__()
        if dataclasses.is_dataclass(type(value)):
            return _attributes_of(value)
        raise NotData(type(value).__name__)


class _ArgumentEncoder(_ResultEncoder):
    """Turns an argument into plain lists, without the attributes that are untracked."""

    def __init__(self, untracked: Set[str], is_users: Callable[[type], bool]) -> None:
        self._untracked = untracked
        self._is_users = is_users

    def _module(self, kind: type) -> str:
        """Return the module of a library's class, or "" for one of the user's.

        The name of a user's module depends on how the file is run, so it does not count.
        """
        return "" if self._is_users(kind) else kind.__module__

    def _state(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Mapping):
            return dict(value)
        is_made_of_attributes = all(map(self._is_plain_base, kind.__mro__))
        if is_made_of_attributes and kind is not object:
            attributes = _attributes_of(value)
            return {name: attributes[name] for name in attributes if name not in self._untracked}
        return super()._state(value)

    def _is_plain_base(self, base: type) -> bool:
        return base is object or base.__module__ in ("abc", "typing") or self._is_users(base)


def _is_model(value: object) -> bool:
    """Recognise a pydantic model without importing pydantic, which would slow a worker's start."""
    return hasattr(type(value), "__pydantic_fields_set__")


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, whether they are in its `__dict__` or in slots."""
    state: Any = object.__getstate__(value)
    attributes: dict[str, Any] = {}
    for part in state if isinstance(state, tuple) else [state]:
        attributes |= part or {}
    return attributes


def _decode(tree: Any, scope: Mapping[str, Any]) -> Any:
    if type(tree) is not list:
        return tree
    kind, *parts = tree
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_decode(part, scope) for part in parts)
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](parts[0])
    if kind == "dict":
        return {_decode(key, scope): _decode(value, scope) for key, value in parts}
    if kind == "bytes":
        return base64.b64decode(parts[0])
    if kind == "timedelta":
        return timedelta(*parts)
    if kind == "bson":
        return from_bson(base64.b64decode(parts[0]))["value"]
    if kind == "array":
        import numpy

        dtype, shape, data = parts
        array = numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
        return array[()]  # This gives a scalar if there is no dimension.
    module, name, state = parts
    return _restore(_class_named(module, name, scope), _decode(state, scope))


def _class_named(module: str, name: str, scope: Mapping[str, Any]) -> type:
    """Find a class without importing anything.

    A worker has a script's classes only in `scope`, and the script may have had another name.
    """
    in_module: Any = sys.modules.get(module)
    for step in [name] if "[" in name else name.split("."):  # A generic model has brackets.
        in_module = getattr(in_module, step, None)
    classes = [each for each in [*scope.values(), in_module] if isinstance(each, type)]
    named = [kind for kind in classes if kind.__qualname__ == name]
    if not named:
        raise NotData(name)
    return next((kind for kind in named if kind.__module__ == module), named[0])


def _restore(kind: Any, state: Any) -> Any:
    """Make an object of this class from the content that `_ResultEncoder._state` gave."""
    if issubclass(kind, Enum):
        return kind(state)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, state)
    restored: Any = object.__new__(kind)
    if _is_model(restored):
        restored.__setstate__(state)
    elif dataclasses.is_dataclass(kind):
        for name, value in state.items():
            object.__setattr__(restored, name, value)
    else:
        raise NotData(kind.__name__)
    return restored
