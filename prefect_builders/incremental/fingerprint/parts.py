"""A digest of everything in a builder that decides its results.

The digest is stored in every target document, so a change to these rules rebuilds every
collection of every user. `tests/unit/test_fingerprint.py` pins it.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import inspect
import logging
import pickle
import re
import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code, syntax
from prefect_builders.incremental.fingerprint.parameters import is_operational, parameters
from prefect_builders.stores import is_store
from prefect_builders.stores.secrets import conceal

_SCALARS = (type(None), int, float, complex, str, bytes, date, time, timedelta, Decimal, PurePath)
_NOT_SETTINGS = {"version", "name", "idempotent", "_abc_impl", "_is_protocol"}


def digest(value: Any, length: int = 12) -> str:
    """A short digest that is the same for equal values in any process on any machine."""
    return hashlib.sha256(ascii(_describe(value, ())).encode()).hexdigest()[:length]


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """What decides a builder's results. `dataclasses.asdict` gives a document to store."""

    digest: str
    parts: Mapping[str, str]
    """A digest of each part, by a readable name such as "parameter factor"."""
    libraries: Mapping[str, str]
    """The version of each library that the code uses. Only tracked ones are among the parts."""


def fingerprint(builder: Any, settings: Mapping[str, Any]) -> Fingerprint:
    """Digest the builder's parameters, its template's `settings`, and its version or its code."""
    undone = vars(builder).get("_changed_by_runs", {})
    values = {name: undone.get((name, now), now) for name, now in _digests(builder).items()}
    parts = {f"parameter {name}": value for name, value in values.items()}
    parts |= {f"setting {name}": digest(value) for name, value in settings.items()}
    if builder.version is None:
        code = _class(type(builder), ())
        return Fingerprint(digest([values, settings, code]), parts | {"code": digest(code)}, {})
    parts["version"] = digest(builder.version)
    return Fingerprint(digest([values, settings, builder.version]), parts, {})


@contextmanager
def discounting_changes(builder: Any) -> Iterator[None]:
    """What a run does to a parameter, such as filling a cache, is no change of the builder."""
    before, undone = _digests(builder), vars(builder).setdefault("_changed_by_runs", {})
    try:
        yield
    finally:
        for name, after in _digests(builder).items():
            if (old := before.get(name, after)) != after:
                undone[name, after] = undone.get((name, old), old)


def _digests(builder: Any) -> dict[str, str]:
    """Of each parameter, and of each class attribute or the value that the instance gave it."""
    kind, values = type(builder), parameters(builder)
    scratch = _changed_by_methods(kind)
    for name in {name for base in source_code.users_classes(kind) for name in vars(base)}:
        default = inspect.getattr_static(kind, name)
        if not (name.startswith("__") or name in scratch or hasattr(default, "__get__")):
            values[name] = vars(builder).get(name, default)
    return {
        name: digest(value)
        for name, value in values.items()
        if not (is_operational(name, value) or name in _NOT_SETTINGS)
        and (builder.version is None or not _is_code(value))
    }


def _is_code(value: Any) -> bool:
    several = isinstance(value, list | tuple) and bool(value)
    return all(map(_is_code, value)) if several else isinstance(value, FunctionType)


def _changed_by_methods(kind: type) -> set[str]:
    functions = (function for name, function in source_code.methods(kind) if name != "__init__")
    return {
        name for f in functions for name in source_code.names_changed_in_place(f, ast.Attribute)
    }


def _describe(value: Any, parents: tuple[int, ...]) -> Any:
    """The value as nested lists of text."""
    if isinstance(value, Enum):
        return [value.name, _describe(value.value, parents)]
    if isinstance(value, _SCALARS):
        value = conceal(value)  # the password in a URI
        return [isinstance(value, str), f"{value!r}" if isinstance(value, bytes) else f"{value}"]
    if id(value) in parents:
        return "itself"
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {"map": sorted((_describe(pair, parents) for pair in value.items()), key=ascii)}
    if isinstance(value, Set):
        return {"set": sorted((_describe(member, parents) for member in value), key=ascii)}
    if isinstance(value, list | tuple):
        return [_describe(member, parents) for member in value]
    if isinstance(value, FunctionType | type) and not _is_standard(value):
        return _class(value, parents) if isinstance(value, type) else _function(value, parents)
    return _describe(_contents(value), parents)


def _is_standard(value: Any) -> bool:
    """Python's own code differs between its versions, so it counts by name."""
    return str(value.__module__).partition(".")[0] in sys.stdlib_module_names - {"test", "__main__"}


def _contents(value: Any) -> Any:
    """What tells an object from another of its class."""
    kind = type(value)
    if is_store(value) or isinstance(value, logging.Logger) or hasattr(kind, "get_secret_value"):
        return "a connection"
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if hasattr(kind, "update_targets"):  # a builder, one of whose methods is a parameter
        return [kind, {n: v for n, v in parameters(value).items() if not is_operational(n, v)}]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, re.Pattern):
        return [value.pattern, int(value.flags)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if function := source_code.function_behind(value):
        return function.__qualname__ if _is_standard(function) else function
    if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return value.__name__
    if hasattr(kind, "tolist") and not hasattr(kind, "to_dict"):  # NumPy
        return value.tolist()
    for export in ("to_dict", "as_dict"):  # pandas, monty
        if hasattr(kind, export):
            return {k: v for k, v in getattr(value, export)().items() if k != "@version"}
    if dataclasses.is_dataclass(value):
        state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        state = _state(value)
    if call := source_code.function_behind(kind.__call__ if callable(value) else None):
        scratch = source_code.names_changed_in_place(call, ast.Attribute)
        return [kind, {name: v for name, v in state.items() if name not in scratch}]
    return [kind.__name__, state]


def _state(value: Any) -> dict[str, Any]:
    try:
        pickle.dumps(getattr(value, "__dict__", value))
    except TypeError:  # it has a client, a lock or an open file: how to reach data, not data
        public = {n: v for n, v in getattr(value, "__dict__", {}).items() if n[0] != "_"}
        plain = (*_SCALARS, list, tuple, dict, set)
        return {n: v for n, v in public.items() if isinstance(v, plain) or hasattr(v, "tolist")}
    except (pickle.PicklingError, AttributeError):  # local code, which is described all the same
        pass
    if getattr(value, "__dict__", None):
        return dict(vars(value))
    _, arguments, *rest = value.__reduce_ex__(2)
    return {
        "arguments": arguments,
        "rest": [list(p) if isinstance(p, Iterator) else p for p in rest],
    }


def _class(kind: type, parents: tuple[int, ...]) -> Any:
    if hasattr(kind, "model_fields"):  # pydantic keeps the fields out of the class's namespace
        return [syntax.of_class(kind), list(kind.model_fields)]
    scratch = _changed_by_methods(kind) | _NOT_SETTINGS
    parts = []
    for base in source_code.users_classes(kind):
        for name, member in sorted(vars(base).items()):
            if function := source_code.function_behind(member):
                parts.append([name, _function(function, (*parents, id(kind)))])
            elif not (name.startswith("__") or name in scratch or is_operational(name, member)):
                parts.append([name, _describe(member, parents)])
    return parts


def _function(function: FunctionType, parents: tuple[int, ...]) -> Any:
    """Its code, the values that it closes over, and what it uses from its own file."""
    function = source_code.function_behind(function) or function
    code = function.__code__
    bound = source_code.closed_over(function)
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (defaults | (function.__kwdefaults__ or {})).items():
        if not (function.__name__ == "__init__" and is_operational(name, value)):
            bound[name] = value
    if source_code.definitions(function):
        body, elsewhere = syntax.of_function(function)
    else:  # typed at a prompt, so there is only bytecode
        constants = [c for c in code.co_consts if c is None or c != function.__doc__]
        body, elsewhere = _describe([code.co_code, constants, code.co_names], parents), {}
    scratch = source_code.names_changed_in_place(function, ast.Name)
    values = {name: value for name, value in (bound | elsewhere).items() if name not in scratch}
    return [body, _describe(values, parents)]
