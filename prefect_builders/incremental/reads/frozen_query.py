"""Refusing a query that has the present time built into it.

`query={"at": {"$gte": datetime.now() - DAY}}` is computed once, when the builder is made. In a
long-lived process, such as a watch, that time would never move.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.reads.active_guard import OUR_MODULES, frames_from, module_of
from prefect_builders.incremental.reads.clock_flow import ClockFlow

MOST_CALLERS = 4
"""Enough for a subclass's constructor, a function that makes builders, and the file's own code."""


def calling_lines() -> list[tuple[str, int]]:
    """Return the file and the line of each of the innermost calls from outside this package."""
    frames = frames_from(sys._getframe())
    outside = (frame for frame in frames if not module_of(frame).startswith(OUR_MODULES))
    return [(frame.f_code.co_filename, frame.f_lineno) for frame in islice(outside, MOST_CALLERS)]


def refuse_frozen_query(name: str, query: object, made_at: list[tuple[str, int]]) -> None:
    """Raise `ConfigurationError` if a builder's query was made from `now()`.

    A watch loads its file once, so such a query would never move. `made_at` has the
    `calling_lines` of the builder's constructor.
    """
    if not (isinstance(query, Mapping) and query):
        return
    lines = [line for line in made_at if _passes_on_the_clock(*line)]
    if lines or _has_fraction_of_a_second(query):
        file, number = (lines or made_at)[0]
        raise ConfigurationError(
            f"the query of {name} ({file}:{number}) has a time from the moment when it was "
            "made, which would stand still in a watch. Make it a function of the present time, as "
            'in query=lambda now: {"at": {"$gte": now - timedelta(days=30)}}. A function may also '
            "return a fixed query."
        )


def _passes_on_the_clock(file: str, line: int) -> bool:
    """Say whether a call on this line has a query, or an unnamed argument, made from the clock."""
    module = source_code.module_in(file)
    flow = ClockFlow()
    flow.add(module, {})
    flow.follow_calls(module)
    calls = [
        node for node in ast.walk(module) if isinstance(node, ast.Call) and node.lineno == line
    ]
    queries = [each.value for call in calls for each in call.keywords if each.arg == "query"]
    arguments = queries or [argument for call in calls for argument in call.args]
    return any(flow.comes_from_the_clock(argument, set()) for argument in arguments)


def _has_fraction_of_a_second(value: Any) -> bool:
    """Say whether the value holds a time with microseconds, other than the end of a second.

    Nobody types such a time, so it reveals a reading of the clock that was made in another file.
    """
    if isinstance(value, Mapping):
        return any(map(_has_fraction_of_a_second, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_fraction_of_a_second, value))
    return isinstance(value, datetime) and value.microsecond not in (0, 999_000, 999_999)
