"""One builder under a watch: wait for a reason, run a round, and so on."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect_builders.engine.door import define, is_incremental
from prefect_builders.engine.local import run_chunks
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.run import Run, Setting, logger_of
from prefect_builders.engine.start import in_stages, start
from prefect_builders.errors import BuildersError, HeldBack
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.manifest.check_results import check_records_on
from prefect_builders.incremental.reads.frozen_query import refuse_frozen_query
from prefect_builders.stores import as_store
from prefect_builders.watch.item_retries import ItemRetries
from prefect_builders.watch.listener import Listener
from prefect_builders.watch.pace import QUIET_SECONDS, Pace
from prefect_builders.watch.progress import Progress, RoundSoFar, Snapshot
from prefect_builders.watch.round import Carryover, Round
from prefect_builders.workers import explain

MESSAGES_REMEMBERED = 100
CHECKS_SECONDS = 2.0
IDLE_SECONDS = 1.0
"""How often an idle builder looks whether another run has written its target."""


class BuilderLoop:
    """One thread calls `wait` and `run_round` in turn. Any other may call the rest."""

    def __init__(
        self,
        name: str,
        builder: Any,
        inputs: Iterable[Any],
        options: Options,
        poll: float,
        follows: bool,
    ) -> None:
        self.name, self.builder, self._poll = name, builder, poll
        # A retry inside a round would keep all other changes waiting. Later rounds do it instead.
        self._options = replace(options, retries=0)
        self._incremental = is_incremental(builder)
        if self._incremental:
            refuse_frozen_query(builder)
        self._pace = Pace(options.retry_delay, follows)
        self._has_caught_up = False
        self._stopped, self._alarm = threading.Event(), threading.Event()
        stores = {store.identity: store for store in map(as_store, inputs)}
        self.listeners = [Listener(store, self.wake, self._stopped) for store in stores.values()]
        self._progress, self._logger = Progress(name), _without_repeats(logger_of(builder))
        self._carryovers = defaultdict[str, Carryover](  # for each stage
            lambda: Carryover(ItemRetries(options.retry_delay))
        )
        self._run: Run | None = None
        self.error: BuildersError | None = None
        """What the last round raised."""

    @property
    def polls(self) -> bool:
        return not self.listeners or any(listener.no_feed for listener in self.listeners)

    def wake(self) -> None:
        self._progress.note_change()
        self._alarm.set()

    def upstream_ended(self, changed: bool) -> None:
        """A builder that it reads from has ended a round well, which no feed may tell of."""
        if (changed and self.polls) or self.error:
            self._pace.hurry()
            self.wake()

    def wait(self) -> bool:
        """Until a round is due. False once it is stopped."""
        while not self._stopped.is_set():
            left = self._pace.due(self._progress.changed) - time.monotonic()
            if left <= 0:
                return True
            idle = not self._alarm.wait(min(left, IDLE_SECONDS)) and left > IDLE_SECONDS
            self._alarm.clear()
            if idle and any(each.needs_a_round() for each in self._carryovers.values()):
                self.wake()
        return False

    def run_round(self) -> Report:
        """An error is in the report, and in `error`."""
        began = time.monotonic()
        self._progress.begin_round()
        for listener in self.listeners:
            listener.resume()
        self._say_if_polling()
        # The option also takes up a full rebuild that was left unfinished before the watch.
        resumes = self._incremental and self.builder.retry_failed and not self._has_caught_up
        options = replace(self._options, retry_failed=True if resumes else None)
        try:
            self._await_checks()
            report, self.error = in_stages(define(self.builder), options, self._run_stage), None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the next round may do better
            self.error = explain(error)
            report = Report(builder=self.name, ok=False, errors=(str(self.error),))
        if not (self._incremental or report.ok or report.errors):  # so that it is run again
            report += Counts(errors=("the run failed",))
        # A hand-written builder does all its work in every run, so it gets none without a reason.
        quiet = self._poll if self.polls else QUIET_SECONDS if self._incremental else math.inf
        retries = (each.retries.next_round for each in self._carryovers.values())
        retry_at = min((at for at in retries if at > began), default=math.inf)
        self._pace.after(report, began, time.monotonic(), quiet, retry_at)
        self._has_caught_up |= not report.errors
        if not self._stopped.is_set() or report.built:
            self._progress.end_round(report)
        return report

    def _await_checks(self) -> None:
        """A feed tells of another run's writes at once, and that run has yet to check them."""
        own = {as_store(target).identity for target in self.builder.targets}
        deadline = time.monotonic() + CHECKS_SECONDS
        for store in (each.store for each in self.listeners if each.store.identity not in own):
            while writers := [each.builder for each in check_records_on(store) if each.unchecked]:
                if time.monotonic() > deadline or self._stopped.wait(0.05):
                    raise HeldBack(
                        f"{self.name} is held back until a run of {writers[0]} has ended, and has "
                        f"checked what was written to {store.name}."
                    )

    def _run_stage(self, stage: Definition, options: Options) -> Report:
        if self._incremental:
            carryover = self._carryovers[stage.name]
            run: Run = Round(stage, options, Setting(), carryover, self._logger)
        else:
            run = start(stage, options, Setting())
        with run:
            try:
                run.connect()
                run.prechunk()
                self._run = run
                if self._stopped.is_set():
                    run.cancel()
                run_chunks(run)
                return run.finalize()
            finally:
                self._run = None

    def _say_if_polling(self) -> None:
        message = "%s polls every %g s, because %s has no change feed: %s."
        for listener in (each for each in self.listeners if each.no_feed):
            store, reason = listener.store.name, listener.no_feed
            self._logger.warning(message, self.name, self._poll, store, reason)

    def snapshot(self) -> Snapshot:
        run = self._run
        round = RoundSoFar.of(run) if run else None
        # The first stage of a map-reduce builds nothing that its report counts as built.
        own = run and run.definition.builder.targets == self.builder.targets
        built = round.counts.built if round and own else 0
        return self._progress.snapshot(round, built, self.polls)

    def stop(self) -> None:
        """Kill the work in progress, and the workers."""
        self._stopped.set()
        self._alarm.set()
        for listener in self.listeners:
            listener.resume()
        if run := self._run:
            with suppress(BuildersError):
                run.cancel()
        for carryover in list(self._carryovers.values()):
            carryover.close()


def _without_repeats(logger: logging.Logger) -> logging.Logger:
    """Every round would give the same warnings."""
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
