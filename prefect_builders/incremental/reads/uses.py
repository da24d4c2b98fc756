"""Which of the stores that a builder can reach its code reads, as far as that code shows.

A store counts unless the code only writes it. `guard` stops any read that is missed here.

`tracking.py` adds these stores to the fingerprint. The answer is read from the bytecode:
`rates.query()` is a read of `rates`, whereas `rates.update(...)` and `if rates:` are not.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint.declarations import untracked_by
from prefect_builders.incremental.fingerprint.parameters import parameters
from prefect_builders.incremental.fingerprint.walk import Walk
from prefect_builders.stores import is_store

NO_READS = frozenset(
    {"update", "remove_docs", "put", "delete", "ensure_index", "connect", "close"}
    | {"key", "last_updated_field", "last_updated_type", "name", "collection_name", "_lu_func"}
)
"""The methods and attributes of a store that reveal none of its documents."""

NO_RESULTS = frozenset({"__init__", "ensure_indexes", "finalize", "prechunk"})
"""Methods whose code is passed over. `guard` notes what a constructor really reads."""
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR", "LOAD_METHOD")
_TESTS = ("POP_JUMP", "TO_BOOL")
MAX_DEPTH = 4
MAX_BREADTH = 100
"""How far an untracked value is searched for stores: levels down, and members at each level."""


def stores_read(walk: Walk) -> Iterator[tuple[str, Any]]:
    """Yield each store that the code reads, with the name that `untracked` would take for it.

    A store may come twice.
    """
    builder = walk.builder
    codes = [node.__code__ for node in walk.nodes if isinstance(node, FunctionType)]
    codes = [code for code in codes if code.co_name not in NO_RESULTS]
    for slot, present, _ in walk.counted.values():
        for store in present.stores:
            if (slot.name, id(store)) not in walk.stores or slot.name == "lookups":
                continue
            names = [name for name, held in _held(slot.name, slot.value) if held is store]
            if names:
                read = any(_reads(code, name) for code in codes for name in names)
            else:  # In a list or a dict, it has no name to look for.
                read = not _is_among(store, walk.sources)
                read = read and any(_reads(code, slot.name, any_use=True) for code in codes)
            if read:
                yield slot.name, store
    # The fingerprint passes over the source where `get_items` uses it.
    source = vars(builder).get("source")
    if is_store(source) and "source" not in untracked_by(builder):
        methods = [code for code in codes if code.co_name == "get_items"]
        if any(_reads(code, "source") for code in methods):
            yield "source", source


def _is_among(store: Any, stores: list[Any]) -> bool:
    return any(store is each for each in stores)


def _held(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return a value and its attributes, each under the name that code has for it."""
    attributes = {} if is_store(value) else getattr(value, "__dict__", {})
    return [(name, value), *attributes.items()]


def _reads(code: CodeType, name: str, any_use: bool = False) -> bool:
    """Say whether the code does more with the value called `name` than test it or write to it."""
    if any(_reads(inner, name, any_use) for inner in code.co_consts if type(inner) is CodeType):
        return True
    if name not in (*code.co_names, *code.co_varnames, *code.co_freevars):
        return False
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for step, following in pairwise(steps):
        if not any(load in step.opname for load in _LOADS):
            continue
        *earlier, last = _names_loaded_by(step)
        if name in earlier:
            return True
        if last == name and (any_use or not _only_writes_or_tests(following)):
            return True
    return False


def _names_loaded_by(step: dis.Instruction) -> tuple[Any, ...]:
    """Return the names that an instruction loads. Since Python 3.13, there can be two."""
    if type(step.argval) is tuple and step.argval:
        return step.argval
    return (step.argval,)


def _only_writes_or_tests(step: dis.Instruction) -> bool:
    """Say whether an instruction leaves the content of the store before it unread."""
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return step.argval in NO_READS
    return step.opname.startswith(_TESTS)


def stores_exempt(walk: Walk) -> Iterator[Any]:
    """Yield the stores in the values that `untracked` names."""
    names = untracked_by(walk.builder)
    if not names:
        return
    scopes = [parameters(walk.builder), *map(_variables, walk.nodes)]
    scopes += [getattr(slot.value, "__dict__", {}) for slot, _, _ in walk.counted.values()]
    for scope in scopes:
        for name, value in list(scope.items()):
            if {name, str(name).lstrip("_")} & names:
                yield from _stores_in(value, MAX_DEPTH)


def _variables(node: Any) -> dict[str, Any]:
    """Return the variables that a function, a class or a module can see, by name."""
    if not isinstance(node, FunctionType):
        return dict(vars(node))
    found = dict(node.__globals__)
    for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            found[name] = cell.cell_contents
    named = node.__code__.co_varnames[: node.__code__.co_argcount]
    defaults = zip(reversed(named), reversed(node.__defaults__ or ()), strict=False)
    return found | dict(defaults) | (node.__kwdefaults__ or {})


def _stores_in(value: Any, depth: int) -> Iterator[Any]:
    """Yield the stores in a value's members and attributes, down to `depth` levels."""
    if is_store(value):
        yield value
    elif depth and not isinstance(value, ModuleType):
        members: Iterable[Any] = ()
        if isinstance(value, dict):
            members = value.values()
        elif isinstance(value, list | tuple | set):
            members = value
        attributes = getattr(value, "__dict__", {}).values()
        for each in islice(chain(members, attributes), MAX_BREADTH):
            yield from _stores_in(each, depth - 1)
