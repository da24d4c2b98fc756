"""What a builder's methods do with its attributes, read from their code.

A hand-written builder may pass state from one method to another. The engine asks here before it
puts two such methods in different processes.

For example, if `process_item` does `self.seen += 1` and `finalize` reads `self.seen`, then
`changed(builder, "process_item")` and `mentioned(builder, "finalize")` both have "seen".
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping, MutableSequence, MutableSet
from functools import cached_property
from types import CodeType, FunctionType

from prefect_builders.engine.adapter import LIBRARIES
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.changes import MISSING
from prefect_builders.incremental.fingerprint.mutations import Mutation, MutationKind
from prefect_builders.stores import is_store

PROCESSING = ("process_item", "unary_function", "batch_function")
WORKING = ("get_items", *PROCESSING, "update_targets")
CONTAINERS = (MutableMapping, MutableSequence, MutableSet)


def owner_of(builder: object, method: str) -> str:
    """Return the top-level package whose class defines the method that the builder uses."""
    if method in vars(builder):
        return ""
    bases = (base for base in type(builder).__mro__ if method in vars(base))
    return next(bases, object).__module__.partition(".")[0]


def overrides(builder: object, method: str) -> bool:
    """Say whether the method is the user's, and not a library's."""
    return owner_of(builder, method) not in (*LIBRARIES, "builtins")


def mentioned(builder: object, *methods: str) -> set[str]:
    """Return the names that are used by these methods, or by the methods that they call."""
    return {
        name
        for _, function in reachable(type(builder), methods)
        for name in names_in(function.__code__)
    }


def changed(builder: object, *methods: str) -> set[str]:
    """Return the builder's attributes that these methods may change, without stores and caches."""
    names = set()
    for method, function in reachable(type(builder), methods):
        if isinstance(getattr(type(builder), method), cached_property):
            continue
        name_of_self = source_code.first_parameter(function.__code__)
        for mutation in source_code.mutations_of(function):
            if mutation.variable == name_of_self and mutation.attributes:
                names.add(mutation.attributes[0])
    return {name for name in names if not is_store(vars(builder).get(name))}


def changed_on_the_class(builder: object, methods: Iterable[FunctionType]) -> set[str]:
    """Return the attributes of the builder's class that these methods may change."""
    return {
        mutation.attributes[-1]
        for method in methods
        for mutation in source_code.mutations_of(method)
        if mutation.attributes and _changes_the_class(mutation, method, builder)
    }


def _changes_the_class(mutation: Mutation, method: FunctionType, builder: object) -> bool:
    """Return whether a method's change of an attribute is one of the builder's class."""
    name = mutation.attributes[-1]
    if mutation.kind is MutationKind.ASSIGNS:
        is_own = mutation.assigns_attribute_of(source_code.first_parameter(method.__code__))
        return not is_own and hasattr(type(builder), name)
    return name not in vars(builder) and may_be_a_container(getattr(type(builder), name, MISSING))


def may_be_a_container(value: object) -> bool:
    """Say whether a value is a container, or is None and so may be one when the method runs."""
    return value is None or isinstance(value, CONTAINERS)


def reachable(kind: type, methods: tuple[str, ...]) -> Iterator[tuple[str, FunctionType]]:
    """Yield the name and function of each of these methods, and of each one that they may call."""
    defined = list(source_code.methods(kind))
    seen = set(methods)
    waiting = list(methods)
    while waiting:
        wanted = waiting.pop()
        for name, function in defined:
            if name == wanted:
                yield name, function
                called = names_in(function.__code__) - seen - {"__init__"}
                seen |= called
                waiting += called


def names_in(code: CodeType) -> set[str]:
    """Return the code's names, and also its strings, which `getattr` may use as names."""
    names: set[str] = set()
    for each in source_code.nested(code):
        names.update(each.co_names)
        names.update(constant for constant in each.co_consts if isinstance(constant, str))
    return names
