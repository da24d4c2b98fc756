"""What a builder's methods do with its attributes, read from their code.

A hand-written builder may pass state from one method to another. The engine asks here before it
puts two such methods in different processes.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from prefect_builders.engine.adapter import LIBRARIES
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.stores import is_store

PROCESSING = ("process_item", "unary_function", "batch_function")
WORKING = ("get_items", *PROCESSING, "update_targets")
_CONTAINERS = (MutableMapping, MutableSequence, MutableSet)


def owner_of(builder: Any, method: str) -> str:
    """The top-level package whose class defines the method that the builder uses."""
    if method in vars(builder):
        return ""
    bases = (base for base in type(builder).__mro__ if method in vars(base))
    return next(bases, object).__module__.partition(".")[0]


def overrides(builder: Any, method: str) -> bool:
    """Whether the method is the user's, and not a library's."""
    return owner_of(builder, method) not in (*LIBRARIES, "builtins")


def mentioned(builder: Any, *methods: str) -> set[str]:
    """The names that these methods use, and the methods that they call."""
    return {name for _, f in reachable(type(builder), methods) for name in names_in(f.__code__)}


def changed(builder: Any, *methods: str) -> set[str]:
    """The builder's attributes that these methods assign or alter, stores and caches aside."""
    names = set()
    for method, function in reachable(type(builder), methods):
        if not isinstance(getattr(type(builder), method), cached_property):
            for definition in source_code.definitions(function):
                names |= _attributes_changed(definition, function.__code__.co_varnames[:1])
    return {name for name in names if not is_store(vars(builder).get(name))}


def state_for_finalize(builder: Any) -> str:
    """Words for the state that `finalize` needs from the other methods, if there is any."""
    written = changed(builder, *WORKING) | _changed_outside(builder, *WORKING)
    if shared := written & mentioned(builder, "finalize"):
        return f"finalize uses {min(shared)}, which changes during the build"
    return ""


def state_outside(builder: Any) -> str:
    """Words for state on the class or in a module that `process_item` shares with the others."""
    around = ("get_items", "update_targets", "finalize")
    inward = _changed_outside(builder, *around) & mentioned(builder, *PROCESSING)
    outward = _changed_outside(builder, *PROCESSING) & mentioned(builder, *around)
    if shared := inward | outward:
        return f"its methods share {min(shared)}, which belongs to its class or its module"
    return ""


def is_stateful(builder: Any) -> bool:
    """Whether processing or writing one batch leaves something behind for the next."""
    return bool(changed(builder, *PROCESSING, "update_targets"))


def _changed_outside(builder: Any, *methods: str) -> set[str]:
    """The globals and class attributes that these methods change, stores aside."""
    kind, found = type(builder), dict[str, Any]()
    for _, function in reachable(type(builder), methods):
        own, local = function.__code__.co_varnames[:1], function.__code__.co_varnames
        for tree in source_code.definitions(function):
            for node in ast.walk(tree):
                if isinstance(node, ast.Global):
                    found |= dict.fromkeys(node.names)
                elif (
                    source_code.is_attribute_store(node)
                    and getattr(node.value, "id", "") not in own
                ):
                    found[node.attr] = None if hasattr(kind, node.attr) else False
            for node in source_code.changed_in_place(tree):
                if isinstance(node, ast.Name) and node.id not in local:
                    found[node.id] = function.__globals__.get(node.id, False)
                elif isinstance(node, ast.Attribute) and node.attr not in vars(builder):
                    found[node.attr] = getattr(kind, node.attr, False)
    return {n for n, value in found.items() if value is None or isinstance(value, _CONTAINERS)}


def _attributes_changed(tree: ast.AST, selves: tuple[str, ...]) -> set[str]:
    stored = [n for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store | ast.Del)]
    names = set()
    for node in [*stored, *source_code.changed_in_place(tree)]:
        while isinstance(node, ast.Attribute):
            if isinstance(node.value, ast.Name) and node.value.id in selves:
                names.add(node.attr)
            node = node.value
    return names


def reachable(kind: type, methods: tuple[str, ...]) -> Iterator[tuple[str, FunctionType]]:
    """These methods of a class, and those that they may call."""
    defined = list(source_code.methods(kind))
    seen, waiting = set(methods), list(methods)
    while waiting:
        wanted = waiting.pop()
        for name, function in defined:
            if name == wanted:
                yield name, function
                called = names_in(function.__code__) - seen - {"__init__"}
                seen |= called
                waiting += called


def names_in(code: CodeType) -> set[str]:
    """Its names, and its strings, which `getattr` may use as names."""
    names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
    return names.union(*(names_in(c) for c in code.co_consts if isinstance(c, CodeType)))
