"""`prefect-builders plan`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

from prefect_builders.builders import Options, Plan, Reason
from prefect_builders.cli import arguments, terminal
from prefect_builders.cli.looking import Builders, looking_into
from prefect_builders.cli.verify import difference_lines
from prefect_builders.engine.checks import why_held
from prefect_builders.engine.door import define, is_incremental
from prefect_builders.engine.inspection.audit import Audit, preview
from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.options import check_number
from prefect_builders.engine.queries import read_query
from prefect_builders.incremental.plan import show_key

_WORDS = {
    "differs": "would change",
    "missing": "would be added",
    "extra": "would be deleted or orphaned",
    "failed": "would fail",
}
_RARE = (
    Reason.EXPIRED,
    Reason.REPAIRED,
    Reason.LOOKUP_CHANGED,
    Reason.FORCED,
    Reason.KEPT,
    Reason.SUPERSEDED,
)


@dataclass(frozen=True)
class StepPlan:
    """One builder of a pipeline: what it waits for, and its plan as the stores are now."""

    builder: str
    after: list[str]
    plan: Plan | None = None
    note: str = ""
    diff: Audit | None = None


def plan(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    diff: int | None = None,
    as_json: arguments.AsJson = False,
    **flags: Unpack[arguments.PlanFlags],
) -> None:
    """Show what a run would do, and why. Nothing is written.

    Parameters
    ----------
    diff
        Compute this many of the items that each builder would build or remove, and show how their
        documents would change.
    """
    check_number("diff", diff, least=1)
    options = arguments.options_from(flags)
    options["query"] = read_query(options.get("query"))
    with looking_into(file, as_json, select, upstream, downstream) as builders:
        if diff:
            builders.require_templates()
        steps = [_step_plan(builders, name, options, diff) for name in builders.by_name]
    if not as_json:
        terminal.say("\n".join(line for step in steps for line in _step_lines(step)))
    elif builders.dataflow:
        terminal.say_json(steps)
    else:
        whole = asdict(steps[0])
        terminal.say_json(whole["plan"] | ({"diff": whole["diff"]} if diff else {}))


def _step_plan(
    builders: Builders, name: str, options: dict[str, Any], diff: int | None
) -> StepPlan:
    builder = builders.by_name[name]
    after = builders.after(name)
    if is_incremental(builder) and builders.awaits_sources(name):
        return StepPlan(name, after, note=f"to be planned after {' and '.join(after)}")
    if builders.dataflow and not builders.dataflow.takes_query(name):
        options = options | {"query": None}
    found = plan_of(builder, Options(**options))
    found = replace(found, notes=(*found.notes, *why_held(define(builder))))
    step = StepPlan(name, after, replace(found, builder=name) if builders.dataflow else found)
    if not (diff and is_incremental(builder)):
        return step
    with terminal.progress_bars() as show:
        return replace(step, diff=preview(builder, Options(**options), diff, show))


def _step_lines(step: StepPlan) -> Iterator[str]:
    if not step.plan:
        yield f"{step.builder}: {step.note}"
        return
    yield from _plan_lines(step.plan)
    if step.after:
        yield f"  and whatever {' and '.join(step.after)} will change"
    if diff := step.diff:
        yield f"{step.builder}: {diff.differing:,} of {diff.compared:,} tried would differ"
        yield from difference_lines(diff, _WORDS)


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
    yield f"  a {plan.kind} builder, whose mode is {plan.mode!r} because {plan.mode_reason}"
