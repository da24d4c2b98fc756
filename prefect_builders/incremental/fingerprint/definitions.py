"""The `Syntax` of a function, of a file, or of the statements that make a variable.

A function is read from its source where possible, since a syntax tree is the same on every version
of Python. Its bytecode is used if the source is missing, or was edited after the import.
"""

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
from prefect_builders.incremental.fingerprint.syntax import ImportedName, Syntax, split_dotted

_GLOBAL_USES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL"}
_known: WeakKeyDictionary[FunctionType, dict[Any, Syntax]] = WeakKeyDictionary()


def of_function(function: FunctionType, settings: frozenset[str] = frozenset()) -> Syntax:
    """Return the syntax of a function's decorators, parameter names and body.

    Defaults are not part of it, as they count by their values. `settings` is as in `Syntax`.
    """
    known = _known.setdefault(function, {})
    key = (function.__code__, settings)
    if key not in known:
        known[key] = _read(function, settings)
    return known[key]


def _read(function: FunctionType, settings: frozenset[str]) -> Syntax:
    """Work out which outer names a function uses, and read its source or else its bytecode."""
    code = function.__code__
    scope = function.__globals__ | source_code.closed_over(function)
    instructions = [
        instruction
        for each in source_code.nested(code)
        for instruction in dis.get_instructions(each)
    ]
    global_names = [each.argval for each in instructions if each.opname in _GLOBAL_USES]
    outer = {name for name in global_names if name in scope or not hasattr(builtins, name)}
    outer = (outer | set(code.co_freevars)) - {"__class__", "__name__"}
    syntax = Syntax(outer, scope, source_code.first_parameter(code), settings)
    names = [*global_names, *code.co_freevars]
    nodes = source_code.definitions(function)
    if nodes and source_code.is_as_written(function):
        _read_source(syntax, nodes, outer_values(names, scope), settings)
    else:
        _read_bytecode(syntax, function, instructions, names)
    return syntax


def _read_source(
    syntax: Syntax,
    nodes: list[source_code.FunctionSyntax],
    values: Mapping[str, Any],
    settings: Set[str],
) -> None:
    """Fill in a function's syntax from its source. `values` has those of its outer names."""
    # A decorator counts as text here. What it did shows in the objects that it made.
    decorators = [getattr(node, "decorator_list", []) for node in nodes]
    heads = [(type(node).__name__, _signature(node.args, settings)) for node in nodes]
    bodies = [node.body for node in nodes]
    syntax.read([Syntax(set(), {}).read(decorators).digest, heads, bodies])
    statements: list[ast.AST] = []
    for body in bodies:  # A lambda's body is one expression.
        statements += body if isinstance(body, list) else [body]
    imported = {each.bound: ".".join([each.module, *each.taken]) for each in syntax.imports}
    syntax.computed = computed_names(statements, values, imported)
    syntax.imports += [ImportedName("", module) for module in syntax.computed.modules]


def _read_bytecode(
    syntax: Syntax, function: FunctionType, instructions: list[dis.Instruction], names: list[str]
) -> None:
    """Fill in the syntax of a function that has no source. Where bytecode is vague, more counts."""
    syntax.uses = dict.fromkeys((name,) for name in names)
    syntax.imports = [
        ImportedName("", each.argval) for each in instructions if each.opname == "IMPORT_NAME"
    ]
    syntax.words = {each.argval for each in instructions if isinstance(each.argval, str)}
    syntax.hands_on_self = True
    syntax.computed = ComputedNames(
        any_global="eval" in names or "exec" in names or {"sys", "modules"} <= syntax.words,
        any_environment_variable=bool(syntax.words & ENVIRONMENT_READERS),
    )
    code = function.__code__
    constants = tuple(None if each is function.__doc__ else each for each in code.co_consts)
    syntax.read(hashed(source_code.bytecode(code.replace(co_consts=constants))))


def _signature(given: ast.arguments, settings: Set[str]) -> list[list[str]]:
    """Return the names of a function's parameters of each kind, without the `settings`."""
    kinds = (given.posonlyargs, given.args, [given.vararg], given.kwonlyargs, [given.kwarg])
    return [[each.arg for each in kind if each and each.arg not in settings] for kind in kinds]


def of_file(file: str) -> str:
    """Return a digest of a whole module's code."""
    return Syntax(set(), {}).read(source_code.module_in(file)).digest


def statements_making(name: str, body: list[ast.stmt], scope: Mapping[str, Any]) -> Syntax:
    """Return the statements that assign or set up a variable whose value cannot be looked into."""
    found = [statement for statement in _top_level(body) if name in _variables_set_up_by(statement)]
    nodes = (node for statement in found for node in ast.walk(statement))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return Syntax((names & scope.keys()) - {"__name__"}, scope).read(found)


def enclosing(function: FunctionType) -> list[ast.stmt]:
    """Return the statements of the functions inside which a function is defined."""
    line = function.__code__.co_firstlineno
    statements = []
    for node in ast.walk(source_code.module_of(function)):
        if isinstance(node, ast.FunctionDef) and node.lineno < line <= (node.end_lineno or 0):
            statements += node.body
    return statements


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that define no function or class, and those of a main block."""
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            yield from _top_level(statement.body)
        elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement


def _variables_set_up_by(statement: ast.stmt) -> Iterator[str]:
    """Yield the variables that a statement assigns, assigns into, or calls any method of.

    This is wider than a `Mutation`, because a client is configured by methods of any name.
    """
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
