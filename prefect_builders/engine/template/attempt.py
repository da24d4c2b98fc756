"""A template's chunk, on the supervisor's side: it knows which items are still to do.

`run_chunk` makes a `TemplateAttempt`, which gives a worker a `TemplateJob` and follows its notes.
Items are known by their position in the chunk. An item is *untried* until a note names it, and
*postponed* if it has failed and is left for the next attempt.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import islice

from prefect_builders.calls.in_flight import CallBegan, CallEnded
from prefect_builders.calls.suspects import Suspects
from prefect_builders.engine.chunk import Attempt, LoadedBuilder, Outcome, Writer
from prefect_builders.engine.report import MAX_FAILURES_LISTED, Counts
from prefect_builders.engine.template.job import TemplateJob
from prefect_builders.engine.template.messages import Assignment, ProgressNote, TemplateSpec
from prefect_builders.engine.template.write_guard import check_version
from prefect_builders.errors import TerminalError, WorkerLost
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.planner.findings import WorkFlag
from prefect_builders.stores.write_checks import allowed_by
from prefect_builders.workers import Supervision, Worker


class TemplateAttempt(Attempt[TemplateSpec]):
    """One attempt at a template's chunk.

    A worker that dies costs only the item that it was on. Another worker takes the rest.
    """

    def __init__(self, loaded: LoadedBuilder, spec: TemplateSpec, writer: Writer) -> None:
        super().__init__(loaded, spec, writer)
        # The positions are kept as the keys of a dict, which remembers their order.
        self._untried = dict.fromkeys(range(len(spec.work)))
        self._postponed: dict[int, Failure] = {}
        self._crashed: dict[int, str] = {}
        self._suspects = Suspects()
        self._gave_up = ""
        self._vanished = list(spec.vanished)
        self._witnesses = list(spec.witnesses)

    def run(self) -> Outcome:
        supervision: Supervision | None = None
        while self._untried and not (self._gave_up or self._failed_its_trial()):
            with self.loaded.pool.lease() as worker:
                supervision = supervision or self.supervision(self._receive)
                try:
                    self._drive_on(worker, supervision)
                except WorkerLost as error:
                    self.may_retry &= self.spec.idempotent
                    if error.position is None or not self.may_retry:
                        raise
                    self._crashed |= self._suspects.blame(error.position, str(error))
                finally:
                    calls = self._suspects.take_calls()
                    if not self.spec.permit.helpers:  # Otherwise the worker counts their calls.
                        self.count(Counts(calls=calls))
        return self._outcome()

    def _outcome(self) -> Outcome:
        """Return the outcome of an attempt that ended without an error of its own."""
        counts = self.counts + self._unsettled()
        problem = ""
        if counts.failed:
            first = counts.failures[0]
            problem = f"{counts.failed:,} failed, such as {show_key(first.key)}: {first.error}"
        if self._gave_up and self._untried:
            counts += Counts(errors=(self._gave_up,))
        return Outcome(
            counts=counts,
            problem=problem,
            remaining=self.remaining() if self._untried or self._postponed else None,
            retryable=bool(self._postponed) and not self._gave_up,
            stopped=bool(self._untried) and not self._gave_up,
            vanished=tuple(self._vanished),
            witnesses=tuple(self._witnesses),
        )

    def _drive_on(self, worker: Worker, supervision: Supervision) -> None:
        """Have the worker do the untried items. It must settle some, or the loop would not end."""
        untried = len(self._untried)
        # This thread makes the worker's writes to a sink that is not shared between processes.
        with allowed_by(partial(check_version, self.spec)):
            self.drive(worker, supervision, TemplateJob, self._assignment())
        if len(self._untried) == untried and not self._gave_up:
            key = self.spec.key_at(min(self._untried))
            raise TerminalError(f"chunk {self.spec.label} makes no progress at {show_key(key)}.")

    def failed(self, error: BaseException) -> Outcome:
        outcome = super().failed(error)
        return replace(
            outcome,
            counts=outcome.counts + self._unsettled(),
            vanished=tuple(self._vanished),
            witnesses=tuple(self._witnesses),
        )

    def remaining(self) -> TemplateSpec:
        """Return the spec for the next attempt, which has only the postponed and untried items."""
        left = sorted([*self._postponed, *self._untried])
        trial_items = [position for position in left if position < self.spec.trial]
        return replace(
            super().remaining(),
            work=[self.spec.work[position] for position in left],
            trial=len(trial_items) if self._on_trial() else 0,
            vanished=tuple(self._vanished),
            witnesses=tuple(self._witnesses),
        )

    def _on_trial(self) -> bool:
        """Say whether the chunk has a trial, and none of its items has succeeded yet."""
        return bool(self.spec.trial) and not (self.counts.built or self.counts.gone)

    def _failed_its_trial(self) -> bool:
        """Say whether all the trial items were tried, and none succeeded. See `trials.py`."""
        return self._on_trial() and min(self._untried) >= self.spec.trial

    def _assignment(self) -> Assignment:
        return Assignment(
            spec=self.spec,
            positions=list(self._untried),
            crashed=self._crashed,
            suspects=self._suspects.groups(),
            on_trial=self._on_trial(),
        )

    def _receive(self, progress: ProgressNote | CallBegan | CallEnded) -> None:
        """Take in a note from the worker."""
        if not isinstance(progress, ProgressNote):
            self._suspects.note(progress)
            return
        self._gave_up = self._gave_up or progress.gave_up
        for position in (*progress.done, *progress.postponed):
            del self._untried[position]
        self._postponed.update(progress.postponed)
        for position in progress.vanished:
            key, flags, _ = self.spec.work[position]
            if not flags & WorkFlag.NEW:  # A new item has left nothing in the target to remove.
                self._vanished.append(key)
        self._witnesses += [self.spec.key_at(position) for position in progress.witnesses]
        self.count(progress.counts)

    def _unsettled(self) -> Counts:
        """Count the items that another attempt would have to do."""
        examples = tuple(islice(self._postponed.values(), MAX_FAILURES_LISTED))
        return Counts(failed=len(self._postponed), failures=examples, unfinished=len(self._untried))
