"""What a run of a builder would do, and which of its items have failed. Nothing is written.

These are the functions behind `builder.plan()` and `builder.failures()`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.door import define
from prefect_builders.engine.modes import decide
from prefect_builders.engine.options import Options
from prefect_builders.engine.queries import why_no_match
from prefect_builders.engine.stages import templates_of
from prefect_builders.engine.template.call_plan import planned_calls
from prefect_builders.engine.template.planning import planned
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.plan import Plan
from prefect_builders.incremental.planner.work import as_plan
from prefect_builders.incremental.records import Records


def plan_of(builder: object, options: Options) -> Plan:
    """Return what a run would do. A hand-written builder's plan has only its mode.

    A map-reduce's plan is that of its map phase or, if that has no work, of its reduce phase.
    """
    definition = define(builder)
    if not definition.is_incremental:
        unknown = Plan(definition.name, None, None, None, {}, {}, kind="hand-written")
        return _with_mode(unknown, definition, options)
    for stage, stage_options in templates_of(definition, options):
        plan = _template_plan(stage, stage_options)
        if plan.to_build or plan.to_delete:
            break
    return plan


def failures_of(builder: object) -> Iterator[Failure]:
    """Yield the items of an incremental builder whose last attempt failed, stage by stage."""
    for stage, _ in templates_of(define(builder), Options()):
        with Records(stage) as records:
            yield from records.failures()


def _template_plan(template: TemplateDefinition, options: Options) -> Plan:
    awaits_upstream = template.awaits_upstream()
    with planned(template, options, sources_may_be_missing=awaits_upstream) as found:
        plan = as_plan(found.records, found.findings, found.reading)
        plan = _with_mode(plan, template, found.options)
        # Only running the function would show how often it calls its cached helpers.
        if not (template.function.is_plain or found.records.fingerprint.permit.helpers):
            with planned_calls(template, found) as calls:
                plan = replace(plan, calls=calls.calls, saved=calls.saved)
    if not options.query or awaits_upstream or plan.to_build:
        return plan
    note = why_no_match(options.query, template)
    return replace(plan, notes=(*plan.notes, note)) if note else plan


def _with_mode(plan: Plan, definition: Definition, options: Options) -> Plan:
    decision = decide(definition, options)
    return replace(plan, mode=decision.mode.value, mode_reason=decision.reason)
