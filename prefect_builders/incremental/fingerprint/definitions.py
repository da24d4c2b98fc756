"""The `Syntax` of a function, of a file, or of the statements that make a variable."""

from __future__ import annotations

import ast
import builtins
import dis
from collections.abc import Iterator, Mapping, Set
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.computed_names import (
    ENVIRONMENT_READERS,
    ComputedNames,
    computed_names,
    outer_values,
)
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.syntax import Syntax, split_dotted

_GLOBAL_USES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL"}
_known: WeakKeyDictionary[FunctionType, dict[Any, Syntax]] = WeakKeyDictionary()


def of_function(function: FunctionType, settings: frozenset[str] = frozenset()) -> Syntax:
    """Its decorators, its parameters' names and its body. Defaults count as values, elsewhere."""
    known, key = _known.setdefault(function, {}), (function.__code__, settings)
    if key not in known:
        known[key] = _read(function, settings)
    return known[key]


def _read(function: FunctionType, settings: frozenset[str]) -> Syntax:
    code, scope = function.__code__, function.__globals__ | source_code.closed_over(function)
    steps = [step for each in source_code.nested(code) for step in dis.get_instructions(each)]
    names = [step.argval for step in steps if step.opname in _GLOBAL_USES]
    outer = {name for name in names if name in scope or not hasattr(builtins, name)}
    outer = (outer | set(code.co_freevars)) - {"__class__", "__name__"}
    syntax = Syntax(outer, scope, code.co_varnames[0] if code.co_argcount else None, settings)
    nodes = source_code.definitions(function)
    if nodes and source_code.is_as_written(function):
        # A decorator is text here. What it did shows in the objects that it made.
        decorators = [getattr(node, "decorator_list", []) for node in nodes]
        heads = [(type(node).__name__, _signature(node.args, settings)) for node in nodes]
        bodies = [node.body for node in nodes]
        syntax.read([Syntax(set(), {}).read(decorators).digest, heads, bodies])
        statements = [
            each for body in bodies for each in (body if isinstance(body, list) else [body])
        ]
        imported = {bound: ".".join([module, *taken]) for bound, module, taken in syntax.imports}
        values = outer_values([*names, *code.co_freevars], scope)
        syntax.computed = computed_names(statements, values, imported)
        syntax.imports += [("", module, ()) for module in syntax.computed.modules]
        return syntax
    syntax.uses = dict.fromkeys((name,) for name in [*names, *code.co_freevars])
    syntax.imports = [("", step.argval, ()) for step in steps if step.opname == "IMPORT_NAME"]
    syntax.words = {step.argval for step in steps if isinstance(step.argval, str)}
    syntax.hands_on_self = True
    syntax.computed = ComputedNames(
        any_global=bool({"eval", "exec"} & {*names}) or {"sys", "modules"} <= syntax.words,
        any_environment_variable=bool(syntax.words & ENVIRONMENT_READERS),
    )
    constants = tuple(None if c is function.__doc__ else c for c in code.co_consts)
    return syntax.read(hashed(source_code.bytecode(code.replace(co_consts=constants))))


def _signature(given: ast.arguments, settings: Set[str]) -> list[list[str]]:
    kinds = (given.posonlyargs, given.args, [given.vararg], given.kwonlyargs, [given.kwarg])
    return [[each.arg for each in kind if each and each.arg not in settings] for kind in kinds]


def of_file(file: str) -> str:
    """A digest of a whole module's code."""
    return Syntax(set(), {}).read(source_code.module_in(file)).digest


def statements_making(name: str, body: list[ast.stmt], scope: Mapping[str, Any]) -> Syntax:
    """The statements that assign or set up a variable whose value cannot be looked into."""
    found = [statement for statement in _top_level(body) if name in _touched(statement)]
    names = {n.id for each in found for n in ast.walk(each) if isinstance(n, ast.Name)}
    return Syntax((names & scope.keys()) - {"__name__"}, scope).read(found)


def enclosing(function: FunctionType) -> list[ast.stmt]:
    """The statements of the functions that this one is defined in."""
    line, module = function.__code__.co_firstlineno, source_code.module_of(function)
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    around = (node for node in functions if node.lineno < line <= (node.end_lineno or 0))
    return [statement for node in around for statement in node.body]


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A script's main block counts line by line."""
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            yield from _top_level(statement.body)
        elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement


def _touched(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()):
                yield name
            case (
                ast.Attribute(owner, _, ast.Store())
                | ast.Subscript(owner, _, ast.Store())
                | ast.Expr(ast.Call(ast.Attribute(owner)))
            ):
                yield getattr(split_dotted(owner)[0], "id", "")
