"""Where a function finds something by a text, as `eval` and `sys.modules[name]` do."""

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
"""Those of a pandas table, which take `@name` from the variables of their caller."""

_OPENS_MODULE = {
    "builtins.eval",
    "builtins.exec",
    "inspect.getmodule",
    "pandas.eval",
    "numexpr.evaluate",
}


@dataclass
class ComputedNames:
    """What a function's own text does not spell out as a variable."""

    any_global: bool = False
    """Whether it may use any variable of its module."""
    any_module: bool = False
    any_environment_variable: bool = False
    modules: list[str] = field(default_factory=list)
    """Those that it takes from `sys.modules` by a name that is written out."""


def computed_names(
    statements: Iterable[ast.AST], scope: Mapping[str, Any], imported: Mapping[str, str]
) -> ComputedNames:
    """`scope` has the values of the function's outer names, and `imported` what it imports."""
    found, settled = ComputedNames(), set[ast.AST]()

    def full_name(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{full_name(node.value)}.{node.attr}"
        name = node.id if isinstance(node, ast.Name) else ""
        return imported.get(name) or (_name_of(scope[name]) if name in scope else f".{name}")

    # A call comes before its parts, so it can settle what they mean.
    for node in (each for statement in statements for each in ast.walk(statement)):
        match node:
            case ast.Subscript(owner, key, ast.Load()) | ast.Call(
                ast.Attribute(owner, "get"), [key, *_]
            ) if full_name(owner) == "sys.modules":
                _note_module(key, found)
            case ast.Call(callee, [_, ast.Dict() | ast.Call(), *_]) if full_name(callee).startswith(
                "builtins."
            ):
                settled.add(callee)  # `eval` with globals of its own
            case ast.Call(ast.Attribute(_, method), [text, *_]) if (
                method in EXPRESSION_METHODS and _completes_a_name(text)
            ):
                found.any_global = True
            case ast.keyword("_env_prefix"):  # a settings class then reads what starts with it
                found.any_environment_variable = True
            case (
                ast.Subscript(owner, ast.Constant())
                | ast.Call(owner, [ast.Constant(), *_])
                | ast.Compare(ast.Constant(), _, [owner])
            ) if not full_name(owner).startswith("builtins."):
                settled.update([owner, getattr(owner, "value", owner)])
        if isinstance(node, ast.Name | ast.Attribute):
            name = full_name(node)
            last = name.rpartition(".")[2]
            found.any_environment_variable |= last in ENVIRONMENT_READERS and node not in settled
            confined = node in settled and name.startswith("builtins.")
            found.any_global |= name in _OPENS_MODULE and not confined
            found.any_global |= last in ("__globals__", "f_globals")
    return found


def outer_values(names: Iterable[str], scope: Mapping[str, Any]) -> dict[str, Any]:
    return {name: scope.get(name, getattr(builtins, name, None)) for name in names}


def _name_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return f"{str(value.__module__).partition('.')[0]}.{value.__name__}"
    return "sys.modules" if value is sys.modules else "os.environ" if value is os.environ else ""


def _note_module(key: ast.expr, found: ComputedNames) -> None:
    match key:
        case ast.Name("__name__") | ast.Constant("__main__"):
            found.any_global = True
        case ast.Constant(str(name)):
            found.modules.append(name)
        case _:
            found.any_global = found.any_module = True


def _completes_a_name(text: ast.expr) -> bool:
    """As `f"x > @{name}"` does."""
    pieces = (node.value for node in ast.walk(text) if isinstance(node, ast.Constant))
    return not isinstance(text, ast.Dict) and any(str(piece).endswith("@") for piece in pieces)
