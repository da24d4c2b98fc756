"""A template's chunk, on the supervisor's side: it knows which items are still to do."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from prefect_builders.calls.in_flight import CallBegan, CallEnded
from prefect_builders.calls.suspects import Suspects
from prefect_builders.engine.chunk import Attempt, LoadedBuilder, Outcome, Writer
from prefect_builders.engine.report import MAX_FAILURES_LISTED, Counts
from prefect_builders.engine.template.call_job import CallJob
from prefect_builders.engine.template.job import TemplateJob
from prefect_builders.engine.template.messages import Assignment, Progress, TemplateSpec
from prefect_builders.errors import WorkerLost
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.planner.findings import Status
from prefect_builders.workers import Supervision


class TemplateAttempt(Attempt[TemplateSpec]):
    """A worker that dies costs the item that it was on. Another worker takes the rest."""

    def __init__(self, loaded: LoadedBuilder, spec: TemplateSpec, writer: Writer) -> None:
        super().__init__(loaded, spec, writer)
        self._untried = dict.fromkeys(range(len(spec.work)))
        self._postponed: dict[int, Failure] = {}
        self._crashed: dict[int, str] = {}
        self._suspects = Suspects()
        self._gave_up = ""
        self._vanished = list(spec.vanished)

    def run(self) -> Outcome:
        supervision: Supervision | None = None
        job = TemplateJob if self.spec.plain else CallJob
        while self._untried and not (self._gave_up or self._failed_its_trial()):
            with self.loaded.pool.lease() as worker:
                supervision = supervision or self.supervision(self._receive)
                try:
                    self.drive(worker, supervision, job, self._assignment())
                except WorkerLost as error:
                    self.may_retry &= self.spec.idempotent
                    if error.position is None or not self.may_retry:
                        raise
                    self._crashed |= self._suspects.blame(error.position, str(error))
                finally:
                    self.count(Counts(calls=self._suspects.take_calls()))
        counts, problem = self.counts + self._unsettled(), ""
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
        )

    def failed(self, error: BaseException) -> Outcome:
        outcome = super().failed(error)
        counts = outcome.counts + self._unsettled()
        return replace(outcome, counts=counts, vanished=tuple(self._vanished))

    def remaining(self) -> TemplateSpec:
        left = sorted([*self._postponed, *self._untried])
        trial = sum(position < self.spec.trial for position in left) * self._on_trial()
        work = [self.spec.work[position] for position in left]
        return replace(super().remaining(), work=work, trial=trial, vanished=tuple(self._vanished))

    def _on_trial(self) -> bool:
        return bool(self.spec.trial) and not (self.counts.built or self.counts.gone)

    def _failed_its_trial(self) -> bool:
        return self._on_trial() and next(iter(self._untried)) >= self.spec.trial

    def _assignment(self) -> Assignment:
        positions, on_trial = list(self._untried), self._on_trial()
        return Assignment(
            spec=self.spec,
            positions=positions,
            crashed=self._crashed,
            suspects=self._suspects.groups(),
            on_trial=on_trial,
        )

    def _receive(self, progress: Progress | CallBegan | CallEnded) -> None:
        if not isinstance(progress, Progress):
            self._suspects.note(progress)
            return
        self._gave_up = self._gave_up or progress.gave_up
        for position in (*progress.done, *progress.postponed):
            del self._untried[position]
        self._postponed.update(progress.postponed)
        work = (self.spec.work[position] for position in progress.vanished)
        self._vanished += [key for key, status, _ in work if not status & Status.NEW]
        self.count(progress.counts)

    def _unsettled(self) -> Counts:
        examples = tuple(islice(self._postponed.values(), MAX_FAILURES_LISTED))
        return Counts(failed=len(self._postponed), failures=examples, unfinished=len(self._untried))
