"""Cutting a template's plan into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from prefect_builders import limits
from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.run import CHUNKS_PER_WORKER
from prefect_builders.engine.template.call_plan import planned_calls
from prefect_builders.engine.template.messages import TemplateSpec
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.engine.template.refusals import sizes_to_hold
from prefect_builders.incremental.planner.findings import Work

CHUNK_SECONDS = 0.1
"""Work that is known to take less than this is not worth a second chunk."""


class Chunks(NamedTuple):
    """The number of a plan's chunks, and the work of each."""

    total: int
    work: Iterable[list[Work]]


@contextmanager
def cut_into_chunks(
    definition: TemplateDefinition, plan: RunPlan, workers: int, item_seconds: float
) -> Iterator[Chunks]:
    """Cut the plan's work for so many workers. The chunks can be read until the block ends."""
    work = plan.findings.work
    wanted = plan.options.chunks or _chunks_wanted(definition, work.weight, workers, item_seconds)
    count = min(wanted, len(work))
    if definition.function.batch_size or definition.function.cache_on:
        with planned_calls(definition, plan, count) as calls:
            yield Chunks(len(calls.sizes), calls.chunks())
    else:
        yield Chunks(count, work.split(count))


def _chunks_wanted(
    definition: TemplateDefinition, documents: int, workers: int, item_seconds: float
) -> int:
    """Choose the number of chunks: few for work that is known to be quick, and more for much.

    `item_seconds` is infinite unless an earlier round of a watch has measured it.
    """
    seconds = item_seconds * max(documents, 1)
    if seconds < CHUNK_SECONDS * CHUNKS_PER_WORKER:
        return min(math.ceil(seconds / CHUNK_SECONDS), workers)
    wanted = CHUNKS_PER_WORKER * workers
    if concurrency := definition.function.concurrency:
        wanted = min(concurrency, workers)  # Slots are shared out as needed, so one each will do.
    return max(wanted, documents // limits.CHUNK_DOCUMENTS)


def specs_for(plan: RunPlan, chunks: Chunks, is_remote: bool) -> Iterator[TemplateSpec]:
    """Yield what a worker needs to know of the plan for each chunk."""
    records = plan.records
    common = TemplateSpec(
        label="",
        work=(),
        options=plan.options,
        timeout=records.definition.timeout,
        idempotent=records.definition.idempotent,
        tag=plan.tag,
        version=records.manifest.version,
        input_sizes=sizes_to_hold(plan),
        moment=records.lineage.sources[0].moment,
        shared_target=records.target.shared,
        lasting_records=records.lasting,
        needs_link_lists=plan.reading.needs_link_lists,
        code=records.fingerprint.code,
        permit=records.fingerprint.permit,
        generation=records.fingerprint.generation,
        now=records.now,
        may_be_repeated=is_remote,
        calls_afresh=plan.options.full,
    )
    for number, work in enumerate(chunks.work, 1):
        yield replace(common, label=f"{number}/{chunks.total}", work=work)
