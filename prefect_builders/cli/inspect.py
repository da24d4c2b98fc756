"""`prefect-builders plan` and `failures`, which write nothing and need no Prefect server."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from itertools import islice

from prefect_builders.builders import Plan, Reason
from prefect_builders.builders.base import name_of
from prefect_builders.builders.checks import check, stores_of
from prefect_builders.builders.engine.entry import keeps_books
from prefect_builders.builders.options import check_number
from prefect_builders.builders.queries import read_query
from prefect_builders.builders.report import show_key
from prefect_builders.builders.templates.template import Template
from prefect_builders.cli import arguments, terminal
from prefect_builders.deployments.loading import load
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.foreign import as_store
from prefect_builders.workers import explained

_RARE = (Reason.FORCED, Reason.SUPERSEDED)


def plan(
    file: arguments.File,
    /,
    *,
    full: arguments.Full = False,
    retry_failed: arguments.RetryFailed = False,
    query: arguments.Query = None,
    limit: arguments.Limit = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Show what a run would do, and why. Nothing is written."""
    narrow = read_query(arguments.parse_query(query))
    with terminal.output_to_stderr(as_json), explained():
        found = _template(file).plan(
            full=full, retry_failed=retry_failed, query=narrow, limit=limit
        )
    if as_json:
        terminal.say_json(found)
    else:
        terminal.say("\n".join(_plan_lines(found)))


def _plan_lines(plan: Plan) -> Iterator[str]:
    totals = f"{plan.to_build:,} to build, {plan.to_delete:,} to delete"
    yield f"{plan.builder}: {totals}, {plan.unchanged:,} unchanged"
    for reason, count in plan.counts.items():
        if count or reason not in _RARE:
            keys = [show_key(key, 40) for key in plan.samples.get(reason, ())]
            samples = ", ".join(keys + ["…"] * (count > len(keys)))
            yield f"  {reason:<16}{count:>10,}  {samples}".rstrip()


def failures(
    file: arguments.File, /, *, limit: int = 100, as_json: arguments.AsJson = False
) -> None:
    """List the failed keys, with their errors and tracebacks.

    Parameters
    ----------
    limit
        List at most this many. 0 lists all.
    """
    check_number("limit", limit, least=0)
    with terminal.output_to_stderr(as_json), explained():
        builder = _template(file)
        records = builder.failures()
        listed, more = list(islice(records, limit or None)), sum(1 for _ in records)
    if as_json:
        terminal.say_json(listed)
    else:
        terminal.say(f"{builder.name}: {len(listed) + more:,} failed")
        for failure in listed:
            terminal.say(f"\n{show_key(failure.key)}: {failure.error}")
            terminal.say(textwrap.indent(failure.traceback.rstrip(), "  "))
    if more:
        terminal.note(f"{more:,} more are not listed. Use --limit 0 for all.")


def _template(file: str) -> Template:
    builder = load(file)
    check(builder)
    if not keeps_books(builder):
        raise ConfigurationError(
            f"{name_of(builder)} finds its own items, so there are no books to look into. "
            "This command is for MapBuilder, GroupBuilder and the other templates."
        )
    for store in stores_of(builder):
        as_store(store).connect()
    template: Template = builder
    return template
