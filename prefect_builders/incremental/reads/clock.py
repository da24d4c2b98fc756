"""Stopping a builder whose results depend on the clock, until it says when they expire.

`tracking.py` checks this before each run. `clock_functions.py` recognises a reading of the clock,
and `clock_flow.py` works out whether the reading can reach a result.
"""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.declarations import CLOCK
from prefect_builders.incremental.fingerprint.homes import top_functions
from prefect_builders.incremental.fingerprint.walk import Walk
from prefect_builders.incremental.reads.clock_flow import ClockFlow
from prefect_builders.incremental.reads.clock_functions import is_clock

NO_RESULTS = frozenset({"__init__", "disconnect", "ensure_indexes", "finalize", "update_targets"})
"""The builder's methods that compute no result. What `__init__` leaves counts by its value."""


def refuse_undeclared_clock(walk: Walk) -> None:
    """Raise `ConfigurationError` if the clock may decide a result and `expires` is not set."""
    if getattr(walk.builder, "expires", None) is not None:
        return
    if places := undeclared_readings(walk):
        place = places[0]
        raise ConfigurationError(
            f"{walk.name} reads the clock {place}, so its results would go stale as time passes. "
            "Say when to build an item again, as in expires=timedelta(days=1) or "
            'expires=lambda item, result: item["due"]. If the time of building is what you '
            f'want, or it decides no result, give untracked=["{CLOCK}"]. Nothing was changed.'
        )


def undeclared_readings(walk: Walk) -> list[str]:
    """Return the places where the clock may decide a result, unless it is untracked."""
    if CLOCK in walk.untracked:
        return []
    return [*_deciding_readings(walk), *_default_factories(walk)]


def _deciding_readings(walk: Walk) -> Iterator[str]:
    """Yield the place of each reading of the clock that may decide a result."""
    functions = [node for node in walk.nodes if isinstance(node, FunctionType)]
    methods = {function: name for name, function in source_code.methods(type(walk.builder))}
    harmless = _computing_no_result(functions, methods)
    flow = ClockFlow()
    readings = []
    helpers = []
    called_by_the_engine = {*methods, *filter(inspect.isfunction, top_functions(walk.builder))}
    for function in functions:
        scope = function.__globals__ | source_code.closed_over(function)
        scope |= source_code.defaults(function)
        if function in methods and function.__code__.co_argcount:
            scope[function.__code__.co_varnames[0]] = walk.builder
        for definition in source_code.definitions(function):
            found = flow.add(definition, scope, decides=function not in harmless)
            readings += [(function.__code__.co_filename, reading) for reading in found]
            if found and function not in called_by_the_engine:
                helpers.append((function, definition))
    for helper, definition in helpers:
        flow.follow_helper(helper, definition)
    for file, reading in readings:
        if flow.may_decide(reading, set()):
            yield f"at {file}:{reading.lineno} ({linecache.getline(file, reading.lineno).strip()})"


def _computing_no_result(
    functions: list[FunctionType], methods: dict[FunctionType, str]
) -> set[FunctionType]:
    """Return the methods in `NO_RESULTS`, and the functions that only they call."""
    harmless = {function for function, name in methods.items() if name in NO_RESULTS}
    names = {function: set(_names_in(function)) for function in functions}
    while True:
        in_harmless = {name for each in harmless for name in names.get(each, ())}
        in_others = {name for each in names.keys() - harmless for name in names[each]}
        only_in_harmless = in_harmless - in_others
        helpers = {each for each in functions if each.__name__ in only_in_harmless} - harmless
        helpers -= methods.keys()  # The engine may call any method.
        if not helpers:
            return harmless
        harmless |= helpers


def _names_in(function: FunctionType) -> Iterator[str]:
    """Yield the globals, attributes and closure variables that a function's code names."""
    for code in source_code.nested(function.__code__):
        yield from (*code.co_names, *code.co_freevars)


def _default_factories(walk: Walk) -> Iterator[str]:
    """Yield the fields of dataclasses and pydantic models whose default is the present time."""
    for kind in (node for node in walk.nodes if isinstance(node, type)):
        fields: dict[str, Any] = {}
        for table in ("__dataclass_fields__", "__pydantic_fields__", "model_fields"):
            fields |= vars(kind).get(table, {})
        for name, field in fields.items():
            if is_clock(getattr(field, "default_factory", None), []):
                yield f"in the default of {kind.__qualname__}.{name}"
