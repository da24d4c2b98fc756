"""A run that only looks: it shows what a run would do, and whether each target is fresh."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from prefect.logging import get_run_logger

from prefect_builders.engine.inspection.status import check_problems
from prefect_builders.engine.modes import is_incremental
from prefect_builders.engine.options import Scope, options_in
from prefect_builders.flows import status_page
from prefect_builders.flows.markdown import table, text
from prefect_builders.flows.publishing import save_summary
from prefect_builders.flows.status_page import FRESH, Status
from prefect_builders.flows.summary import Inputs, inputs_of, sentence
from prefect_builders.incremental.plan import Plan, Reason, show_key
from prefect_builders.stores.maggma.adapter import as_store
from prefect_builders.workers import explained


@dataclass(frozen=True)
class Look:
    """A builder to look at. `after` names all the builders that it waits for."""

    builder: Any
    label: str
    """Its name on status pages."""
    after: frozenset[str] = frozenset()


def plan_only(name: str, looks: Mapping[str, Look], inputs: Inputs) -> tuple[dict[str, Plan], str]:
    """The plans by name, and the same in words. `looks` is in the order of a run."""
    given = {n: getattr(inputs.options, n) for n in options_in(Scope.PLAN)}
    # With other options or parameters, a plan does not say whether the target is fresh.
    usual = not (inputs.changed or any(given.values()))
    plans, statuses = dict[str, Plan](), dict[str, Status]()
    for each, look in looks.items():
        waits = sorted(before for before in look.after if statuses[before].verdict != FRESH)
        if not is_incremental(look.builder):
            statuses[each] = Status("Not known: it finds its own items, so only a run can tell")
            continue
        try:
            plan = _plan(look, given, bool(waits))
        except Exception as error:
            if usual:
                status_page.post(look.label, look.builder.targets, status_page.after_error(error))
            raise
        if plan:
            plans[each] = replace(plan, builder=each)
        statuses[each] = _status(plan, waits, check_problems(look.builder) if plan else [])
        if usual:
            status_page.post(look.label, look.builder.targets, statuses[each])
    lines = ["Nothing was written.", *(f"{n}: {s.verdict}" for n, s in statuses.items())]
    get_run_logger().info("%s", message := "\n".join(lines))
    sections = [p for n, s in statuses.items() for p in (f"### {text(n)}", s.verdict, *s.details)]
    save_summary(name, "\n\n".join([lines[0], *sections, *inputs_of(inputs)]))
    return plans, message


def _plan(look: Look, options: dict[str, Any], waits: bool) -> Plan | None:
    """None if its sources are yet to be made. Later builders read other kinds of document."""
    with explained():
        if waits and not all(as_store(store).exists() for store in look.builder.sources):
            return None
        plan: Plan = look.builder.plan(**options | ({"query": None} if look.after else {}))
        return plan


def _status(plan: Plan | None, waits: list[str], checks: list[str]) -> Status:
    reasons, details = [], []
    if plan:
        counts = {"to build": plan.to_build, "to delete": plan.to_delete}
        counts["failed"] = plan.counts.get(Reason.FAILED, 0)
        reasons = [f"{count:,} {words}" for words, count in counts.items() if count]
        rows = [
            [
                reason,
                f"{count:,}",
                ", ".join(text(show_key(k, 40)) for k in plan.samples.get(reason, ())),
            ]
            for reason, count in plan.counts.items()
            if count
        ]
        details = [
            table(
                ["items", "count", "first keys"], [["unchanged", f"{plan.unchanged:,}", ""], *rows]
            )
        ]
        details += map(sentence, plan.notes)
    if checks:
        reasons.append("a check has not passed")
        details += map(sentence, checks)
    if waits:
        reasons.append("waiting on an earlier builder")
        details.append(f"It waits on {', '.join(map(text, waits))}.")
    return Status(f"Not fresh: {', '.join(reasons)}" if reasons else FRESH, details)
