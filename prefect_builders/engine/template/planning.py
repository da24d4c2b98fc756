"""A template's plan, for a run or for a look at what a run would do."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from prefect_builders.engine.options import Options
from prefect_builders.incremental.changes.feed_reading import FeedReading, read_feeds
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.full_run import FullRun
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.planner.work import find_work
from prefect_builders.incremental.protocol import Plannable
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.records import Records


@dataclass(frozen=True)
class Planned:
    """`options` has `full` set if the run goes on with an unfinished full rebuild."""

    records: Records
    findings: Findings
    options: Options
    tag: Tag
    full_run: FullRun
    reading: FeedReading


@contextmanager
def planned(
    builder: Plannable,
    options: Options,
    *,
    fingerprint: TemplateFingerprint | None = None,
    run_id: str = "",
    sources_may_be_missing: bool = False,
    on_work: Callable[[int], None] = lambda count: None,
    is_due: Callable[[Any], bool] = lambda key: True,
) -> Iterator[Planned]:
    """Work out what is stale. Nothing is written, and the result lasts as long as the block."""
    if not sources_may_be_missing:
        builder.build_lineage().check()
    with Records(builder, fingerprint, options.take_over) as records:
        run = digest(run_id or secrets.token_hex(), 8)
        full_run = FullRun(records.target, options.query, builder.logger)
        if options.retry_failed and not options.full and (unfinished := full_run.unfinished()):
            run, options = unfinished, replace(options, full=True)
        if records.fingerprint.reads_changed(records.before.parts):
            options = replace(options, keep_results=False)  # which vouches only for the code
        tag = Tag(records.target.owner, records.fingerprint.digest, run, secrets.token_hex(4))
        reading = read_feeds(records, options)
        with closing(find_work(records, options, tag, reading, on_work, is_due)) as findings:
            yield Planned(records, findings, options, tag, full_run, reading)
