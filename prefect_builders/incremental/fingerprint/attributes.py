"""Which of a builder's parameters and attributes can decide its results.

A constructor's parameter counts, unless it is one of the `OPERATIONAL` settings. Most other
attributes count only if some code reads them. So the walk gathers a `NameUsage` from the code, and
then asks `counted_attributes`.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.mutations import MutationKind, mutations_in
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
class NameUsage:
    """The names that all the code visited so far uses, and how it uses them."""

    words: set[str] = field(default_factory=set)
    """The attribute names and string constants in the code. Each may name something it reads."""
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
    """The variables and attributes that the code assigns, or changes in place."""
    computes_import: bool = False
    """Whether the code imports a module whose name is not written out."""
    computes_variable: bool = False
    """Whether it reads an environment variable whose name is not written out."""
    imported: set[str] = field(default_factory=set)
    """The names that `from ... import` statements inside functions take."""
    handed_on: bool = False
    """Whether other code than its methods gets the builder, and so may read anything."""

    def add(self, syntax: Syntax, method: str | None) -> None:
        """Add a function's names. `method` is its name, if it is a builder's method."""
        self.words |= syntax.words | syntax.texts
        self.attributes |= syntax.words
        self.passed |= syntax.passed
        self.altered |= syntax.altered
        self.computes_import |= syntax.computes_import or syntax.computed.any_module
        self.computes_variable |= syntax.computed.any_environment_variable
        self.imported.update(name for each in syntax.imports for name in each.taken)
        expected = EXPECTED_READS.get(method or "", frozenset())
        self.uncalled |= syntax.words - syntax.called - expected
        if "__dict__" in syntax.words or any(name in _BY_TEXT for name, *_ in syntax.uses):
            self.uncalled |= syntax.texts - expected  # Any string may name an attribute.
        if method != "__init__":
            self.run_words |= syntax.words | syntax.texts | syntax.fragments
        if method:
            self.handed_on |= syntax.hands_on_self
        if method and method != "__init__":
            self.own_reads |= syntax.own_reads - expected

    def reads_setting(self, name: str) -> bool:
        """Say whether the user's code may read this setting for a purpose of its own."""
        return name in self.own_reads or (self.handed_on and name in self.uncalled)


def counted_attributes(builder: object, usage: NameUsage) -> Iterator[tuple[str, Slot]]:
    """Yield the role, "parameter" or "attribute", and the slot of each value that counts."""
    kind = type(builder)
    given = parameters(builder)
    held = vars(builder)
    declared = {name for base in source_code.users_classes(kind) for name in vars(base)}
    overwritten = _set_by_connect(kind)
    for name in sorted({*given, *held, *OPERATIONAL, *DECISIVE}):
        if name in OPERATIONAL:
            counts = usage.reads_setting(name) and (name in held or hasattr(kind, name))
        elif name in DECISIVE:
            counts = bool(held.get(name, given.get(name, getattr(kind, name, None))))
        elif name in given:
            counts = True
        elif name in overwritten:
            counts = is_connection(held[name])
        elif _is_engines_attribute(kind, name):
            counts = False
        else:
            replaces_method = callable(getattr(kind, name, None))
            is_read = usage.handed_on or unmangled(kind, name) in usage.words
            counts = is_read or replaces_method or name in declared
        if counts:
            default = given.get(name, inspect.getattr_static(kind, name, None))
            role = "parameter" if name in given else "attribute"
            yield role, Slot(builder, name, held.get(name, default))


def _is_engines_attribute(kind: type, name: str) -> bool:
    """Return whether the attribute has a name of the engine's, and no user's method assigns it."""
    if not (name in BOOKKEEPING or name.startswith("build_")):
        return False
    for _, function in source_code.methods(kind):
        if name not in function.__code__.co_names:
            continue  # This spares parsing the method.
        for mutation in source_code.mutations_of(function):
            if mutation.kind is MutationKind.ASSIGNS and mutation.attributes[-1] == name:
                return False
    return True


def _set_by_connect(kind: type) -> set[str]:
    """Return the attributes that `connect` sets first thing, so that no earlier value matters."""
    connects = [function for name, function in source_code.methods(kind) if name == "connect"]
    if not connects:
        return set()
    assigned: set[str] = set()
    read: set[str] = set()
    for definition in source_code.definitions(connects[0]):
        if isinstance(definition, ast.Lambda):
            continue
        for statement in definition.body:
            if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr):
                break  # After a branch or a loop, an assignment may not happen.
            for node in ast.walk(statement):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    read.add(node.attr)
            for mutation in mutations_in(statement):
                if mutation.assigns_attribute_of("self") and mutation.attributes[0] not in read:
                    assigned.add(mutation.attributes[0])
    return assigned


def unmangled(kind: type, name: str) -> str:
    """Return a private attribute's name as its class spells it: `__rate` for `_Scale__rate`."""
    if "__" not in name:
        return name
    for base in kind.__mro__:
        prefix = f"_{base.__name__.lstrip('_')}"
        if name.startswith(f"{prefix}__"):
            return name.removeprefix(prefix)
    return name
