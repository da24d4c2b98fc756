"""`prefect-builders plan` and `failures`, which write nothing and need no Prefect server."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Unpack

from prefect_builders.builders import Failure, Plan, Reason
from prefect_builders.builders.templates.template import Template
from prefect_builders.cli import arguments, terminal
from prefect_builders.engine.modes import is_incremental, plan_of
from prefect_builders.engine.options import check_number
from prefect_builders.engine.protocol import is_builder, name_of, stores_of
from prefect_builders.engine.queries import read_query
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.plan import show_key
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import is_graph, runnable_of
from prefect_builders.stores import as_store
from prefect_builders.workers import explained

_RARE = (Reason.REPAIRED, Reason.LOOKUP_CHANGED, Reason.FORCED, Reason.SUPERSEDED)


@dataclass(frozen=True)
class StepPlan:
    """One builder of a pipeline: what it waits for, and its plan as the stores are now."""

    builder: str
    after: list[str]
    plan: Plan | None = None
    note: str = ""


@dataclass(frozen=True)
class Failures:
    """A builder's failed items: how many, and the first of them."""

    builder: str
    failed: int
    failures: list[Failure]


def plan(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    as_json: arguments.AsJson = False,
    **flags: Unpack[arguments.PlanFlags],
) -> None:
    """Show what a run would do, and why. Nothing is written."""
    options = arguments.options_from(flags)
    options["query"] = read_query(options.get("query"))
    with terminal.output_to_stderr(as_json), explained():
        runnable = runnable_of(load(file), select, upstream, downstream)
        found: Plan | list[StepPlan]
        if is_graph(runnable):
            found = [_step_plan(runnable, name, options) for name in _builders(runnable)]
        else:
            found = plan_of(_connected(runnable), **options)
    if as_json:
        terminal.say_json(found)
    elif isinstance(found, Plan):
        terminal.say("\n".join(_plan_lines(found)))
    else:
        for step in found:
            lines = _plan_lines(step.plan) if step.plan else [f"{step.builder}: {step.note}"]
            more = f"  and whatever {' and '.join(step.after)} will change"
            terminal.say("\n".join([*lines, *[more] * bool(step.plan and step.after)]))


def _step_plan(dataflow: Any, name: str, options: dict[str, Any]) -> StepPlan:
    builder, after = dataflow.nodes[name].builder, list(dataflow.graph().needs[name])
    if is_incremental(builder) and after and not _all_exist(builder.sources):
        return StepPlan(name, after, note=f"to be planned after {' and '.join(after)}")
    narrowed = options if dataflow.takes_query(name) else options | {"query": None}
    return StepPlan(name, after, replace(plan_of(_connected(builder), **narrowed), builder=name))


def _all_exist(stores: list[Any]) -> bool:
    return all(as_store(store).exists() for store in stores)


def _plan_lines(plan: Plan) -> Iterator[str]:
    if plan.to_build is None:
        yield f"{plan.builder}: it finds its own items when it runs"
    else:
        totals = f"{plan.to_build:,} to build, {plan.to_delete:,} to delete"
        yield f"{plan.builder}: {totals}, {plan.unchanged:,} unchanged"
    if plan.calls or plan.saved:
        saved = f", {plan.saved:,} saved by the cache" * bool(plan.saved)
        yield f"  {plan.calls:,} call{'s' * (plan.calls != 1)} to make{saved}"
    for reason, count in plan.counts.items():
        if count or reason not in _RARE:
            keys = [show_key(key, 40) for key in plan.samples.get(reason, ())]
            samples = ", ".join(keys + ["…"] * (count > len(keys)))
            yield f"  {reason:<16}{count:>10,}  {samples}".rstrip()
    yield from (f"  {note}" for note in (plan.method, *plan.notes) if note)
    yield f"  {plan.kind}, in the mode {plan.mode}, because {plan.mode_reason}"


def failures(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    limit: int = 100,
    as_json: arguments.AsJson = False,
) -> None:
    """List the failed keys, with their errors and tracebacks.

    Parameters
    ----------
    limit
        List at most this many for each builder. 0 lists all.
    """
    check_number("limit", limit, least=0)
    with terminal.output_to_stderr(as_json), explained():
        runnable = runnable_of(load(file), select, upstream, downstream)
        if several := is_graph(runnable):
            builders = {n: b for n, b in _builders(runnable).items() if is_incremental(b)}
        else:
            builders = {name_of(runnable): _template(runnable)}
        found = [_failures_of(name, builder, limit) for name, builder in builders.items()]
    if as_json:
        terminal.say_json(found if several else found[0].failures)
    else:
        for each in found:
            terminal.say(f"{each.builder}: {each.failed:,} failed")
            for failure in each.failures:
                terminal.say(f"\n{show_key(failure.key)}: {failure.error}")
                terminal.say(textwrap.indent(failure.traceback.rstrip(), "  "))
    if more := sum(each.failed - len(each.failures) for each in found):
        terminal.note(f"{more:,} more are not listed. Use --limit 0 for all.")


def _failures_of(name: str, builder: Template, limit: int) -> Failures:
    records = builder.failures() if _all_exist(builder.targets) else iter(())
    listed = list(islice(records, limit or None))
    return Failures(name, len(listed) + sum(1 for _ in records), listed)


def _builders(dataflow: Any) -> dict[str, Any]:
    builders: dict[str, Any] = dataflow.builders()
    if not builders:
        raise ConfigurationError(f"{dataflow.id} has no builders, which this command is for.")
    return builders


def _connected(builder: Any) -> Any:
    if not is_builder(builder):
        raise ConfigurationError(f"this command is for builders, not a {type(builder).__name__}.")
    for store in stores_of(builder):
        as_store(store).connect_without_creating()
    return builder


def _template(builder: Any) -> Template:
    if not is_incremental(_connected(builder)):
        raise ConfigurationError(
            f"{name_of(builder)} finds its own items, so no failures are kept for it. "
            "This command is for MapBuilder, GroupBuilder and the other templates."
        )
    template: Template = builder
    return template
