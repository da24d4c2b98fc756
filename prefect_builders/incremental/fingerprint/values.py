"""A digest of any value, with the user's code and the stores that it holds.

`ValueReader` turns a value into nested plain data, and digests that. It does not look into the
user's functions and classes. It lists them in the snapshot, and the walk visits them later.
"""

from __future__ import annotations

import hashlib
import logging
import marshal
import os
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Set
from dataclasses import MISSING, dataclass, is_dataclass, replace
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Annotated, Any, Union

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.classes import annotations_of
from prefect_builders.incremental.fingerprint.contents import known_contents, saved_state
from prefect_builders.incremental.fingerprint.origins import (
    Distribution,
    Origins,
    location_of,
    public_name,
)
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import is_builder_class
from prefect_builders.incremental.fingerprint.sqlalchemy_objects import declared_contents
from prefect_builders.incremental.fingerprint.syntax import is_secret_class, without_login
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.stores import is_store

MAX_OBJECTS = 2_000_000
"""The most objects that one value may have."""
_BYTES_PER_OBJECT = 1000  # So many bytes of an array take about as long to read as one object.
_MEMBERS_PER_OBJECT = 20  # So do so many members of a list of plain values.
_MANY_MEMBERS = 100  # A longer list is digested in another way, so this must never change.

_MAX_NAMES = 10_000  # a longer list of plain values is data, and too slow to search for names
_FLAT = {type(None), bool, int, float, str, bytes}
_MAPS = (dict, OrderedDict, defaultdict, Counter, MappingProxyType)
_PLAIN = (*_FLAT, PurePath, Enum, list, tuple, dict, set, frozenset)


@dataclass(frozen=True)
class ValueSnapshot:
    """A value as it was at one moment."""

    digest: str
    code: tuple[Any, ...] = ()
    """The user's functions, classes, modules and builders in it. The digest has their order."""
    stores: tuple[Any, ...] = ()
    complete: bool = True
    """False if it holds something that cannot be looked into, such as a connection."""
    texts: Set[str] = frozenset()
    """The strings in the value, at any depth. Code may use one as a name."""
    libraries: Set[Distribution] = frozenset()
    """The libraries whose objects the value holds. Objects inside a library's object add none."""


ABSENT = ValueSnapshot("absent")
TOO_LARGE = ValueSnapshot("too large")


class _TooLarge(BaseException):
    """Raised when a value has too many objects to read.

    It is not an `Exception`, since those mean that an object cannot be looked into.
    """


class ValueReader:
    """Takes a snapshot of one value.

    Parameters
    ----------
    folders : mapping
        The project's folders, from `origins.folders_of`. A path in one is digested as relative.
    untracked : set of str
        The attributes to leave out of any of the user's objects.
    left_out : mapping
        More fields to leave out, for each settings class.
    looks_into_clients : bool
        Whether to count the objects that a library's connection keeps in its public attributes.
    knows_sqlalchemy : bool
        False for a builder with a `version`, whose parameters must keep their stored digests.
    max_objects : int, optional
        A lower limit than `MAX_OBJECTS`.
    """

    def __init__(
        self,
        origins: Origins,
        folders: Mapping[str, str],
        untracked: Set[str],
        left_out: Mapping[type, Set[str]] = MappingProxyType({}),
        *,
        looks_into_clients: bool = True,
        knows_sqlalchemy: bool = True,
        max_objects: int | None = None,
    ) -> None:
        self._origins = origins
        self._folders = folders
        self._untracked = untracked
        self._left_out = left_out
        self._looks_into_clients = looks_into_clients
        self._knows_sqlalchemy = knows_sqlalchemy
        self._objects_left = max_objects or MAX_OBJECTS
        self._libraries: set[Distribution] = set()
        self._code: dict[int, tuple[int, Any]] = {}
        """The user's code in the value, each with its number, by its `id`."""
        self._stores: list[Any] = []
        self._texts: set[str] = set()
        self._done: dict[int, tuple[Any, str]] = {}
        """Each object with its digest, by its `id`. It is held so that no other gets that id."""
        self._constants: dict[type, dict[int, str]] = {}
        self._complete = True
        self._in_library = False
        """Whether the reader is inside the private state of a library's object."""
        self.attributes: set[str] = set()
        """The names of the attributes of the user's objects."""
        self.secrets: list[Any] = []
        """The secrets in the value, which its digest leaves out."""

    def read(self, value: Any) -> ValueSnapshot:
        """Return a snapshot of the value, or `TOO_LARGE`."""
        try:
            digest = hashed(self._describe(value))
        except (_TooLarge, RecursionError):
            return TOO_LARGE
        code = tuple(each for _, each in self._code.values())
        stores = tuple(self._stores)
        return ValueSnapshot(digest, code, stores, self._complete, self._texts, self._libraries)

    def _spend(self, objects: int) -> None:
        """Deduct from the number of objects that may still be read. Raise when none is left."""
        self._objects_left -= objects
        if self._objects_left < 0:
            raise _TooLarge

    def _describe(self, value: Any) -> Any:
        """Return plain data that stands for the value. This runs for every object, so is lean."""
        self._spend(1)
        kind = type(value)
        if kind is str:
            self._texts.add(value)
            return self._text(value)
        if value is None or kind in (bool, float, complex):
            return value
        if kind is int:
            return (hex(value),)  # Python refuses to print a very long one in decimals
        if id(value) not in self._done:
            # An object that contains itself finds this placeholder.
            self._done[id(value)] = value, f"cycle {len(self._done)}"
            self._done[id(value)] = value, hashed(self._look_into(value))
        return [self._done[id(value)][1]]

    def _text(self, text: str) -> Any:
        """Describe a string, leaving out any login in it.

        A path inside the project counts from its module, so that the project can move.
        """
        if text.startswith(os.sep):
            for folder, relative in self._folders.items():
                if f"{text}{os.sep}".startswith(f"{folder}{os.sep}"):
                    return relative, text.removeprefix(folder)
        return without_login(text)

    def _each(self, members: Any) -> Any:
        """Describe the members of a collection. Many plain values are digested in one step."""
        if len(members) > _MANY_MEMBERS and set(map(type, members)) <= _FLAT:
            self._spend(len(members) // _MEMBERS_PER_OBJECT)
            if len(members) <= _MAX_NAMES:
                self._texts.update(each for each in members if type(each) is str)
            # Version 2 of the format is fixed, and does not record which members are one object.
            return hashlib.sha256(marshal.dumps(list(members), 2)).hexdigest()
        return [self._describe(member) for member in list(members)]

    def _look_into(self, value: Any) -> Any:
        """Describe any value that is not a number, a string or None."""
        kind = type(value)
        if kind in (list, tuple, deque):
            return [kind.__name__, self._each(value), getattr(value, "maxlen", None)]
        if value is sys.modules:  # what the code takes from it is in `ComputedNames`
            return "the loaded modules"
        if kind in _MAPS:  # the order counts: a function may take the first rule that matches
            default = self._describe(getattr(value, "default_factory", None))
            return [kind.__name__, self._each(value.keys()), self._each(value.values()), default]
        if kind in (set, frozenset):
            return ["set", self._each(sorted(value, key=_order))]
        if kind in (bytes, bytearray, memoryview):
            self._spend(len(value) // _BYTES_PER_OBJECT)
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, PurePath):
            return ["path", self._text(str(value))]
        if is_store(value):
            self._stores.append(value)
            return "a store"
        if is_secret_class(kind) or isinstance(value, logging.Logger | logging.LoggerAdapter):
            if is_secret_class(kind):
                self.secrets.append(value)
            return "a secret or a logger"
        if self._is_users_code(value):
            number, _ = self._code.setdefault(id(value), (len(self._code), value))
            return ["code", number]
        if not self._in_library:
            self._note_library(value)
        if isinstance(value, ModuleType):
            return ["module", value.__name__]
        # The last two are classes in some versions of Python.
        if isinstance(value, type) or value is Annotated or value is Union:
            return public_name(value)
        if kind is Lookup and value.query:  # it shows in the answers, which are compared
            return self._object(replace(value, query=None))
        return self._object(value)

    def _note_library(self, value: Any) -> None:
        """Note the library that the value comes from, so that the library's version counts."""
        is_code = isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type)
        if library := self._origins.library_of(location_of(value if is_code else type(value))):
            self._libraries.add(library)

    def _is_users_code(self, value: Any) -> bool:
        """Say whether the value is a builder, or a function, class or module of the user's."""
        if isinstance(value, FunctionType | ModuleType):
            return self._origins.is_users(location_of(value))
        if isinstance(value, type):
            return self._origins.is_users_class(value)
        return is_builder_class(type(value))

    def _object(self, value: Any) -> Any:
        """Describe an object by its contents, or by its attributes if it cannot be pickled.

        A connection has counters and clocks deep inside. So of a library's object that cannot be
        pickled, only the public attributes count, and those that hold something of the user's.
        """
        is_users = self._origins.is_users_class(type(value))
        if self._in_library and not is_users:
            return self._each(self._contents(value))
        if (whole := self._attempt(lambda: self._each(self._contents(value)))) is not None:
            return whole
        kept = {}
        for name, each in self._tracked(getattr(value, "__dict__", {})).items():
            is_setting = name[0] != "_" and isinstance(each, _PLAIN)
            if not (is_users or is_setting or is_store(each) or self._looks_into_clients):
                continue
            if is_users or is_setting or self._is_users(each):
                kept[name] = self._attempt(partial(self._describe, each))
            elif name[0] != "_":
                kept[name] = self._attempt(partial(self._describe, each), in_library=True)
        kind = type(value)  # Python renames its own classes of this sort
        return ["opaque" if location_of(kind).is_standard else self._describe(kind), kept]

    def _attempt(self, describe: Callable[[], Any], in_library: bool = False) -> Any:
        """Return the description, or None if it meets a lock, a socket or the like."""
        was_in_library = self._in_library
        objects_before = len(self._done)
        code_before = len(self._code)
        self._in_library = in_library
        try:
            return describe()
        except RecursionError:
            raise
        except Exception:  # noqa: BLE001 - pickling may raise anything
            while len(self._done) > objects_before:
                self._done.popitem()
            while len(self._code) > code_before:
                self._code.popitem()
            self._complete = False
            return None
        finally:
            self._in_library = was_in_library

    def _is_users(self, value: Any) -> bool:
        """Say whether the value is the user's code, an instance of such code, or a store."""
        return self._is_users_code(value) or self._is_users_code(type(value)) or is_store(value)

    def _contents(self, value: Any) -> list[Any]:
        """Return the values that make up an object, by the first rule that knows its kind."""
        kind = type(value)
        is_users = self._origins.is_users_class(kind)
        if value is MISSING:  # Since Python 3.15, its type does not say whose constant it is.
            return ["dataclasses", "MISSING"]
        if not is_users and not isinstance(value, Enum) and (name := self._constant(value)):
            return [location_of(kind).package, name.strip("_")]
        if kind is Lookup:
            return [kind, value.arguments()]
        if (known := known_contents(value)) is not None:
            return known
        if self._knows_sqlalchemy and (declared := declared_contents(value)):
            return declared
        if is_users and all(map(self._is_transparent, kind.__mro__)):
            state: Any = object.__getstate__(value)
            parts = state if isinstance(state, tuple) else [state]
            return [kind, *(self._tracked(part or {}) for part in parts)]
        if fields := self._without_left_out_fields(value, is_users):
            return [kind, *fields]
        if not is_users and callable(value) and (called := self._callable(value)):
            return called
        is_record = is_dataclass(value) or isinstance(value, (*_PLAIN, Namespace, SimpleNamespace))
        self._in_library |= not (is_users or is_record)
        return [kind, *saved_state(value)]

    def _without_left_out_fields(self, value: Any, is_users: bool) -> list[Any] | None:
        """Return the state of a pydantic model or a namespace, if one of its fields is left out."""
        is_model = is_users and hasattr(type(value), "__pydantic_fields_set__")
        if not (is_model or isinstance(value, Namespace | SimpleNamespace)):
            return None
        fields = dict(vars(value))
        if is_model:
            fields |= value.__pydantic_extra__ or {}
            fields |= value.__pydantic_private__ or {}
        self.attributes.update(fields)
        left_out = {*self._untracked, *self._left_out.get(type(value), ())}
        if not left_out & fields.keys():
            return None
        given = value.__pydantic_fields_set__ - left_out if is_model else None
        return [{name: each for name, each in fields.items() if name not in left_out}, given]

    def _is_transparent(self, base: type) -> bool:
        """Say whether all that this base adds to an object is in the object's attributes."""
        empty = base is object or base.__module__ in ("abc", "typing", "collections.abc")
        compiled = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        return empty or (self._origins.is_users_class(base) and not compiled)

    def _tracked(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the attributes that are not `untracked`, sorted, and note all their names."""
        self.attributes.update(attributes)
        names = [name for name in sorted(attributes) if name not in self._untracked]
        return {name: attributes[name] for name in names}

    def _constant(self, value: Any) -> str | None:
        """Return the name under which a library itself keeps the object, such as `os.environ`."""
        kind = type(value)
        if kind not in self._constants:
            names = dict(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
            found = {id(held): name for name, held in names.items() if type(held) is kind}
            self._constants[kind] = {} if kind.__module__ == "builtins" else found
        return self._constants[kind].get(id(value))

    def _callable(self, value: Any) -> list[Any] | None:
        """Return a library's function by its name, with whatever it was given to wrap."""
        location = location_of(value if isinstance(value, FunctionType) else type(value))
        wrapped = getattr(value, "__wrapped__", None)
        if location.is_standard and wrapped:  # what such a decorator adds differs between versions
            return [wrapped, dict(getattr(value, "registry", {}))]
        if wrapped and self._is_users(source_code.function_behind(value)):
            kept = getattr(value, "__dict__", {}).items()
            options = {name: each for name, each in kept if type(each) in (bool, int, float)}
            options |= _closure(value, _PLAIN)
            return [location.package, wrapped, annotations_of(wrapped), options]
        if isinstance(value, FunctionType):
            made = "<locals>" in value.__qualname__ and not location.is_standard
            return [public_name(value), _closure(value, (object,)) if made else None]
        owner = getattr(value, "__self__", None)
        if not isinstance(getattr(value, "__name__", None), str) or (
            owner is None and getattr(value, "__dict__", None) and not wrapped
        ):
            return None
        if owner is None or isinstance(owner, ModuleType):
            return [public_name(value)]
        return [value.__name__, owner]


def _closure(value: Any, kinds: tuple[type, ...]) -> dict[str, Any]:
    """Return the variables in a function's closure whose values are of these kinds."""
    found = source_code.closed_over(value) if isinstance(value, FunctionType) else {}
    return {name: each for name, each in found.items() if isinstance(each, kinds)}


def _order(member: Any) -> str:
    """Return a key to sort a set by, which holds no address in memory."""
    if isinstance(member, tuple | frozenset):
        keys = map(_order, member)
        return ascii(sorted(keys) if isinstance(member, frozenset) else list(keys))
    kind: Any = type(member)
    if kind.__repr__ is object.__repr__:
        state = getattr(member, "__dict__", {})
        return ascii([kind.__name__, [v for v in state.values() if type(v) in _FLAT]])
    return ascii(member).partition(" at 0x")[0] if callable(member) else ascii(member)
