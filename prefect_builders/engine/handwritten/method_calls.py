"""Finding certain calls in the source code of a builder's methods, without running them.

`reaches_inherited` says whether an override calls the library's method, as with
`super().get_items()`. A template is incremental only if its `get_items` does.

`clears_targets` and `removal_in` look for calls that remove documents. A builder that empties its
target in `get_items` cannot run in chunks, since each chunk would empty it again.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from prefect_builders.engine.adapter import LIBRARIES
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.stores import is_store

_REMOVING = {"remove_docs", "delete_many", "drop", "drop_collection", "drop_database"}
_COLLECTION_DROP_KEYWORDS = {"session", "comment", "encrypted_fields"}


def reaches_inherited(builder: object, method: str) -> bool:
    """Say whether a call of the method arrives at its base class's, through any overrides."""
    return method not in vars(builder) and _arrives(builder, method, type(builder).__mro__)


def _arrives(builder: object, method: str, classes: tuple[type, ...]) -> bool:
    """Say whether a call reaches a library's method when Python searches these classes."""
    owner = next((each for each in classes if method in vars(each)), None)
    if owner is None or owner.__module__.partition(".")[0] in LIBRARIES:
        return owner is not None
    order = type(builder).__mro__
    later_classes = order[order.index(owner) + 1 :]
    for function in _with_helpers(owner, method):
        for receiver in _receivers(function, method):
            if isinstance(receiver, ast.Call):
                searched_next = later_classes if getattr(receiver.func, "id", "") == "super" else ()
            else:
                base = _value(receiver, function, builder)
                searched_next = base.__mro__ if any(base is each for each in later_classes) else ()
            if _arrives(builder, method, searched_next):
                return True
    return False


def _with_helpers(owner: type, method: str) -> Iterator[FunctionType]:
    """Yield the class's own method, and the other methods that it uses."""
    inherited = {
        function
        for base in owner.__mro__[1:]
        for name, function in source_code.methods(base)
        if name == method
    }
    return (each for _, each in attribute_use.reachable(owner, (method,)) if each not in inherited)


def _receivers(function: FunctionType, method: str) -> Iterator[ast.expr]:
    """Yield the `x` of each `x.method` in the function's code."""
    trees = source_code.definitions(function)
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and node.attr == method:
            yield node.value
    if not trees and {"super", method} <= attribute_use.names_in(function.__code__):
        yield ast.Call(ast.Name("super"), [], [])  # typed at a prompt, so it has no source


def _value(node: ast.expr, function: FunctionType, builder: object) -> Any:
    """Return what a name or a chain of attributes stands for, or None if only running it tells."""
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, function, builder), "__dict__", {}).get(node.attr)
    if not isinstance(node, ast.Name):
        return None
    if node.id in function.__code__.co_varnames:
        return builder if node.id == function.__code__.co_varnames[0] else None
    return source_code.closed_over(function).get(node.id, function.__globals__.get(node.id))


def clears_targets(builder: object) -> str:
    """Describe a removal of documents that is meant to happen once in a run, or return ""."""
    methods = ["connect", "get_items"]
    # A stateful `update_targets` that removes documents may do so only the first time.
    if attribute_use.changed(builder, "update_targets"):
        methods.append("update_targets")
    return removal_in(builder, *methods)


def removal_in(builder: object, *methods: str) -> str:
    """Describe a call in these methods that removes documents, or return ""."""
    for method in methods:
        functions = {each for _, each in attribute_use.reachable(type(builder), (method,))}
        found = {name for each in _with_globals(functions) for name in _removals(each, builder)}
        if found:
            return f"{method} calls {min(found)}"
    return ""


def _with_globals(functions: set[FunctionType]) -> set[FunctionType]:
    """Return these functions, and those of their own package that they use."""
    waiting = list(functions)
    while waiting:
        caller = waiting.pop()
        package = str(caller.__module__).partition(".")[0]
        for used in map(caller.__globals__.get, attribute_use.names_in(caller.__code__)):
            if not isinstance(used, FunctionType) or used in functions:
                continue
            if str(used.__module__).partition(".")[0] == package:
                functions.add(used)
                waiting.append(used)
    return functions


def _removals(function: FunctionType, builder: object) -> set[str]:
    """Return the names of the methods that remove documents, among those the function calls."""
    trees = source_code.definitions(function)
    if not trees:
        return _REMOVING & attribute_use.names_in(function.__code__)
    value = functools.partial(_value, function=function, builder=builder)
    found = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Call(ast.Attribute(receiver, "drop"), arguments, keywords):
                # A DataFrame's `drop` is told which labels to drop. A collection's takes none.
                labels = arguments or {each.arg for each in keywords} - _COLLECTION_DROP_KEYWORDS
                parts = (part for part in ast.walk(receiver) if isinstance(part, ast.expr))
                is_result_of_call = any(isinstance(part, ast.Call) for part in ast.walk(receiver))
                if not labels or (
                    not is_result_of_call and any(is_store(value(part)) for part in parts)
                ):
                    found.add("drop")
            case ast.Attribute(attr=name) if name in _REMOVING - {"drop"}:
                found.add(name)
    return found
