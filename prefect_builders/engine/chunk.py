"""A chunk as values: a `ChunkSpec` goes into an attempt, and an `Outcome` comes out.

This file also has the base classes for the two sides of an attempt. An `Attempt` runs in the
supervisor, and a `Job` runs in the worker. `template/` and `handwritten/` each have their own kinds
of both, and `dispatch.py` picks the kind for a spec.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts
from prefect_builders.errors import (
    Cancelled,
    ConfigurationError,
    OtherFingerprint,
    Superseded,
    TerminalError,
    WorkerLost,
)
from prefect_builders.workers import LocalPool, Pool, Supervision, Worker, WorkerContext, explain

Writer = Callable[[Callable[[], None]], None]
"""Makes a write happen. The flow's is the `update_targets` task, which retries it."""


@dataclass(frozen=True, kw_only=True)
class ChunkSpec:
    """What is left to do of one chunk. Each kind of run adds the work itself.

    Attributes
    ----------
    timeout, idempotent
        The builder's settings of these names.
    done : Counts
        The counts of the items that earlier attempts have finished with.
    """

    portable: ClassVar[bool] = True
    """Whether another thread or machine may attempt it."""

    label: str
    options: Options
    timeout: float | None
    idempotent: bool
    attempt: int = 1
    done: Counts = field(default_factory=lambda: Counts(chunks=1))


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How an attempt at a chunk ended.

    Attributes
    ----------
    counts : Counts
        For all attempts so far.
    problem : str
        Empty if all was built.
    remaining : ChunkSpec, optional
        What another attempt would have to do. `retryable` says whether one could help.
    stopped : bool
        All of its trial items failed, so the others were not tried.
    misconfigured : bool
        The attempt ended with a `ConfigurationError`.
    outdated : bool
        Its worker did not have the run's fingerprint.
    superseded : bool
        Another version of the builder has run, so no further chunk is worth starting.
    vanished : tuple
        Keys that had a document in the target, and whose source went during the run.
    witnesses : tuple
        A key from each batch that was written, by which the run notices a dropped target.
    """

    counts: Counts
    problem: str = ""
    remaining: ChunkSpec | None = field(default=None, repr=False)
    retryable: bool = False
    stopped: bool = False
    misconfigured: bool = False
    outdated: bool = False
    cancelled: bool = False
    superseded: bool = False
    vanished: tuple[Any, ...] = field(default=(), repr=False)
    witnesses: tuple[Any, ...] = field(default=(), repr=False)


class LoadedBuilder:
    """A builder as its chunks reach it: loaded on a pool of workers. It can be pickled for Dask.

    Attributes
    ----------
    progress : dict
        The counts so far of each chunk that is being attempted in this process, by label.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.progress: dict[str, Counts] = {}

    @property
    def portable(self) -> bool:
        return not isinstance(self.pool, LocalPool)


class Job(Protocol):
    """A chunk on the worker's side, where it holds on to results until they are written."""

    def advance(self) -> bool:
        """Process and write until the end (True), or until a write needs the supervisor."""

    def write(self) -> None:
        """Write the results that are waiting."""


S = TypeVar("S", bound=ChunkSpec)


class Attempt(ABC, Generic[S]):
    """One attempt at a chunk, on the side of the supervisor, which watches a worker do it."""

    def __init__(self, loaded: LoadedBuilder, spec: S, writer: Writer) -> None:
        self.loaded = loaded
        self.spec = spec
        self._writer = writer
        self.counts = spec.done
        self.may_retry = True

    @abstractmethod
    def run(self) -> Outcome:
        """Do the work. If this raises, the caller passes the error to `failed`."""

    def failed(self, error: BaseException) -> Outcome:
        """Return the outcome of an attempt that ended with this error."""
        error = explain(error)
        return Outcome(
            counts=self.counts + Counts(failed_chunks=1, errors=(str(error),)),
            problem=str(error),
            remaining=self.remaining(),
            retryable=self.may_retry and not isinstance(error, TerminalError),
            misconfigured=isinstance(error, ConfigurationError),
            outdated=isinstance(error, OtherFingerprint),
            cancelled=isinstance(error, Cancelled),
            superseded=isinstance(error, Superseded),
        )

    def remaining(self) -> S:
        """Return the spec for the next attempt at this chunk."""
        return replace(self.spec, attempt=self.spec.attempt + 1, done=self.counts)

    def count(self, counts: Counts) -> None:
        """Add to the attempt's counts, and publish the new total for the progress display."""
        self.counts = self.counts + counts
        self.loaded.progress[self.spec.label] = self.counts

    def supervision(self, on_note: Callable[[Any], None] = lambda note: None) -> Supervision:
        """Return the timeouts for the calls on a worker. The chunk's own clock starts now."""
        return Supervision(
            self.spec.timeout, self.spec.options.chunk_timeout, time.monotonic(), on_note
        )

    def drive(
        self, worker: Worker, supervision: Supervision, job: type[Job], *arguments: Any
    ) -> None:
        """Run a job on a worker to its end.

        The worker stops whenever it has results that it may not write by itself. The supervisor
        then asks for that write through `write`, and lets the job go on.
        """
        finished = worker.call(_begin, job, arguments, supervision=supervision)
        while True:
            self.write(lambda: worker.call(_write, supervision=supervision))
            if finished:
                return
            finished = worker.call(_advance, supervision=supervision)

    def write(self, write: Callable[[], None]) -> None:
        """Make a write through the caller's `Writer`, which may retry it."""
        try:
            self._writer(write)
        except Exception as error:
            # The write has had its retries. Only results that died with a worker need computing.
            self.may_retry &= isinstance(error, WorkerLost) and self.spec.idempotent
            raise


def _begin(context: WorkerContext, job: Callable[..., Job], arguments: tuple[Any, ...]) -> bool:
    """In the worker, create the job and start it. Return whether it has reached its end."""
    context.job = job(context, *arguments)
    return _advance(context)


def _advance(context: WorkerContext) -> bool:
    job: Job = context.job
    return job.advance()


def _write(context: WorkerContext) -> None:
    context.job.write()
