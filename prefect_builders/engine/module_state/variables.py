"""One variable that may have changed since its import: as it travels, and as it is put in place."""

from __future__ import annotations

import importlib
import inspect
import io
import pickle
import re
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.origins import place_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.steps import StepRecorder
from prefect_builders.stores import as_store


class Variable(NamedTuple):
    """A variable of a module, or an attribute of a class or function at `path` in it.

    Attributes
    ----------
    data : bytes, optional
        The value, if it can be copied. Other variables' objects are in it by their names.
    is_assigned : bool
        Whether it may hold another object now, and not the same one with other contents.
    is_needed : bool
        Whether a worker that cannot be given the value must stop.
    """

    module: str
    path: tuple[str, ...]
    name: str
    signature: str
    data: bytes | None
    is_assigned: bool
    is_needed: bool

    def __str__(self) -> str:
        return ".".join([self.module, *self.path, self.name])

    def restore(self, reader: StepRecorder) -> bool:
        """Give it the value that it has in the run's process. False if that fails and matters."""
        if (holder := holder_at(self.module, self.path)) is None:
            return True  # its code was copied, with its values
        own = Slot(holder, self.name, MISSING).now()
        if signature_of(own, reader) == self.signature:
            return True
        with suppress(Exception):  # unpickling may raise anything
            if self.data and (value := _Unpickler(io.BytesIO(self.data)).load()) is not own.value:
                if self.is_assigned or not _refill(own.value, value):
                    owner = holder if self.path else sys.modules[self.module]
                    setattr(owner, self.name, value)
                return True
        return not self.is_needed


def holder_at(module: str, path: tuple[str, ...]) -> Any:
    found: Any = sys.modules.get(module)
    for name in path:
        found = getattr(found, name, None)
    return vars(found) if isinstance(found, ModuleType) else found


def signature_of(slot: Slot, reader: StepRecorder, deep: bool = True) -> str:
    """A value's digest, with what a fingerprint leaves out of that. It is never stored."""
    reading, value = reader.read(slot), slot.value
    parts = [reading.digest, *(as_store(store).identity for store in reading.stores)]
    if not reading.complete:  # a client's text says which database it is for
        parts.append(re.sub(r"0x\w+", "", repr(value)))
    if hasattr(type(value), "get_secret_value"):
        parts.append(repr(value.get_secret_value()))
    if hasattr(type(value), "cache_info"):
        parts.append(str(value.cache_info().currsize))
    for node in reading.code:
        parts += [place_of(node).name, getattr(node, "__qualname__", "")]
        if isinstance(node, FunctionType):
            parts.append(str(node.__code__.co_firstlineno))
            cells = (Slot(cell, "", MISSING).now() for cell in (deep and node.__closure__) or ())
            parts += [signature_of(cell, reader, deep=False) for cell in cells]
    return hashed(parts)


def _refill(own: Any, value: Any) -> bool:
    """In place if that is possible, since other objects may hold this one."""
    if type(own) is not type(value) or callable(own):
        return False
    if isinstance(own, list):
        own[:] = value
    elif isinstance(own, dict | set):
        own.clear()
        own.update(value)
    elif hasattr(own, "__dict__") and inspect.getattr_static(own, "__new__") is object.__new__:
        return _refill(vars(own), vars(value))
    else:
        return False
    return True


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, address: Any) -> Any:
        module, name = address
        return getattr(importlib.import_module(module), name)
