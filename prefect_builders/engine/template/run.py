"""A run of a template: its plan becomes chunks, and orphans go at the end."""

from __future__ import annotations

import math
from collections import deque
from contextlib import ExitStack
from itertools import count

from prefect_builders.builders.base import grouper
from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.chunk import Chunk, Outcome
from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.report import Counts, Reason
from prefect_builders.engine.run import Run
from prefect_builders.engine.template.chunk import TemplateChunk
from prefect_builders.incremental import marks
from prefect_builders.incremental.adoption import adopt
from prefect_builders.incremental.fingerprint.parts import discounting_changes
from prefect_builders.incremental.planner import PAGE, Survey, Work
from prefect_builders.workers import LocalPool

CHUNKS_PER_WORKER = 2
CHUNK_DOCUMENTS = 50_000
PROBES, LEAST_PROBES = 24, 3
GUARD_REPLACING, GUARD_ITEMS = 10, 1_000
SUSPENDED_TO_STOP = 8


class TemplateRun(Run):
    def _plan(self) -> None:
        builder = self.builder
        self._open_pool(builder.timeout, attribute_use.state_for_finalize(builder))
        builder.connect()
        if isinstance(self.pool, LocalPool):
            self._cleanup.enter_context(discounting_changes(builder))
        survey = Survey(builder, self.options, self.setting.run_id, self._warm)
        self.survey = self._cleanup.enter_context(survey)
        self.lineage = survey.lineage
        self._writing = self._cleanup.enter_context(ExitStack())
        self._writing.enter_context(self.lineage.target.deferred())
        self._prepare_stores()
        if self.options.full and not self.options.limit:
            survey.full_run.begin(survey.tag.run)

        builder.total = len(survey.work)
        self.counts += Counts(
            unchanged=survey.unchanged,
            failed_earlier=survey.failed_earlier,
            left_out=sum(source.left_out for source in self.lineage.sources),
            unfinished=survey.beyond_limit,
        )
        wanted = max(CHUNKS_PER_WORKER * self.budget.size, survey.work.weight // CHUNK_DOCUMENTS)
        self._planned = min(self.options.chunks or wanted, len(survey.work))
        self._unstarted = self._planned
        self._split = survey.work.split(self._planned)
        self._handed_over = deque[list[Work]]()
        self._numbers = count(1)
        self._suspended: list[tuple[TemplateChunk, Outcome]] = []
        self._guarded = self._needs_guard()

    def _warm(self, items: int) -> None:
        if not self.setting.remote:
            self.pool.warm(items)

    def _prepare_stores(self) -> None:
        survey, lineage = self.survey, self.lineage
        if not (len(survey.work) or len(survey.adoptions) or self._lacks_target()):
            return
        for keys in grouper(survey.duplicated, PAGE):
            lineage.delete(keys)
        Template.ensure_indexes(self.builder)
        if attribute_use.overrides(self.builder, "ensure_indexes"):
            self.builder.ensure_indexes()
        adopt(survey)

    def _lacks_target(self) -> bool:
        """A build with no results leaves an empty target, which the next step then finds."""
        lineage = self.lineage
        return not lineage.target.exists() and all(s.store.exists() for s in lineage.sources)

    def _needs_guard(self) -> bool:
        """Whether a broken builder could fill most of the target with failure records."""
        survey = self.survey
        fresh = len(survey.work) - survey.counts[Reason.FAILED] + survey.failed_earlier
        large = survey.replacing >= GUARD_REPLACING or fresh >= GUARD_ITEMS
        return large and fresh >= survey.unchanged and fresh > self.options.max_failures

    @property
    def window(self) -> int:
        return 2 * self.pool.budget.size  # so that a worker never waits for Prefect

    def progress(self) -> tuple[int, int | None]:
        counts = [self.counts, *(chunk.counts for chunk in list(self.in_flight))]
        return sum(each.built + each.failed for each in counts), len(self.survey.work)

    def _next(self) -> Chunk | None:
        if self._suspended and self.counts.built:  # so the builder works, and they had bad luck
            chunk, _ = self._suspended.pop()
            return self._chunk(list(chunk.todo.values()), chunk.label)
        if len(self._suspended) >= SUSPENDED_TO_STOP:
            return None
        if self._handed_over:
            return self._chunk(self._handed_over.popleft(), f"{next(self._numbers)} (split)")
        if work := next(self._split, None):
            self._unstarted -= 1
            return self._chunk(work, f"{next(self._numbers)}/{self._planned}")
        return None

    def _chunk(self, work: list[Work], label: str) -> TemplateChunk:
        chunk = TemplateChunk(label, self.pool, self.options, self.builder, self.survey.tag, work)
        if self._guarded and not self.counts.built:
            chunk.probe_first(max(LEAST_PROBES, PROBES // self._planned))
        if not (self.options.chunks or self.setting.remote):
            chunk.sharing = self
        return chunk

    def wants_work(self) -> bool:
        """Whether a worker is idle with no chunk left to take."""
        return self.pool.budget.spare and not (self._unstarted or self._handed_over)

    def take_over(self, work: list[Work]) -> None:
        size = math.ceil(len(work) / self.window)
        self._handed_over.extend(grouper(work, size))

    def record(self, chunk: Chunk, outcome: Outcome) -> None:
        if outcome.suspended and isinstance(chunk, TemplateChunk):
            self.in_flight.remove(chunk)
            self._suspended.append((chunk, outcome))
        else:
            super().record(chunk, outcome)

    def _settle(self) -> None:
        if self._suspended:
            self._stop_early()
        if self.complete and not self.options.query and self.counts.built:
            for failure in self.lineage.overwritten(self.survey.everything):
                self.counts += Counts(failed=1, failures=(failure,))
        self._remove_leftovers()
        self._writing.close()
        if self.survey.options.full and not self._cut_short:
            self.survey.full_run.end()

    @property
    def _cut_short(self) -> bool:
        return bool(self.counts.unfinished or self.counts.errors or self.options.limit)

    def _stop_early(self) -> None:
        tried = sum((outcome.counts for _, outcome in self._suspended), Counts())
        error = (
            f"stopped early, with the target as it was: the {tried.failed} items tried all failed "
            f"in the same way. To record them anyway, set max_failures to {len(self.survey.work)}."
        )
        untried = len(self.survey.work) - tried.failed - self.counts.failed - self.counts.unfinished
        self.counts += tried + Counts(
            errors=(error,), unfinished=untried + self.survey.beyond_limit
        )

    def _remove_leftovers(self) -> None:
        """Each is checked again first: its source may have come back during the run."""
        if self._cut_short:
            self.counts += Counts(orphans=self.survey.counts[Reason.ORPHAN])
            return
        owner, deleting = self.survey.tag.owner, self.builder.delete_orphans and self.ok
        for page in grouper(self.survey.leftovers, PAGE):
            tags = self.lineage.tags(page)
            ours = [key for key, tag in tags if not tag or marks.parse_tag(tag).owner == owner]
            orphans, superseded = self.lineage.leftovers(ours)
            doomed, kept = (orphans + superseded, []) if deleting else (superseded, orphans)
            self.lineage.delete(doomed)
            self.counts += Counts(deleted=len(doomed), orphans=len(kept))
