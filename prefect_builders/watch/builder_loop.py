"""One builder under a watch: wait for a reason, run a round, and so on."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.engine.definition import (
    MapReduceDefinition,
    TemplateDefinition,
    require_template,
)
from prefect_builders.engine.door import define
from prefect_builders.engine.local import run_chunks
from prefect_builders.engine.options import Options
from prefect_builders.engine.overlaps import joined
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Run, Setting
from prefect_builders.engine.start import in_stages, start
from prefect_builders.engine.template.refusals import TooMuchLost
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.errors import BuildersError, HeldBack
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.manifest.check_results import check_records_for_reader
from prefect_builders.incremental.manifest.release_note import NeedsRelease
from prefect_builders.incremental.reads.frozen_query import refuse_frozen_query
from prefect_builders.releases.automatic import run_or_release
from prefect_builders.stores import Store
from prefect_builders.watch.carryover import Carryover
from prefect_builders.watch.listener import Listener
from prefect_builders.watch.pace import QUIET_SECONDS, Pace
from prefect_builders.watch.progress import RoundSoFar, WatchProgress, WatchSnapshot
from prefect_builders.watch.turns import IdleTurns
from prefect_builders.watch.warm_workers import WorkerReserve
from prefect_builders.workers import explain
from prefect_builders.workers.tuning import collect_garbage_if_due

MESSAGES_REMEMBERED = 100
CHECKS_SECONDS = 2.0
IDLE_SECONDS = 1.0
"""How often an idle builder looks whether another run has written its target."""


class BuilderLoop:
    """One thread calls `wait` and `run_round` in turn. Any other may call the rest.

    `poll` is the rest between two rounds if an input has no feed. `follows` says whether another
    builder of the watch writes one of the `inputs`.

    Attributes
    ----------
    error : BuildersError, optional
        What the last round raised.
    """

    def __init__(
        self,
        name: str,
        definition: Definition,
        inputs: Iterable[Store],
        options: Options,
        poll: float,
        follows: bool,
        reserve: WorkerReserve,
        idle_turns: IdleTurns,
    ) -> None:
        builder = definition.builder
        if definition.is_incremental and isinstance(builder, IncrementalBuilder):
            refuse_frozen_query(builder.name, builder.query, builder.build_made_at)
        self.name = name
        self.error: BuildersError | None = None
        self._definition = definition
        self._poll = poll
        self._reserve = reserve
        self._idle_turns = idle_turns
        # A retry inside a round would keep all other changes waiting. Later rounds do it instead.
        self._options = replace(options, retries=0)
        self._logger = _without_repeats(definition.logger)
        self._pace = Pace(options.retry_delay, follows)
        self._progress = WatchProgress(name)
        self._random = random.Random()
        self._has_caught_up = False
        self._stopped = threading.Event()
        self._woken = threading.Event()
        self._carryovers: dict[str, Carryover] = {}  # by the name of each stage
        self._run: Run | None = None
        stores = {store.identity: store for store in inputs}
        self.listeners = [Listener(store, self.wake, self._stopped) for store in stores.values()]

    @property
    def polls(self) -> bool:
        return not self.listeners or any(listener.no_feed for listener in self.listeners)

    def wake(self) -> None:
        self._progress.note_change()
        self._woken.set()

    def upstream_ended(self, changed: bool) -> None:
        """Note that a builder that it reads from has ended a round well. No feed may tell of it."""
        if (changed and self.polls) or self.error:
            self._pace.hurry()
            self.wake()

    def wait(self) -> bool:
        """Wait until a round is due. Return False once the loop is stopped."""
        while not self._stopped.is_set():
            left = self._pace.due(self._progress.changed) - time.monotonic()
            if left <= 0:
                return True
            was_woken = self._woken.wait(min(left, IDLE_SECONDS))
            self._woken.clear()
            is_idle = not was_woken and left > IDLE_SECONDS
            if is_idle and self._needs_a_round():
                self.wake()
        return False

    def _needs_a_round(self) -> bool:
        with self._idle_turns.taken(unless=self._has_something_to_do):
            return any(each.needs_a_round() for each in self._carryovers.values())

    def _has_something_to_do(self) -> bool:
        """Say whether the next round may be more than a look at feeds that have no news."""
        report = self._progress.report
        is_well = report is not None and report.ok and not report.failed + report.failed_earlier
        return self._progress.changed or self.polls or not is_well or self._stopped.is_set()

    def run_round(self) -> Report:
        """Build what is stale. An error is not raised: it is in the report, and in `error`."""
        with self._idle_turns.taken(unless=self._has_something_to_do):
            return self._run_round()

    def _run_round(self) -> Report:
        began = time.monotonic()
        self._progress.begin_round()
        for listener in self.listeners:
            listener.resume()
        self._say_if_polling()
        report = self._build()
        repeats = any(each.repeats_itself for each in self._carryovers.values())
        is_quick = self._definition.is_incremental and not repeats
        ended = time.monotonic()
        self._pace.after(report, began, ended, self._rest(), self._next_duty(began), is_quick)
        self._has_caught_up |= not report.errors
        if not self._stopped.is_set() or report.built:
            self._progress.end_round(report)
        collect_garbage_if_due()
        return report

    def _build(self) -> Report:
        try:
            self._await_checks()
            # It is defined anew, as a builder's own code may have changed its attributes.
            definition = define(self._definition.builder)
            report = self._build_or_release(definition, self._options_for_round())
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the next round may do better
            self.error = explain(error)
            return Report(builder=self.name, ok=False, errors=(str(self.error),))
        self.error = None
        if not (definition.is_incremental or report.ok or report.errors):
            report += Counts(errors=("the run failed",))  # so that it is run again
        return report

    def _build_or_release(self, definition: Definition, options: Options) -> Report:
        """Build in place, after a release if the builder has `staged=True` and needs one."""
        try:
            return in_stages(definition, options, self._run_stage)
        except NeedsRelease:
            released = run_or_release(definition.builder, options, self._run_by_itself)
        if not released.ok:
            return released + Counts(errors=(released.release,))  # so that it is tried again
        self._logger.info("%s", released.release)
        return joined(released, in_stages(definition, options, self._run_stage))

    def _run_by_itself(self, builder: object, options: Options) -> Report:
        """Run a builder without the warm workers, which know only its live stores."""
        return in_stages(define(builder), options, self._run_stage_afresh)

    def _options_for_round(self) -> Options:
        """Until it has caught up, a watch also takes up a full rebuild that was left unfinished."""
        definition = self._definition
        retries = (
            isinstance(definition, TemplateDefinition | MapReduceDefinition)
            and definition.is_incremental
            and definition.retry_failed
        )
        if retries and not self._has_caught_up:
            return replace(self._options, retry_failed=True)
        return replace(self._options, retry_failed=None)

    def _rest(self) -> float:
        """Return how long the builder may go without a round if no feed has news."""
        if self.polls:
            return self._poll
        if not self._definition.is_incremental:  # It does all its work in every run.
            return math.inf
        # Builders that started together must not keep needing connections at the same moment.
        return QUIET_SECONDS * self._random.uniform(0.8, 1)

    def _next_duty(self, after: float) -> float:
        """Return when a failed item is next to be tried again, or a manifest to be saved."""
        times = [carryover.retries.next_round for carryover in self._carryovers.values()]
        times += [carryover.next_save for carryover in self._carryovers.values()]
        return min((at for at in times if at > after), default=math.inf)

    def _await_checks(self) -> None:
        """Wait for the checks of another run's writes, of which a feed tells at once."""
        deadline = time.monotonic() + CHECKS_SECONDS
        for store in [listener.store for listener in self.listeners]:
            while writers := self._unchecked_writers(store):
                if time.monotonic() > deadline or self._stopped.wait(0.05):
                    raise HeldBack(
                        f"{self.name} is held back until a run of {writers[0]} has ended, and has "
                        f"checked what was written to {store.name}."
                    )

    def _unchecked_writers(self, store: Store) -> list[str]:
        records = check_records_for_reader(store, self._definition.targets)
        return [record.builder for record in records if record.unchecked]

    def _run_stage(self, stage: Definition, options: Options) -> Report:
        if stage.is_incremental:
            return self._run_template(require_template(stage), options)
        return self._run_stage_afresh(stage, options)

    def _run_stage_afresh(self, stage: Definition, options: Options) -> Report:
        with start(stage, options, Setting()) as run:
            run.connect()
            run.prechunk()
            return self._finish(run)

    def _run_template(self, stage: TemplateDefinition, options: Options) -> Report:
        if stage.name not in self._carryovers:
            self._carryovers[stage.name] = Carryover(options.retry_delay, self._reserve)
        carryover = self._carryovers[stage.name]
        stage = replace(stage, logger=self._logger)
        with TemplateRun(stage, options, Setting(), carryover.begin_round()) as run:
            run.connect()
            try:
                run.prechunk()
            except TooMuchLost:
                carryover.peaks.note_refusal()
                raise
            carryover.note_plan(run.plan)
            report = self._finish(run)
            if run.refused_removals:
                carryover.peaks.note_refusal()
            carryover.end_round(run.plan, report, run.unsaved)
            return report

    def _finish(self, run: Run) -> Report:
        """Build a planned run's chunks and finalize it, where `snapshot` and `stop` can see it."""
        self._run = run
        try:
            if self._stopped.is_set():
                run.cancel()
            run_chunks(run)
            return run.finalize()
        finally:
            self._run = None

    def _say_if_polling(self) -> None:
        message = "%s polls every %g s, because %s has no change feed: %s."
        for each in self.listeners:
            if each.no_feed:
                self._logger.warning(message, self.name, self._poll, each.store.name, each.no_feed)

    def snapshot(self) -> WatchSnapshot:
        run = self._run
        if run is None:
            return self._progress.snapshot(None, 0, self.polls)
        so_far = RoundSoFar.of(run)
        # The first stage of a map-reduce builds nothing that its report counts as built.
        writes_target = run.definition.builder.targets == self._definition.builder.targets
        built = so_far.counts.built if writes_target else 0
        return self._progress.snapshot(so_far, built, self.polls)

    def stop(self) -> None:
        """Kill the work in progress, and the workers."""
        self._stopped.set()
        self._woken.set()
        for listener in self.listeners:
            listener.interrupt()
        if run := self._run:
            with suppress(BuildersError):
                run.cancel()
        for carryover in list(self._carryovers.values()):
            carryover.close()


def _without_repeats(logger: logging.Logger) -> logging.Logger:
    """Return a logger that drops the warnings that it has lately given, as every round would."""
    said = deque[str](maxlen=MESSAGES_REMEMBERED)

    def is_news(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if record.getMessage() in said:
            return False
        said.append(record.getMessage())
        return True

    filtered = logging.Logger(logger.name)
    filtered.parent = logger
    filtered.addFilter(is_news)
    return filtered
