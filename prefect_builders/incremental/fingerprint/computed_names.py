"""Finding where a function looks something up by a computed name, as `eval(text)` does.

The walk cannot tell which variable, module or environment variable such code takes, so it has to
count more of them. `definitions.py` runs this search on each function.
"""

from __future__ import annotations

import ast
import builtins
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

ENVIRONMENT_READERS = frozenset({"environ", "getenv"})
EXPRESSION_METHODS = frozenset({"query", "eval"})
"""The methods of a pandas table that take `@name` from the variables of their caller."""

_MAY_READ_ANY_GLOBAL = {
    "builtins.eval",
    "builtins.exec",
    "inspect.getmodule",
    "pandas.eval",
    "numexpr.evaluate",
}


@dataclass
class ComputedNames:
    """What a function may find by a computed name, which its text does not spell out."""

    any_global: bool = False
    """Whether it may use any variable of its module."""
    any_module: bool = False
    any_environment_variable: bool = False
    modules: list[str] = field(default_factory=list)
    """The modules that the function takes from `sys.modules` by a name that is written out."""


def computed_names(
    statements: Iterable[ast.AST], scope: Mapping[str, Any], imported: Mapping[str, str]
) -> ComputedNames:
    """Search a function's statements.

    `scope` has the values of the function's outer names, and `imported` the full name of each
    name that it imports.
    """
    search = _Search(scope, imported)
    for statement in statements:
        # A call is visited before its parts, so it can explain what they are used for.
        for node in ast.walk(statement):
            search.note_use(node)
            if isinstance(node, ast.Name | ast.Attribute):
                search.note_name(node)
    return search.found


class _Search:
    """Collects the `ComputedNames` of one function."""

    def __init__(self, scope: Mapping[str, Any], imported: Mapping[str, str]) -> None:
        self.found = ComputedNames()
        self._scope = scope
        self._imported = imported
        self._explained: set[ast.AST] = set()
        """The names that are used in a way that computes nothing, as in `os.environ["A"]`."""

    def note_use(self, node: ast.AST) -> None:
        """Look at a call, a subscript or a comparison."""
        match node:
            case ast.Subscript(owner, key, ast.Load()) if self._full_name(owner) == "sys.modules":
                _note_module(key, self.found)
            case ast.Call(ast.Attribute(owner, "get"), [key, *_]) if (
                self._full_name(owner) == "sys.modules"
            ):
                _note_module(key, self.found)
            case ast.Call(callee, [_, ast.Dict() | ast.Call(), *_]) if self._is_builtin(callee):
                self._explained.add(callee)  # `eval` with globals of its own
            case ast.Call(ast.Attribute(_, method), [text, *_]) if (
                method in EXPRESSION_METHODS and _completes_a_name(text)
            ):
                self.found.any_global = True
            case ast.keyword("_env_prefix"):  # a settings class then reads what starts with it
                self.found.any_environment_variable = True
            case (
                ast.Subscript(owner, ast.Constant())
                | ast.Call(owner, [ast.Constant(), *_])
                | ast.Compare(ast.Constant(), _, [owner])
            ) if not self._is_builtin(owner):
                self._explained.update([owner, getattr(owner, "value", owner)])

    def note_name(self, node: ast.Name | ast.Attribute) -> None:
        """Look at a name, which may be that of `os.environ`, `eval` or the like."""
        name = self._full_name(node)
        last_part = name.rpartition(".")[2]
        is_explained = node in self._explained
        if last_part in ENVIRONMENT_READERS and not is_explained:
            self.found.any_environment_variable = True
        has_own_globals = is_explained and self._is_builtin(node)
        if name in _MAY_READ_ANY_GLOBAL and not has_own_globals:
            self.found.any_global = True
        if last_part in ("__globals__", "f_globals"):
            self.found.any_global = True

    def _is_builtin(self, node: ast.AST) -> bool:
        return self._full_name(node).startswith("builtins.")

    def _full_name(self, node: ast.AST) -> str:
        """Return a name with its module, such as "os.environ". A local one starts with a dot."""
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        name = node.id if isinstance(node, ast.Name) else ""
        if name in self._imported:
            return self._imported[name]
        return _name_of(self._scope[name]) if name in self._scope else f".{name}"


def outer_values(names: Iterable[str], scope: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each name, from the scope or else from the builtins, or None."""
    return {name: scope.get(name, getattr(builtins, name, None)) for name in names}


def _name_of(value: Any) -> str:
    """Return the name of a module, a function, `sys.modules` or `os.environ`, or else ""."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return f"{str(value.__module__).partition('.')[0]}.{value.__name__}"
    if value is sys.modules:
        return "sys.modules"
    return "os.environ" if value is os.environ else ""


def _note_module(key: ast.expr, found: ComputedNames) -> None:
    """Note the use of `sys.modules[key]`."""
    match key:
        case ast.Name("__name__") | ast.Constant("__main__"):
            found.any_global = True
        case ast.Constant(str(name)):
            found.modules.append(name)
        case _:
            found.any_global = True
            found.any_module = True


def _completes_a_name(text: ast.expr) -> bool:
    """Return whether a pandas expression computes a variable's name, as `f"x > @{name}"` does."""
    pieces = (node.value for node in ast.walk(text) if isinstance(node, ast.Constant))
    return not isinstance(text, ast.Dict) and any(str(piece).endswith("@") for piece in pieces)
