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
from prefect_builders.engine.handwritten.reach import Reach
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.stores import is_store

_REMOVING = {"remove_docs", "delete_many", "drop", "drop_collection", "drop_database"}
_COLLECTION_DROP_KEYWORDS = {"session", "comment", "encrypted_fields"}


def reaches_inherited(builder: object, method: str) -> bool:
    """Say whether calling the builder's method may run prefect-builders' or maggma's version.

    That is so if the method is not overridden, or if each override on the way passes the call on,
    as with `super().get_items()`. A method that is set on the instance counts as not passing it on.
    """
    return method not in vars(builder) and _arrives(builder, method, type(builder).__mro__)


def _arrives(builder: object, method: str, classes: tuple[type, ...]) -> bool:
    """Say whether a call reaches a library's method when Python searches `classes` in order.

    The first class that defines the method is its `owner`. If the owner is the user's class, this
    follows each `super().method` and `Base.method` in the override and its helpers, and asks the
    same question about the classes that Python would search next.
    """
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
    """Yield the owner's version of the method, and the other methods that it may call.

    Versions of the same method in base classes are left out, as `_arrives` follows those itself.
    """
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
        # A function typed at a prompt has no source. It uses both names, so assume `super()`.
        yield ast.Call(ast.Name("super"), [], [])


def _value(node: ast.expr, function: FunctionType, builder: object) -> Any:
    """Return the object that an expression such as `Base` or `self.target` stands for.

    The function's first parameter is taken to be the builder. Return None for whatever cannot be
    known without running code, such as another local variable, a property or a call.
    """
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, function, builder), "__dict__", {}).get(node.attr)
    if not isinstance(node, ast.Name):
        return None
    if node.id in function.__code__.co_varnames:
        return builder if node.id == function.__code__.co_varnames[0] else None
    return source_code.closed_over(function).get(node.id, function.__globals__.get(node.id))


def clears_targets(builder: object) -> str:
    """Describe a removal of documents that should happen only once in a run, or return "".

    For example, this returns "get_items calls remove_docs" for a builder that empties its target
    before it lists its items.
    """
    methods = ["connect", "get_items"]
    # An `update_targets` that keeps state may have a flag in it, so as to remove documents only on
    # its first call.
    if Reach(builder, "update_targets").changed():
        methods.append("update_targets")
    return removal_in(builder, *methods)


def removal_in(builder: object, *methods: str) -> str:
    """Return a text such as "connect calls drop" if one of the methods may remove documents.

    The search includes the builder's other methods that these may call, and all the user's code
    that they lead to. Return "" if no removal is found.
    """
    for method in methods:
        reach = Reach(builder, method)
        functions = [*reach.methods, *reach.helpers]
        found = {name for each in functions for name in _removals(each, builder)}
        if found:
            return f"{method} calls {min(found)}"
    return ""


def _removals(function: FunctionType, builder: object) -> set[str]:
    """Return the names of the document-removing methods that the function uses.

    Methods are recognized by name. DataFrames have a `drop` too, so `drop` counts only if it is
    given no labels, or is called on a store or on something inside one. If the function has no
    source code, every `drop` counts.
    """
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
