"""`prefect-builders failures`."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from itertools import islice

from prefect_builders.builders import Failure
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import all_exist, looking_into
from prefect_builders.engine.options import check_number
from prefect_builders.incremental.plan import show_key


@dataclass(frozen=True)
class Failures:
    """A builder's failed items: how many, and the first of them."""

    builder: str
    failed: int
    failures: list[Failure]


def failures(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    limit: int = 100,
    as_json: arguments.AsJson = False,
) -> int:
    """List the failed keys, with their errors and tracebacks. Exit with 1 if there are any.

    Parameters
    ----------
    limit
        List at most this many for each builder. 0 lists all.
    """
    check_number("limit", limit, least=0)
    with looking_into(file, as_json, select, upstream, downstream) as builders:
        found = [
            _failures_of(name, each, limit) for name, each in builders.require_templates().items()
        ]
    if as_json:
        terminal.say_json(found if builders.dataflow else found[0].failures)
    else:
        for each in found:
            terminal.say(f"{each.builder}: {each.failed:,} failed")
            for failure in each.failures:
                terminal.say(f"\n{show_key(failure.key)}: {failure.error}")
                terminal.say(textwrap.indent(failure.traceback.rstrip(), "  "))
    if more := sum(each.failed - len(each.failures) for each in found):
        terminal.note(f"{more:,} more are not listed. Use --limit 0 for all.")
    return int(any(each.failed for each in found))


def _failures_of(name: str, builder: IncrementalBuilder, limit: int) -> Failures:
    records = builder.failures() if all_exist(builder.targets) else iter(())
    listed = list(islice(records, limit or None))
    return Failures(name, len(listed) + sum(1 for _ in records), listed)
