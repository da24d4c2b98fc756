"""A builder's stages: the templates that it is made of, which run one after another.

A map-reduce has two stages, its phases. Every other builder is its own only stage.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from prefect_builders.engine.definition import (
    MapReduceDefinition,
    TemplateDefinition,
    require_template,
)
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.template.planning import planned
from prefect_builders.incremental.definition import Definition

RunStage = Callable[[Definition, Options], Report]


def stages_of(definition: Definition, options: Options) -> list[tuple[Definition, Options]]:
    """Return the builder's stages in order, each with the options that apply to it."""
    if not isinstance(definition, MapReduceDefinition):
        return [(definition, options)]
    mapping, reducing = definition.find_phases(options.take_over)
    # A run's query selects source documents, which only the map phase reads.
    return [(mapping, options), (reducing, replace(options, query=None))]


def templates_of(
    definition: Definition, options: Options
) -> list[tuple[TemplateDefinition, Options]]:
    """Return the stages of an incremental builder, all of which are templates."""
    stages = stages_of(definition, options)
    return [(require_template(stage), stage_options) for stage, stage_options in stages]


def count_unmapped(definition: Definition, options: Options, mapped: Report) -> int:
    """Count the source documents that are still stale after a map phase.

    While there are any, the reduce phase must not run, as its totals would be wrong. A run with a
    query has not seen the other documents, so this plans once more without the query.
    """
    if mapped.errors or not options.query:
        return mapped.unfinished
    without_query = Options(retry_failed=False, take_over=options.take_over)
    mapping, _ = templates_of(definition, without_query)[0]
    with planned(mapping, without_query) as plan:
        return max(mapped.unfinished, len(plan.findings.work))


def run_phases(definition: MapReduceDefinition, options: Options, run: RunStage) -> Report:
    """Map, and then reduce. Each phase plans from the stores, so a kill between loses nothing."""
    mapping, reducing = stages_of(definition, options)
    mapped = run(*mapping)
    # The map phase writes pairs, and a report counts the documents of the target.
    report = replace(
        mapped,
        builder=definition.name,
        mapped=mapped.built,
        same=0,
        built=0,
        unchanged=0,
        kept=0,
        deleted=0,
        forgotten=0,
        orphans=0,
        unfinished=count_unmapped(definition, options, mapped),
    )
    if report.errors or report.unfinished:
        return report

    reduced = run(*reducing)
    report = replace(report + reduced, seconds=mapped.seconds + reduced.seconds)
    failed = report.failed + report.failed_earlier
    items = failed + mapped.built + mapped.unchanged + reduced.built + reduced.unchanged
    ok = mapped.ok and reduced.ok and failed <= options.failures_allowed(items)
    if ok and not (options.limit or definition.writes_a_staged_target):
        definition.builder.finalize()
    return replace(report, ok=ok)
