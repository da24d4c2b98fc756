"""A run with `plan_only` on, which shows what a run would do and whether each target is fresh.

It writes nothing to the stores. It updates the status pages, and saves a summary.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from prefect.logging import get_run_logger

from prefect_builders.engine.door import define, is_incremental
from prefect_builders.engine.encrypted_fields import check_recorded_fields
from prefect_builders.engine.inspection.plans import plan_of
from prefect_builders.engine.options import Options, Scope, options_in
from prefect_builders.flows.cards import save_summary
from prefect_builders.flows.markdown import table, text
from prefect_builders.flows.summary import Inputs, inputs_of, sentence
from prefect_builders.flows.verdicts import UNREACHABLE, VerdictReporter
from prefect_builders.incremental.plan import Plan, show_key
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.workers import explained

NOTHING_WRITTEN = "Nothing was written."
HAND_WRITTEN = "It finds its own items, so this is the verdict as of its last run."


@dataclass(frozen=True)
class FlowBuilder:
    """One of the builders of a flow run.

    Attributes
    ----------
    builder : Builder
        The builder as the code has it. The verdict is about this one.
    chosen : Builder
        The builder with this run's parameters. The plan is about this one.
    label : str
        Its name on status pages.
    after : set of str
        All the builders that it waits for.
    """

    builder: UserBuilder
    chosen: UserBuilder
    label: str
    after: frozenset[str] = frozenset()


def plan_only(
    name: str, builders: Mapping[str, FlowBuilder], inputs: Inputs
) -> tuple[dict[str, Plan], str]:
    """Return the plans by name, and the verdicts in words. `builders` is in the order of a run."""
    options = {option: getattr(inputs.options, option) for option in options_in(Scope.PLAN)}
    plans: dict[str, Plan] = {}
    not_fresh: list[str] = []
    lines = [NOTHING_WRITTEN]
    sections = [NOTHING_WRITTEN]
    for each, member in builders.items():
        waiting_on = [earlier for earlier in not_fresh if earlier in member.after]
        reporter = VerdictReporter(member.builder, member.label, waiting_on)
        details = [] if is_incremental(member.builder) else [HAND_WRITTEN]
        reporter.look(details)
        status = reporter.status
        if not (status and status.fresh):
            not_fresh.append(each)
        verdict = status.verdict if status else f"Not known: {UNREACHABLE}"
        line = f"{each}: {verdict}"
        if plan := _plan(member, options, bool(waiting_on)):
            plans[each] = replace(plan, builder=each)
            details = _details_of(plan)
            line += f". A run would build {plan.to_build:,} and delete {plan.to_delete:,}."
        lines.append(line)
        sections += [f"### {text(each)}", verdict, *details]
    message = "\n".join(lines)
    get_run_logger().info("%s", message)
    save_summary(name, "only a plan", "\n\n".join([*sections, *inputs_of(inputs)]))
    return plans, message


def _plan(member: FlowBuilder, options: dict[str, Any], waits: bool) -> Plan | None:
    """Return the plan, or None if the builder is hand-written or its sources are yet to be made."""
    definition = define(member.chosen)
    if not definition.is_incremental:
        return None
    if member.after:  # it reads other kinds of document than the query is for
        options = options | {"query": None}
    with explained():
        if waits and not all(store.exists() for store in definition.sources):
            return None
        check_recorded_fields(definition)  # The page lists keys.
        return plan_of(definition, Options(**options))


def _details_of(plan: Plan) -> list[str]:
    """Return the paragraphs for a plan: a table of its counts by reason, and then its notes."""
    rows = [["unchanged", f"{plan.unchanged:,}", ""]]
    for reason, count in plan.counts.items():
        if count:
            keys = [text(show_key(key, 40)) for key in plan.samples.get(reason, ())]
            rows.append([reason, f"{count:,}", ", ".join(keys)])
    return [table(["items", "count", "first keys"], rows), *map(sentence, plan.notes)]
