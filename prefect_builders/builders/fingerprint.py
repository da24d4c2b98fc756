"""A digest of everything in a builder that decides its results.

The digest is stored in every target document, so a change to these rules rebuilds every
collection of every user. `tests/unit/test_fingerprint.py` pins it.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import logging
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from prefect_builders.builders import source_code
from prefect_builders.builders.parameters import is_operational, parameters
from prefect_builders.stores.foreign import is_store

_SCALARS = (type(None), int, float, complex, str, bytes, date, time, timedelta, Decimal, PurePath)
_NOT_CODE = {"ctx", "annotation", "returns", "type_comment", "type_params", "kind", "simple"}
_NOT_SETTINGS = {"version", "name", "idempotent", "_abc_impl", "_is_protocol"}


def digest(value: Any, length: int = 12) -> str:
    """A short digest that is the same for equal values in any process on any machine."""
    return hashlib.sha256(ascii(_describe(value, ())).encode()).hexdigest()[:length]


def fingerprint(builder: Any, settings: Mapping[str, Any]) -> str:
    """Digest the builder's parameters, its template's `settings`, and its version or its code."""
    kind = type(builder)
    scratch = _changed_by_methods(kind)
    values = {name: v for name, v in parameters(builder).items() if not is_operational(name, v)}
    # What the builder itself fills as it runs, such as a cache, counts as it was at first.
    first_seen = vars(builder).setdefault("_first_digests", {})
    for name in scratch & set(values):
        values[name] = first_seen.setdefault((name, id(values[name])), digest(values[name]))
    if builder.version is None:
        return digest([values, settings, _class(kind, ())])
    values = {name: v for name, v in values.items() if not _is_code(v)}
    return digest([values, settings, builder.name, builder.version])


def _is_code(value: Any) -> bool:
    several = isinstance(value, list | tuple) and bool(value)
    return all(map(_is_code, value)) if several else isinstance(value, FunctionType)


def _changed_by_methods(kind: type) -> set[str]:
    functions = (function for name, function in source_code.methods(kind) if name != "__init__")
    return {name for f in functions for name in source_code.names_changed_in_place(f)}


def _describe(value: Any, parents: tuple[int, ...]) -> Any:
    """The value as nested lists of text."""
    if isinstance(value, Enum):
        return [value.name, _describe(value.value, parents)]
    if isinstance(value, _SCALARS):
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
        scratch = source_code.names_changed_in_place(call)
        return [kind, {name: v for name, v in state.items() if name not in scratch}]
    return [kind.__name__, state]


def _state(value: Any) -> dict[str, Any]:
    try:
        pickle.dumps(getattr(value, "__dict__", value))
    except TypeError:  # a client, a lock or an open file: how to reach data, not data
        return {}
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
    code, nodes = function.__code__, source_code.definitions(function)
    if not nodes:  # typed at a prompt, so there is only bytecode
        constants = [c for c in code.co_consts if c is None or c != function.__doc__]
        body: Any = _describe([code.co_code, constants, code.co_names], parents)
    else:
        body = [_tree(node.body) for node in nodes]
        body += [_tree(statement) for statement in _used_from_file(function, nodes)]
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    bound = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    if function.__name__ != "__init__":  # whose defaults count as parameters
        positional = reversed(code.co_varnames[: code.co_argcount])
        bound |= dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        bound |= function.__kwdefaults__ or {}
    scratch = source_code.names_changed_in_place(function)
    return [body, _describe({k: v for k, v in bound.items() if k not in scratch}, parents)]


def _used_from_file(function: FunctionType, nodes: Iterable[ast.AST]) -> list[ast.stmt]:
    """The file's top-level statements that define what the function uses, directly or not."""
    defining: dict[str, list[ast.stmt]] = {}
    for statement in source_code.module_of(function).body:
        for name in _defined_by(statement):
            defining.setdefault(name, []).append(statement)
    used: dict[str, list[ast.stmt]] = {}
    waiting = list(nodes)
    while waiting:
        for name in _free_names(waiting.pop()) & set(defining) - set(used):
            value = function.__globals__.get(name)
            if not (is_operational(name.lower(), value) or hasattr(value, "update_targets")):
                used[name] = defining[name]
                waiting += used[name]
    return [statement for name in sorted(used) for statement in used[name]]


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
        return set()
    changed = source_code.changed_in_place(statement)
    return _names(statement, ast.Store) | {n.id for n in changed if isinstance(n, ast.Name)}


def _free_names(tree: ast.AST) -> set[str]:
    if not isinstance(tree, source_code.Definition):
        return _names(tree, ast.Load)
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    body = tree.body if isinstance(tree.body, list) else [tree.body]
    loaded = {name for part in [*body, *tree.args.defaults] for name in _names(part, ast.Load)}
    return loaded - arguments - _names(tree, ast.Store)


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _tree(node: Any) -> Any:
    """The node without docstrings, annotations, layout, stores and operational settings."""
    match node:
        case list():
            return [part for part in map(_tree, node) if part is not None]
        case ast.Expr(ast.Constant()) | ast.Pass():
            return None
        case ast.keyword(str(name)) | ast.Assign([ast.Attribute(ast.Name("self"), name)]) if (
            is_operational(name)
        ):
            return None
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name.endswith("Store"):
            return "a store"
        case ast.AnnAssign(target, _, value):
            return _tree(ast.Assign([target], value)) if value else None
        case ast.JoinedStr(parts):  # some versions put empty strings between the fields
            return ["f", _tree([part for part in parts if getattr(part, "value", None) != ""])]
        case ast.Constant(value):
            return ascii(value)
        case ast.AST():
            fields = [(k, _tree(v)) for k, v in ast.iter_fields(node) if k not in _NOT_CODE]
            return [
                type(node).__name__,
                sorted(pair for pair in fields if pair[1] not in (None, [])),
            ]
    return node
