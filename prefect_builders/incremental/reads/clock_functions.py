"""Recognising the functions that tell the date or the time of day.

A name in the code is resolved to the object that it stands for. So `from time import time as t` is
recognised, and a user's own function called `now` is not mistaken for the clock.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from types import ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint.syntax import split_dotted

_MOST_ARGUMENTS = [
    (time.time, 0),
    (time.time_ns, 0),
    (time.localtime, 0),
    (time.gmtime, 0),
    (time.ctime, 0),
    (time.asctime, 0),
    (time.strftime, 1),
]
"""With more arguments, these convert a time that they are given."""
_PRESENT = frozenset({"now", "utcnow", "today", "yesterday", "tomorrow", "localdate"})
_DATE_LIBRARIES = frozenset({"arrow", "django", "numpy", "pandas", "pendulum"})


def is_clock(function: Any, arguments: list[ast.expr]) -> bool:
    """Say whether calling the function with these arguments reads the clock."""
    if any(function is each and len(arguments) <= most for each, most in _MOST_ARGUMENTS):
        return True
    if not (inspect.isroutine(function) or isinstance(function, type)):
        return False
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", "")
    if isinstance(owner, type) and issubclass(owner, date):
        return name in _PRESENT
    if str(getattr(function, "__module__", "")).partition(".")[0] not in _DATE_LIBRARIES:
        return False
    match name, arguments:
        case "Timestamp" | "to_datetime" | "datetime64", [ast.Constant(text), *_]:
            return text in _PRESENT
    return name in _PRESENT


def resolved(expression: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Return what a dotted name such as `dt.datetime.now` stands for, or None.

    No property is run.
    """
    base, path = split_dotted(expression)
    found = scope.get(base.id) if isinstance(base, ast.Name) else None
    for name in path:
        if isinstance(found, ModuleType):
            found = vars(found).get(name)
        elif isinstance(found, type):
            found = getattr(found, name, None)
        else:
            found = inspect.getattr_static(found, name, None)
    return found


def imported_in(tree: ast.AST) -> dict[str, Any]:
    """Return what the imports in a piece of code bind, from the modules that are loaded."""
    _load_date_libraries(tree)
    names: dict[str, Any] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                names[alias.asname or module] = sys.modules.get(module)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            held = getattr(sys.modules.get(node.module or ""), "__dict__", {})
            names |= {alias.asname or alias.name: held.get(alias.name) for alias in node.names}
    return names


def _load_date_libraries(tree: ast.AST) -> None:
    """Import the date libraries that the code imports when it runs, so their names resolve.

    Nothing is imported unless the code has a word such as `now` or `today`.
    """
    modules = set[str]()
    words = set[str]()
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                modules.update(alias.name for alias in aliases)
            case ast.ImportFrom(str(module), aliases, 0):
                modules.update([module, *(f"{module}.{alias.name}" for alias in aliases)])
            case ast.Attribute(_, word) | ast.Name(word) | ast.Constant(str(word)):
                words.add(word)
    if not words & _PRESENT:
        return
    for module in sorted(modules):
        if module.partition(".")[0] in _DATE_LIBRARIES:
            with suppress(ImportError):  # what is taken from a module need not be a module
                importlib.import_module(module)
