"""Snapshot the user's functions as syntax trees, which are the same on every Python version."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from prefect_builders.incremental.fingerprint.mutations import Mutation, mutations_in

CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
FunctionSyntax = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_texts: WeakKeyDictionary[FunctionType, str] = WeakKeyDictionary()


def remember(function: FunctionType) -> str:
    """Return the text that the function's file had when this was first asked.

    Builders ask as their class is made. A file edited later must not lend its new fingerprint to
    results of the old code, which is still the one running.
    """
    if function not in _texts:
        file = function.__code__.co_filename
        linecache.checkcache(file)
        _texts[function] = "".join(linecache.getlines(file, function.__globals__))
    return _texts[function]


def remember_behind(*callables: Any) -> None:
    """Remember the source of the plain function under each of these callables."""
    for function in filter(None, map(function_behind, callables)):
        remember(function)


@lru_cache(maxsize=32)
def parse(text: str) -> ast.Module:
    """Return the syntax tree of a module's text. It is empty if the text does not parse."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the import gave them already
            return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def module_of(function: FunctionType) -> ast.Module:
    """Return the syntax tree of the function's whole file, from the remembered text."""
    return parse(remember(function))


def module_in(file: str) -> ast.Module:
    """Return the syntax tree of a file as it is on disk now."""
    linecache.checkcache(file)
    return parse("".join(linecache.getlines(file)))


def is_as_written(function: FunctionType) -> bool:
    """Say whether the remembered text is that of the running code, and not of a later edit."""
    code = function.__code__
    if not Path(code.co_filename).is_file():  # a notebook's cell, which is never edited in place
        return True
    written = _compiled(remember(function)).get((code.co_name, code.co_firstlineno), [])
    return bytecode(code) in map(bytecode, written)


@lru_cache(maxsize=32)
def _compiled(text: str) -> dict[tuple[str, int], list[CodeType]]:
    """Return the code objects of a module's text, by their name and first line."""
    places: dict[tuple[str, int], list[CodeType]] = {}
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        for code in nested(compile(parse(text), "", "exec", dont_inherit=True)):
            places.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return places


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def bytecode(code: Any) -> Any:
    """Return compiled code as plain data, without its name and its place in a file."""
    if isinstance(code, frozenset):
        return sorted(map(ascii, code))
    if not isinstance(code, CodeType):
        return ascii(code)
    names = [code.co_names, code.co_varnames, code.co_freevars, code.co_argcount]
    return [code.co_code, code.co_exceptiontable, names, list(map(bytecode, code.co_consts))]


def definitions(function: FunctionType) -> list[FunctionSyntax]:
    """Return the syntax tree of a function, in a list.

    The list is empty for a function without source. It has several trees for a lambda that cannot
    be told from the others on its line.
    """
    code = function.__code__
    found = _definitions_by_place(remember(function)).get((code.co_name, code.co_firstlineno), [])
    ends = {(line, column) for _, line, _, column in code.co_positions()}
    exact = [node for node in found if (node.end_lineno, node.end_col_offset) in ends]
    return exact or found


@lru_cache(maxsize=32)
def _definitions_by_place(text: str) -> dict[tuple[str, int], list[FunctionSyntax]]:
    """Return the functions and lambdas in a module's text, by their name and first line."""
    places: dict[tuple[str, int], list[FunctionSyntax]] = {}
    for node in ast.walk(parse(text)):
        if isinstance(node, FunctionSyntax):
            places.setdefault(place_of_definition(node), []).append(node)
    return places


def place_of_definition(node: FunctionSyntax) -> tuple[str, int]:
    """Return the name and the first line that its compiled code has."""
    line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return getattr(node, "name", "<lambda>"), line


def function_behind(member: Any) -> FunctionType | None:
    """Return the plain function under a method, a property or a decorator."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    if isinstance(member, classmethod | staticmethod) or callable(member):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def users_classes(kind: type) -> list[type]:
    """Return the class and its bases, without those of this package and of Python."""
    return [base for base in kind.__mro__ if not _is_ours_or_pythons(base)]


def _is_ours_or_pythons(kind: type) -> bool:
    """Say whether a class is one of this package or of Python itself.

    A class that is made by calling `type` may claim to be from `abc`.
    """
    package = kind.__module__.partition(".")[0]
    if package in ("builtins", "abc", "typing"):
        return hasattr(sys.modules[package], kind.__name__)
    return package == "prefect_builders"


def methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """Yield every method that the user's classes define, overridden ones too."""
    for base in users_classes(kind):
        for name, member in vars(base).items():
            if function := function_behind(member):
                yield name, function
                # A decorator without `functools.wraps` has the method in its closure.
                inner = closed_over(function).values()
                yield from ((name, each) for each in inner if isinstance(each, FunctionType))


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """Return the cells of the function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closed_over(function: FunctionType) -> dict[str, Any]:
    """Return the values that the function takes from the functions around it, by name."""
    values = {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # the cell is still empty
            values[name] = cell.cell_contents
    values.pop("__class__", None)
    return values


def first_parameter(code: CodeType) -> str | None:
    """Return the name of the first parameter, which in a method is usually `self`."""
    return code.co_varnames[0] if code.co_argcount else None


def mutations_of(function: FunctionType) -> Iterator[Mutation]:
    """Yield the changes that the function's own source may make."""
    for definition in definitions(function):
        yield from mutations_in(definition)


def defaults(function: FunctionType) -> dict[str, Any]:
    """Return the default values of a function's parameters, by name."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    found = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    return found | (function.__kwdefaults__ or {})
