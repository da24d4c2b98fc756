"""Which docstrings and annotations count in a fingerprint, because some code may read them.

The walk calls `count_documentation` after it has visited the code. A function that is only ever
called keeps its docstring out of the fingerprint. One that is handed to other code, as in
`make_tool(function)`, does not.
"""

from __future__ import annotations

from types import FunctionType, ModuleType

from prefect_builders.incremental.fingerprint import (
    documentation,
    source_code,
)
from prefect_builders.incremental.fingerprint.changes import (
    Slot,
)
from prefect_builders.incremental.fingerprint.entries import EntryRecorder
from prefect_builders.incremental.fingerprint.origins import title_of


def count_documentation(walk: EntryRecorder) -> None:
    """Count the docstrings and annotations that the code, or a library, may look at."""
    introspects = _uses_introspection(walk)
    passed_on = _code_passed_on(walk)
    for node in list(walk.nodes):
        if isinstance(node, FunctionType):
            counts = introspects or id(node) in passed_on
        elif isinstance(node, type):
            counts = introspects or not walk.is_part_of_a_builder(node)
        else:
            counts = introspects and isinstance(node, ModuleType)
        if counts and id(node) not in walk.documented:
            walk.documented.add(id(node))
            _count_documentation_of(walk, node, documentation.documentation_of(node))
        if isinstance(node, FunctionType) and walk.is_first_visit(node, "<locals>"):
            _count_documentation_of(walk, node, documentation.inner_documentation(node))


def _uses_introspection(walk: EntryRecorder) -> bool:
    """Say whether any visited code uses `inspect`, `__doc__` or the like."""
    if (walk.usage.words | walk.usage.imported) & documentation.INTROSPECTION:
        return True
    return any(documentation.is_introspection(slot.value) for slot in walk.slots)


def _code_passed_on(walk: EntryRecorder) -> set[int]:
    """Return the ids of the functions and classes that are passed around, and not only called."""
    ids: set[int] = set()
    for value in walk.counted.values():
        is_function = source_code.function_behind(value.slot.value) is not None
        if value.slot.name in walk.usage.passed or not is_function:
            ids.update(id(node) for node in value.original.code)
    # The builder's own function is passed to us, and we only call it.
    for function in walk.top_functions:
        if getattr(function, "__name__", "") not in walk.usage.passed:
            ids.discard(id(function))
    return ids


def _count_documentation_of(walk: EntryRecorder, node: object, texts: object) -> None:
    if texts:
        key = str(walk.number(node))  # so that two functions cannot swap their docstrings
        walk.count(f"documentation of {title_of(node)}", Slot(None, "", texts), key)
