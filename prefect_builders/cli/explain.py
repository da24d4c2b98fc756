"""`prefect-builders explain`."""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import looking_into
from prefect_builders.engine.inspection import explain as trail
from prefect_builders.errors import BuildersError
from prefect_builders.incremental.plan import show_key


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
        templates = builders.templates()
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
        terminal.say("\n  ".join([heading, *each.reasons]))
