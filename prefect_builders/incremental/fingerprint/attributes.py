"""Which of a builder's parameters and attributes can decide its results."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.parameters import parameters
from prefect_builders.incremental.fingerprint.settings import (
    BOOKKEEPING,
    DECISIVE,
    EXPECTED_READS,
    OPERATIONAL,
    is_connection,
)
from prefect_builders.incremental.fingerprint.syntax import Syntax

_BY_TEXT = ("getattr", "vars")


@dataclass
class Use:
    """What the code met so far does with builders."""

    words: set[str] = field(default_factory=set)
    """Whatever it may read from any object."""
    attributes: set[str] = field(default_factory=set)
    """The `words` that are written as attributes, and not as text."""
    passed: set[str] = field(default_factory=set)
    """The variables and attributes that it does something else with than call them."""
    uncalled: set[str] = field(default_factory=set)
    """The `words` without methods: `store.query(...)` is no read of a setting."""
    own_reads: set[str] = field(default_factory=set)
    """What methods read from `self` for a purpose of their own."""
    run_words: set[str] = field(default_factory=set)
    """The `words` and parts of f-strings outside constructors, whose effects show in attributes."""
    altered: set[str] = field(default_factory=set)
    computes_import: bool = False
    """These two are as in `Syntax`."""
    computes_variable: bool = False
    """Whether it reads an environment variable whose name is not written out."""
    imported: set[str] = field(default_factory=set)
    """What it takes from modules while it runs."""
    handed_on: bool = False
    """Whether other code than its methods gets the builder, and so may read anything."""

    def add(self, syntax: Syntax, method: str | None) -> None:
        """Note a function, with its name if it is a builder's method."""
        expected = EXPECTED_READS.get(method or "", frozenset())
        by_text = "__dict__" in syntax.words or any(use[0] in _BY_TEXT for use in syntax.uses)
        self.words |= syntax.words | syntax.texts
        self.attributes |= syntax.words
        self.passed |= syntax.passed
        if method != "__init__":
            self.run_words |= syntax.words | syntax.texts | syntax.fragments
        self.altered |= syntax.altered
        self.computes_import |= syntax.computes_import or syntax.computed.any_module
        self.computes_variable |= syntax.computed.any_environment_variable
        self.imported.update(name for _, _, taken in syntax.imports for name in taken)
        self.uncalled |= (syntax.words - syntax.called) - expected
        self.uncalled |= syntax.texts - expected if by_text else set()
        if method:
            self.own_reads |= syntax.own_reads - expected if method != "__init__" else set()
            self.handed_on |= syntax.hands_on_self

    def reads_setting(self, name: str) -> bool:
        return name in self.own_reads or (self.handed_on and name in self.uncalled)


def counted(builder: Any, use: Use) -> Iterator[tuple[str, Slot]]:
    """Each parameter or attribute that counts, with the word for it."""
    kind, given, held = type(builder), parameters(builder), vars(builder)
    declared = {name for base in source_code.users_classes(kind) for name in vars(base)}
    overwritten = _set_by_connect(kind)
    for name in sorted({*given, *held, *OPERATIONAL, *DECISIVE}):
        if name in OPERATIONAL:
            counts = use.reads_setting(name) and (name in held or hasattr(kind, name))
        elif name in DECISIVE:
            counts = bool(held.get(name, given.get(name, getattr(kind, name, None))))
        elif name in given:
            counts = True
        elif name in overwritten:
            counts = is_connection(held[name])
        elif (name in BOOKKEEPING or name.startswith("build_")) and not _is_users(builder, name):
            counts = False
        else:
            method = callable(getattr(kind, name, None))
            read = use.handed_on or unmangled(kind, name) in use.words
            counts = read or method or name in declared
        if counts:
            default = given.get(name, inspect.getattr_static(kind, name, None))
            word = "parameter" if name in given else "attribute"
            yield word, Slot(builder, name, held.get(name, default))


def _is_users(builder: Any, name: str) -> bool:
    """Whether the user's class assigns the attribute."""
    return any(
        source_code.is_attribute_store(node) and node.attr == name
        for _, function in source_code.methods(type(builder))
        if name in function.__code__.co_names
        for definition in source_code.definitions(function)
        for node in ast.walk(definition)
    )


def _set_by_connect(kind: type) -> set[str]:
    """The attributes that `connect` assigns first thing, so that no earlier value can matter."""
    function = dict(reversed(list(source_code.methods(kind)))).get("connect")
    found, read = set[str](), set[str]()
    for definition in source_code.definitions(function) if function else ():
        for statement in definition.body if isinstance(definition.body, list) else ():
            if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr):
                break
            nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute)]
            read |= {node.attr for node in nodes if isinstance(node.ctx, ast.Load)}
            own = [node for node in nodes if getattr(node.value, "id", "") == "self"]
            found |= {node.attr for node in own if node.attr not in read}
    return found


def unmangled(kind: type, name: str) -> str:
    """A private attribute as its class spells it, without the name of that class."""
    for base in kind.__mro__ if "__" in name else ():
        if name.startswith(prefix := f"_{base.__name__.lstrip('_')}__"):
            return name[len(prefix) - 2 :]
    return name
