"""`prefect-builders explain`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import looking_into
from prefect_builders.engine.inspection import explain as trail
from prefect_builders.engine.inspection.reasons import Explanation
from prefect_builders.errors import BuildersError
from prefect_builders.incremental.plan import show_key

LONGEST_VALUE = 300


def explain(
    file: arguments.File,
    key: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Say why a document is stale, or is not, and follow it up a pipeline.

    Parameters
    ----------
    key
        Its key: text, a number, an ObjectId's 24 digits, a UUID, a date, or Extended JSON.
    """
    keys = trail.readings_of(key)
    with looking_into(file, as_json, select, upstream, downstream) as builders:
        templates = builders.require_templates()
        found = trail.explain(templates, keys, set(filter(builders.awaits_sources, templates)))
    if not found:
        raise BuildersError(
            f"no item or document has the key {key}, however it is read "
            f"(builders searched: {', '.join(templates)})."
        )
    if as_json:
        terminal.say_json(found)
        return
    for each in found:
        heading = f"{each.builder} {show_key(each.key)}: {each.state}"
        terminal.say("\n  ".join([heading, *each.reasons, *values_of(each)]))


def values_of(explanation: Explanation) -> Iterator[str]:
    """Yield a line for the item's source, for each look-up, and for each of its documents."""
    source = explanation.source
    if isinstance(source, list):  # whose members may be known by their `_id` alone
        for member in source:
            yield f"source: {show_key(member, LONGEST_VALUE)}"
    elif source is not None:
        yield f"source: {_in_a_line(source)}"
    for name, answer in explanation.lookups.items():
        yield f"look-up {name!r}: {_in_a_line(answer)}"
    for document in explanation.target:
        yield f"target: {_in_a_line(document)}"


def _in_a_line(value: Any) -> str:
    """Write a value on one line. A document goes without its `_id`, which would only take room."""
    if isinstance(value, dict):
        value = {name: each for name, each in value.items() if name != "_id"}
    return show_key(value, LONGEST_VALUE)
