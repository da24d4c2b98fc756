"""A template's chunk, on the supervisor's side: it knows which items are still to do."""

from __future__ import annotations

from typing import Any, Protocol

from prefect_builders.builders.templates.template import Template
from prefect_builders.engine.chunk import Chunk, Outcome, Writer
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import MAX_FAILURES_LISTED, Counts, Failure, show_key
from prefect_builders.engine.template.job import TemplateJob
from prefect_builders.engine.template.messages import Brief, Receipt, Verdict
from prefect_builders.errors import WorkerLost
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.planner import Work
from prefect_builders.workers import Pool, Watch


class Sharing(Protocol):
    def wants_work(self) -> bool: ...

    def take_over(self, work: list[Work]) -> None: ...


class TemplateChunk(Chunk):
    """Failures are recorded only by the last attempt, so a passing fault leaves no trace."""

    sharing: Sharing | None = None

    def __init__(
        self,
        label: str,
        pool: Pool,
        options: Options,
        builder: Template,
        tag: Tag,
        work: list[Work],
    ) -> None:
        super().__init__(label, pool, options, builder.timeout, builder.idempotent)
        self.tag = tag
        self.todo = dict(enumerate(work))
        self._probes = 0
        self._travelled = False
        self._begin_attempt()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Dask sends a task again if its worker dies, with no word of what was written.
        vars(self).update(state, _travelled=True)

    def probe_first(self, count: int) -> None:
        """Start with items from all over the chunk, and stop if they all fail in one way."""
        self._probes = min(count, len(self.todo))
        sample = [len(self.todo) * n // self._probes for n in range(self._probes)]
        self.todo = {position: self.todo[position] for position in sample} | self.todo

    def _begin_attempt(self) -> None:
        self._verdicts: dict[int, Verdict] = {}
        self._postponed: set[int] = set()
        self._examples: list[Failure] = []
        self._suspended = False

    def _attempt(self, writer: Writer) -> Outcome:
        self._begin_attempt()
        watch: Watch | None = None
        while not self._suspended and (work := self._untried()):
            with self.pool.lease() as worker:
                watch = watch or self._watch(on_note=self._receive, wanted=self._may_share)
                try:
                    self._drive(worker, watch, writer, TemplateJob, self._brief(work))
                except WorkerLost as error:
                    self._may_retry &= self.idempotent
                    if error.position is None or not self._may_retry:
                        raise
                    self._verdicts[error.position] = Verdict(str(error), retryable=True)
        return self._outcome()

    def _untried(self) -> dict[int, Work]:
        return {at: work for at, work in self.todo.items() if at not in self._postponed}

    def _brief(self, work: dict[int, Work]) -> Brief:
        return Brief(
            work=work,
            tag=self.tag,
            verdicts=self._verdicts,
            last_attempt=self.attempts > self.options.retries,
            probes=0 if self.counts.built else self._probes,
            check_written=self._travelled,
        )

    def _may_share(self) -> bool:
        return self.sharing is not None and self.sharing.wants_work()

    def _receive(self, receipt: Receipt) -> None:
        for position in receipt.done:
            del self.todo[position]
        self.counts += receipt.counts
        self._verdicts.update(receipt.verdicts)
        self._postponed.update(receipt.postponed)
        room = MAX_FAILURES_LISTED - len(self._examples)
        self._examples += list(receipt.postponed.values())[:room]
        self._suspended = receipt.suspended
        if receipt.given_up and self.sharing:
            self.sharing.take_over([self.todo.pop(position) for position in receipt.given_up])

    def _pending_failures(self) -> Counts:
        return Counts(failed=len(self._postponed), failures=tuple(self._examples))

    def _lost(self) -> Counts:
        return self._pending_failures() + Counts(unfinished=len(self._untried()))

    def _outcome(self) -> Outcome:
        counts, problem = self.counts + self._pending_failures(), ""
        if counts.failed:
            first = counts.failures[0]
            problem = f"{counts.failed:,} failed, such as {show_key(first.key)}: {first.error}"
        return Outcome(counts, problem, bool(self._postponed), self._suspended)
