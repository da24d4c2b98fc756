"""Copies of users' values, so that what one attempt changes no other attempt sees."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from datetime import datetime
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any
from uuid import UUID

import cloudpickle
from bson import Int64, ObjectId

from prefect_builders.stores import is_store

_NOT_DATA = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, io.TextIOWrapper)
_IMMUTABLE_TYPES = frozenset(
    [str, int, float, bool, bytes, NoneType, datetime, Int64, ObjectId, UUID]
)


def deep_copy(value: Any) -> Any:
    """Return a copy that shares only stores and code with the original, or else raise.

    With `copy.deepcopy`, two DataFrames would share the lists in their cells, and what is written
    to the copy of a `MemoryStore` would be lost.
    """
    file = io.BytesIO()
    shared: list[Any] = []
    _SharingPickler(file, shared).dump(value)
    file.seek(0)
    return _SharingUnpickler(file, shared).load()


def copy_where_possible(value: Any) -> Any:
    """Return a deep copy in which any part that cannot be copied, like a connection, is shared."""
    try:
        return deep_copy(value)
    except Exception:  # noqa: BLE001 - each class refuses in its own way
        if type(value) is dict:
            return {key: copy_where_possible(item) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(map(copy_where_possible, value))
        return value


def copy_result(value: Any) -> Any:
    """Copy what a function has yielded or returned, as it may go on to change that very object.

    An iterator, at any depth, is read into a list. For plain data this is several times quicker
    than `copy_where_possible`.
    """
    kind = type(value)
    if kind is dict:
        return {
            name: each if type(each) in _IMMUTABLE_TYPES else copy_result(each)
            for name, each in value.items()
        }
    if kind is list or kind is tuple:
        return kind(
            [each if type(each) in _IMMUTABLE_TYPES else copy_result(each) for each in value]
        )
    if kind in _IMMUTABLE_TYPES or isinstance(value, BaseException):
        return value
    if isinstance(value, Iterator):
        return [copy_result(each) for each in value]
    return copy_where_possible(value)


class _SharedValue:
    """In a pickle, `_SharedValue(n)` stands for the nth of the values that are not copied."""


class _SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self.shared = shared

    def reducer_override(self, value: Any) -> Any:
        is_sentinel = type(value) is object
        is_shared = is_sentinel or isinstance(value, _NOT_DATA) or is_store(value)
        if value is _SharedValue or not is_shared:
            return NotImplemented
        self.shared.append(value)
        return _SharedValue, (len(self.shared) - 1,)


class _SharingUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self.shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.shared.__getitem__ if found is _SharedValue else found
