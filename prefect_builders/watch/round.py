"""One round of a watch: a template's ordinary run, with what the rounds before it have left."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prefect_builders.engine.modes import Decision
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Setting
from prefect_builders.engine.template.run import CHUNKS_PER_WORKER, TemplateRun
from prefect_builders.errors import BuildersError, Superseded
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.manifest.record import KEY, SUFFIX, Manifest, read_manifests
from prefect_builders.incremental.planner.input_sizes import InputSize
from prefect_builders.incremental.target.leftovers import ALWAYS_REMOVABLE
from prefect_builders.stores import Store
from prefect_builders.watch.alarms import Alarms
from prefect_builders.watch.item_retries import ItemRetries
from prefect_builders.workers import Pool, Supervision, Worker, WorkerContext

CHUNK_SECONDS = 0.1
"""Work that takes less than this is not worth a second chunk."""
LEAST_ITEM_SECONDS = 50e-6
SHRINK_MINUTES = 10
SCANS_TO_WARN = 5


@dataclass
class Carryover:
    """What one round of a template leaves for the next.

    Attributes
    ----------
    retries : ItemRetries
        How long each failed item has yet to wait.
    pool, decision, pool_version
        The warm workers, and the fingerprint for which they were started.
    recorded : tuple
        The code and the queries that the last round put in the manifest.
    seen : tuple
        The target, and the builder's record there as the last round found it.
    alarms : Alarms
        What calls for a round although no store has changed.
    item_seconds : float
        What an item took lately.
    peaks : deque
        When the builder had how many items, from the recent most down to the latest.
    input_peaks : dict
        When each input that items can outlive was at its largest, and its size then.
    scans : int
        How many rounds in a row could not plan from the feeds.
    refused : bool
        Whether a round has refused to remove so much, and none has ended since.
    """

    retries: ItemRetries
    pool: Pool | None = None
    decision: Decision | None = None
    pool_version: str = ""
    recorded: tuple[str, str, bytes] | None = None
    seen: tuple[Store, Manifest] | None = None
    alarms: Alarms = field(default_factory=Alarms)
    item_seconds: float = math.inf
    peaks: deque[tuple[float, int]] = field(default_factory=deque)
    input_peaks: dict[str, tuple[float, InputSize]] = field(default_factory=dict)
    scans: int = 0
    refused: bool = False

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()

    def needs_a_round(self) -> bool:
        """Whether the target may be stale for a reason that no feed of a source tells."""
        return self.alarms.have_rung() or self.another_run_has_ended()

    def another_run_has_ended(self) -> bool:
        """Whether one has since the last round began. It may have written over newer results."""
        if not self.seen:
            return False
        target, before = self.seen
        with suppress(BuildersError), closing(target.sibling(SUFFIX, KEY)) as store:
            for now in (each for each in read_manifests(store) if each.owner == before.owner):
                return not now.writing and (before.writing or now.writer != before.writer)
        return False

    def largest_inputs(self) -> dict[str, InputSize]:
        """The size of each input at its recent peak."""
        oldest = time.monotonic() - 60 * SHRINK_MINUTES
        return {role: size for role, (at, size) in self.input_peaks.items() if at > oldest}

    def note_inputs(self, sizes: Mapping[str, InputSize]) -> None:
        largest = {} if self.refused else self.largest_inputs()
        for role, size in sizes.items():
            if role not in largest or size.documents >= largest[role].documents:
                self.input_peaks[role] = time.monotonic(), size

    def note_size(self, items: int) -> None:
        now, peaks = time.monotonic(), self.peaks
        while peaks and (self.refused or peaks[-1][1] <= items):
            peaks.pop()
        while peaks and now - peaks[0][0] > 60 * SHRINK_MINUTES:
            peaks.popleft()
        peaks.append((now, items))
        self.refused = False


class BorrowedPool(Pool):
    """A round's use of the warm workers. Closing it leaves them running."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.budget)
        self._pool = pool

    def lease(self) -> AbstractContextManager[Worker]:
        self._check_open()
        return self._pool.lease()


class Round(TemplateRun):
    is_followed_by_another = True

    def __init__(
        self,
        definition: Definition,
        options: Options,
        setting: Setting,
        carryover: Carryover,
        logger: logging.Logger,
    ) -> None:
        super().__init__(definition, options, setting)
        self._carryover, self.logger = carryover, logger

    def _new_pool(self) -> Pool:
        """Workers may hold what the code has read, so another fingerprint needs new ones."""
        kept = self._carryover
        if not (kept.pool and kept.decision and kept.pool_version == self.fingerprint.digest):
            kept.close()
            pool = super()._new_pool()
            if not self.decision.pickled:
                return pool
            kept.pool, kept.decision = pool, self.decision
            kept.pool_version = self.fingerprint.digest
            with suppress(BuildersError), pool.lease() as worker:  # a chunk will report it
                worker.call(_load, supervision=Supervision())
        self.decision = kept.decision
        return BorrowedPool(kept.pool)

    def _check_plan(self) -> None:
        before, now = self.plan.records.before, self.plan.records.manifest
        found, wanted = _definition(before), _definition(now)
        if before.name and self._carryover.recorded not in (None, found) and found != wanted:
            raise Superseded(
                f"another run has built {self.name} with other code, parameters or query. This "
                "watch ends, or it would undo that work. Start it again to load the file afresh."
            )
        super()._check_plan()

    def _is_due(self, key: Any) -> bool:
        return self._carryover.retries.is_due(key)

    def _plan(self) -> None:
        self._carryover.retries.begin(time.monotonic())
        self._carryover.seen = None
        self._carryover.alarms = Alarms()
        super()._plan()
        kept, records, reading = self._carryover, self.plan.records, self.plan.reading
        kept.recorded = _definition(records.manifest)
        kept.seen = (records.target.store, records.before) if records.lasting else None
        kept.scans = kept.scans + 1 if reading.scan_because else 0
        # If a store has no feed, that has been said.
        has_feeds = len(reading.feed_starts) > len(records.lineage.followed())
        if kept.scans == SCANS_TO_WARN and has_feeds:
            self.logger.warning("%s has slow rounds. It %s.", self.name, reading.method)

    def _split_work(self) -> None:
        seconds = self._carryover.item_seconds * max(self.plan.findings.work.weight, 1)
        if not self.options.chunks and seconds < CHUNK_SECONDS * CHUNKS_PER_WORKER:
            chunks = min(math.ceil(seconds / CHUNK_SECONDS), self.budget.size)
            self.options = replace(self.options, chunks=chunks)
        super()._split_work()

    def _removes_too_much(self, gone: int = 0) -> str:
        """A source that is being emptied loses only a little in each round, so they add up."""
        refusal, findings = super()._removes_too_much(gone), self.plan.findings
        peaks, share = self._carryover.peaks, self.definition.max_delete
        most = peaks[0][1] if peaks and not self.definition.archive else 0
        lost = most - findings.items + gone
        if (
            not refusal
            and (findings.removals or gone)
            and lost > max(ALWAYS_REMOVABLE, share * most)
        ):
            refusal = (
                f"{self.name} would have lost {lost:,} of its {most:,} items within "
                f"{SHRINK_MINUTES} minutes, which is more than max_delete={share:g} allows. Check "
                "that the source is whole. If this is meant, do a run with --allow-deletes."
            )
        self._carryover.refused |= bool(refusal)
        return refusal

    def _shrinkage(self) -> str:
        """An input that is being emptied loses a little in each round, so its peak counts."""
        refusal = super()._shrinkage() or self.plan.shrinkage(self._carryover.largest_inputs())
        self._carryover.refused |= bool(refusal)
        return refusal

    def finalize(self) -> Report:
        report = super().finalize()
        if report.slowest:
            self._carryover.item_seconds = LEAST_ITEM_SECONDS + report.slowest[-1].seconds
        if not report.errors:
            self._carryover.alarms = Alarms.after_round(self.plan.records)
            self._carryover.note_inputs(self.plan.sizes)
            self._carryover.note_size(self.plan.findings.items - report.gone)
            logged = bool(report.failed) and self.plan.records.lasting
            self._carryover.retries.end(time.monotonic(), logged)
        return report


def _definition(record: Manifest) -> tuple[str, str, bytes]:
    """The code and the queries. Those of the look-ups are in the logic digest."""
    return record.fingerprint, record.logic_digest, record.queries


def _load(context: WorkerContext) -> None:
    """Have a worker import the user's code before the first change comes."""
    context.payload  # noqa: B018
