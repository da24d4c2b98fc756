"""One task's share of a run, on the supervisor's side."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts
from prefect_builders.errors import ConfigurationError, TerminalError, WorkerLost
from prefect_builders.workers import LocalPool, Pool, Watch, Worker, WorkerContext, explain

Writer = Callable[[Callable[[], None]], None]
"""Makes a write happen. The flow's is the `update_targets` task, which retries it."""


@dataclass(frozen=True)
class Outcome:
    """How an attempt at a chunk ended. The counts cover all attempts so far."""

    counts: Counts
    problem: str = ""
    retryable: bool = False
    suspended: bool = False
    """Every item tried failed in the same way, so nothing was recorded."""
    misconfigured: bool = False


class Job(Protocol):
    """A chunk on the worker's side, where it holds on to results until they are written."""

    def advance(self) -> bool:
        """Process and write until the end (True), or until a write needs the supervisor."""

    def write(self) -> None:
        """Write the results that are waiting."""


class Chunk(ABC):
    """It remembers its progress from one attempt to the next, and can be pickled for Dask."""

    def __init__(
        self, label: str, pool: Pool, options: Options, timeout: float | None, idempotent: bool
    ) -> None:
        self.label, self.pool, self.options = label, pool, options
        self.timeout, self.idempotent = timeout, idempotent
        self.counts = Counts(chunks=1)
        self.attempts = 0
        self.portable = not isinstance(pool, LocalPool)
        """Whether another thread or machine may attempt it."""
        self._may_retry = True

    def attempt(self, writer: Writer) -> Outcome:
        """Try the part that is left. If that raises, `outcome_of` says what it means."""
        self.attempts += 1
        return self._attempt(writer)

    @abstractmethod
    def _attempt(self, writer: Writer) -> Outcome: ...

    def outcome_of(self, error: BaseException) -> Outcome:
        error = explain(error)
        problem = str(error)
        counts = self.counts + self._lost() + Counts(failed_chunks=1, errors=(problem,))
        retryable = self._may_retry and not isinstance(error, TerminalError)
        return Outcome(counts, problem, retryable, False, isinstance(error, ConfigurationError))

    def _lost(self) -> Counts:
        """What a failure of the chunk leaves undone."""
        return Counts()

    def _watch(self, **more: Any) -> Watch:
        return Watch(self.timeout, self.options.chunk_timeout, time.monotonic(), **more)

    def _drive(
        self, worker: Worker, watch: Watch, writer: Writer, job: type[Job], *arguments: Any
    ) -> None:
        """Run a job on a worker to its end."""
        finished = worker.call(_begin, job, arguments, watch=watch)
        while True:
            self._write(writer, lambda: worker.call(_write, watch=watch))
            if finished:
                return
            finished = worker.call(_advance, watch=watch)

    def _write(self, writer: Writer, write: Callable[[], None]) -> None:
        try:
            writer(write)
        except Exception as error:
            # The write has had its retries. Only results that died with a worker need computing.
            self._may_retry &= isinstance(error, WorkerLost) and self.idempotent
            raise


def _begin(context: WorkerContext, job: Callable[..., Job], arguments: tuple[Any, ...]) -> bool:
    context.held = job(context, *arguments)
    return _advance(context)


def _advance(context: WorkerContext) -> bool:
    job: Job = context.held
    return job.advance()


def _write(context: WorkerContext) -> None:
    context.held.write()
