"""Docstrings and annotations, which decide results once code looks at them.

A docstring can be a prompt, and a library makes a schema or a tool from whatever it is handed. So
the only documentation that does not count is that of a function which the code does nothing with
but call.

This module extracts the documentation, and `documentation_use.py` decides whose counts.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.classes import annotations_of, evaluated

INTROSPECTION = frozenset(
    {"__doc__", "__annotations__", "getdoc", "get_annotations", "get_type_hints", "inspect"}
)
"""Code that uses one of these names may look at the documentation of anything that it reaches."""

_SCHEMA_SETTINGS = ("title", "examples", "json_schema_extra", "deprecated")


def is_introspection(value: Any) -> bool:
    """Return whether a variable holds `inspect` or one of the like functions, under any name."""
    if isinstance(value, FunctionType):
        return value.__module__ == "inspect" or value.__name__ in INTROSPECTION
    return value is inspect


def documentation_of(node: Any) -> dict[str, Any]:
    """Return what describes a function, a class or a module. Empty entries are left out."""
    found: dict[str, Any] = {"docstring": _docstring(node)}
    if isinstance(node, FunctionType):
        found["annotations"] = annotations_of(node)
    for name, field in vars(node).get("__pydantic_fields__", {}).items():
        for setting in _SCHEMA_SETTINGS:
            found[f"{name}.{setting}"] = getattr(field, setting, None)
    return {name: value for name, value in found.items() if value}


def inner_documentation(function: FunctionType) -> list[Any]:
    """Return the docstrings and annotations of what the function defines when it is called."""
    found: list[Any] = []
    for definition in source_code.definitions(function):
        for node in ast.walk(definition):
            is_inner = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if is_inner and node is not definition:
                found += _written_in(node, function.__module__)
    return found


def documentation_in(file: str) -> list[str]:
    """Return the docstrings and annotations of a file that counts by its text."""
    found = []
    for node in ast.walk(source_code.module_in(file)):
        if isinstance(node, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.append(ast.get_docstring(node))
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            found.append(ast.unparse(annotation))
    return [text for text in found if text]


def _written_in(definition: Any, module: str) -> Iterator[Any]:
    """Yield the docstring of an inner function or class, and a function's annotations."""
    if docstring := ast.get_docstring(definition):
        yield docstring
    if not isinstance(definition, ast.ClassDef):  # a class's annotations are part of the code
        parameters = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        for annotation in [*(each.annotation for each in parameters), definition.returns]:
            if annotation:
                yield evaluated(ast.unparse(annotation), module)


def _docstring(node: Any) -> str:
    """Return the docstring that the author wrote, without its indentation, as Python 3.13 does."""
    text = node.__doc__ if isinstance(node, FunctionType) else vars(node).get("__doc__")
    if not isinstance(text, str):
        return ""
    # Python gives a dataclass or a named tuple its signature, which differs between versions.
    is_generated = isinstance(node, type) and text.startswith(f"{node.__name__}(")
    return "" if is_generated else inspect.cleandoc(text)
