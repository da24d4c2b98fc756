"""What one round of a template leaves for the next. A round is a run with this policy."""

from __future__ import annotations

import math
import time
from itertools import islice

from prefect_builders.engine.report import Report
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.engine.template.policy import RunPolicy
from prefect_builders.incremental.changes.unsaved import UnsavedProgress
from prefect_builders.incremental.manifest.record import BuilderVersion
from prefect_builders.stores.documents.values import order_key
from prefect_builders.watch.alarms import Alarms
from prefect_builders.watch.item_retries import ItemRetries
from prefect_builders.watch.other_runs import OtherRuns
from prefect_builders.watch.peaks import Peaks
from prefect_builders.watch.warm_workers import WarmWorkers, WorkerReserve

LEAST_ITEM_SECONDS = 50e-6
PREPARED_SECONDS = 5.0
"""How long rounds take it that the stores are still as an earlier round prepared them."""
SAVE_SECONDS = 2.0
"""Rounds that have only advanced in their feeds save the manifest this far apart."""
SCANS_TO_WARN = 5
ITEMS_COMPARED = 100


class Carryover:
    """Remembers one stage of a builder between rounds.

    Each round calls `begin_round`, then `note_plan` if it could plan, and `end_round` if it ended.

    Attributes
    ----------
    retries : ItemRetries
        How long each failed item has yet to wait.
    peaks : Peaks
        How large the builder and its inputs have been lately.
    repeats_itself : bool
        Whether the last two rounds that built anything built mostly the same items.
    """

    def __init__(self, retry_delay: float, reserve: WorkerReserve) -> None:
        self.retries = ItemRetries(retry_delay)
        self.peaks = Peaks()
        self._workers = WarmWorkers(reserve)
        self.repeats_itself = False
        self._last_items: set[object] = set()
        self._alarms = Alarms()
        self._last_version: BuilderVersion | None = None
        self._item_seconds = math.inf
        self._prepared_at = -math.inf
        self._saved_at = -math.inf
        self._unsaved: UnsavedProgress | None = None
        self._scans_in_a_row = 0
        self._is_prepared = False
        self._other_runs = OtherRuns()

    def begin_round(self) -> RunPolicy:
        """Return the policy for a round that begins now."""
        self.retries.begin(time.monotonic())
        self._other_runs.forget()
        self._alarms = Alarms()
        self._is_prepared = time.monotonic() - self._prepared_at < PREPARED_SECONDS
        return RunPolicy(
            is_followed_by_another=True,
            last_version=self._last_version,
            is_due=self.retries.is_due,
            item_seconds=self._item_seconds,
            is_prepared=self._is_prepared,
            may_put_off_saving=time.monotonic() < self._saved_at + SAVE_SECONDS,
            unsaved=self._unsaved,
            peaks=self.peaks.recent(),
            provide_pool=self._workers.lend,
        )

    def note_plan(self, plan: RunPlan) -> None:
        records = plan.records
        self._last_version = records.manifest.version
        if records.lasting:
            self._other_runs.look_out_after(records.target.store, records.before)
        if plan.reading.scan_because:  # as when the target has been dropped
            self._prepared_at = -math.inf
        elif len(plan.findings.work) and not self._is_prepared:
            self._prepared_at = time.monotonic()
        self._note_items(plan)
        self._warn_of_scans(plan)

    def _note_items(self, plan: RunPlan) -> None:
        sample = {order_key(key) for key, _, _ in islice(plan.findings.work, ITEMS_COMPARED)}
        if sample:
            self.repeats_itself = 2 * len(sample & self._last_items) >= len(sample)
            self._last_items = sample

    def _warn_of_scans(self, plan: RunPlan) -> None:
        reading = plan.reading
        self._scans_in_a_row = self._scans_in_a_row + 1 if reading.scan_because else 0
        if self._scans_in_a_row != SCANS_TO_WARN:
            return
        # If a store has no feed, that has been said.
        if len(reading.feed_starts) > len(plan.records.lineage.followed()):
            definition = plan.records.definition
            definition.logger.warning("%s has slow rounds. It %s.", definition.name, reading.method)

    def end_round(self, plan: RunPlan, report: Report, unsaved: UnsavedProgress | None) -> None:
        self._unsaved = unsaved
        if not unsaved:
            self._saved_at = time.monotonic()
        if report.slowest:
            self._item_seconds = LEAST_ITEM_SECONDS + report.slowest[-1].seconds
        if report.errors:
            return
        self._alarms = Alarms.after_round(plan.records)
        self.peaks.note(plan.findings.items - report.gone, plan.sizes)
        has_logged_failures = bool(report.failed) and plan.records.lasting
        self.retries.end(time.monotonic(), has_logged_failures)

    @property
    def next_save(self) -> float:
        """When a round has to begin, so that the manifest learns of the last rounds."""
        return self._saved_at + SAVE_SECONDS if self._unsaved else math.inf

    def needs_a_round(self) -> bool:
        """Say whether the target may be stale for a reason that no feed of a source tells."""
        return self._alarms.have_rung() or self._other_runs.one_has_ended()

    def close(self) -> None:
        self._workers.close()
        self._other_runs.close()
