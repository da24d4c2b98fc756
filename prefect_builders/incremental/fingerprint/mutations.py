"""The one answer to the question of what a piece of code may change.

The answer is read from the syntax, because it is needed before the code has run: to choose the
processes in which a hand-written builder runs, and to decide which values a worker must be sent.
What a run has really changed is observed in `changes`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

_CONTAINER_METHODS = {*dir(list), *dir(dict), *dir(set)}
_READ_ONLY_METHODS = {*dir(tuple), *dir(frozenset), *dir(Mapping)}
_ALTERING_METHODS = _CONTAINER_METHODS - _READ_ONLY_METHODS


class MutationKind(Enum):
    """The ways in which code changes something outside its own local variables."""

    REBINDS = auto()
    """It declares a variable `global` or `nonlocal`."""
    ASSIGNS = auto()
    """It sets an attribute, as in `a.b = 1`."""
    DELETES = auto()
    """It deletes an attribute, as in `del a.b`."""
    ALTERS = auto()
    """It changes an object in place, as in `a[k] = 1`, `a.append(1)` or `a.b += [1]`."""


@dataclass(frozen=True)
class Mutation:
    """One change, with the path to the thing that is changed. Subscripts are left out of the path.

    Attributes
    ----------
    variable : str
        The `a` of `a.b[k].c`. It is empty if the path starts at anything but a variable.
    attributes : tuple of str
        The `b` and `c` of `a.b[k].c`.
    called : str
        The `f` of `f().b`, if the path starts at the result of a call.
    """

    kind: MutationKind
    variable: str
    attributes: tuple[str, ...] = ()
    called: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        """Every name on the path. Each of them holds something that has changed."""
        if self.variable:
            return (self.variable, *self.attributes)
        return self.attributes

    def assigns_attribute_of(self, variable: str | None) -> bool:
        """Return whether the change is a plain `variable.attribute = ...`."""
        is_direct = self.variable == variable and len(self.attributes) == 1
        return is_direct and self.kind is MutationKind.ASSIGNS


def mutations_in(tree: ast.AST) -> Iterator[Mutation]:
    """Yield the changes that any code in the tree may make."""
    for node in ast.walk(tree):
        yield from mutations_by(node)


def mutations_by(node: object) -> Iterator[Mutation]:
    """Yield the changes that one node makes by itself, without those of the nodes inside it."""
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            for name in names:
                yield Mutation(MutationKind.REBINDS, name)
        case ast.Attribute(ctx=ast.Store()):
            yield _mutation_of(node, MutationKind.ASSIGNS)
        case ast.Attribute(ctx=ast.Del()):
            yield _mutation_of(node, MutationKind.DELETES)
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            yield _mutation_of(node, MutationKind.ALTERS)
        case ast.AugAssign(target=ast.Attribute() as target):
            yield _mutation_of(target, MutationKind.ALTERS)
        case ast.Call(ast.Attribute(owner, method)) if method in _ALTERING_METHODS:
            yield _mutation_of(owner, MutationKind.ALTERS)


def _mutation_of(target: ast.expr, kind: MutationKind) -> Mutation:
    attributes: tuple[str, ...] = ()
    while isinstance(target, ast.Attribute | ast.Subscript):
        if isinstance(target, ast.Attribute):
            attributes = (target.attr, *attributes)
        target = target.value
    match target:
        case ast.Name(variable):
            return Mutation(kind, variable, attributes)
        case ast.Call(ast.Name(called) | ast.Attribute(_, called)):
            return Mutation(kind, "", attributes, called)
    return Mutation(kind, "", attributes)
