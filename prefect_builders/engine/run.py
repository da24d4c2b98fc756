"""`Run`, the base class for one build, from connecting to the report.

A run plans and counts, but does no chunk itself: its caller passes each chunk to `run_chunk`.
`start.py` has the simplest such caller. The subclasses are `TemplateRun` and `HandWrittenRun`.
"""

from __future__ import annotations

import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Self

from prefect_builders.calls.event_loop import wait_for
from prefect_builders.engine.checks import Checks, hold_back, owner_by_name
from prefect_builders.engine.chunk import ChunkSpec, LoadedBuilder, Outcome
from prefect_builders.engine.encrypted_fields import check_recorded_fields
from prefect_builders.engine.modes import Decision, Mode, decide
from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.report import Counts, Report
from prefect_builders.engine.withheld_counts import as_reported
from prefect_builders.errors import Cancelled, ConfigurationError, OtherFingerprint
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.workers import Budget, LocalPool, Pool, ProcessPool, cores

CHUNKS_PER_WORKER = 4


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The circumstances of a run, which its caller supplies. The user's choices are `Options`.

    Attributes
    ----------
    run_id : str
        The same for every attempt at one flow run, which lets a retry resume.
    retrying : bool
        Whether an earlier attempt was made.
    serial : bool
        Work in the calling thread, unless a timeout needs a process to kill.
    in_process : bool
        Start no worker process, whatever the timeouts, which then do not apply.
    remote : bool
        Chunks are sent to other machines.
    budget : Budget, optional
        The workers that this run shares with others.
    fan_out : callable, optional
        Runs a builder with its chunks as jobs elsewhere, in place of this machine's workers.
    on_start : callable
        It is given each run as it starts, so that another thread can cancel it.
    """

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    retrying: bool = False
    serial: bool = False
    in_process: bool = False
    remote: bool = False
    budget: Budget | None = None
    fan_out: Callable[[UserBuilder, Options, Setting], Report] | None = None
    on_start: Callable[[Run], None] = lambda run: None


class Run(ABC):
    """One stage of a builder, from its plan to its report.

    Use it as a context manager. Call `connect` and `prechunk`, then `record` the outcome of each
    chunk that `next_chunk` gives, and then call `finalize`.

    Attributes
    ----------
    counts : Counts
        What the plan and the recorded chunks have settled.
    in_flight : set of str
        The labels of the chunks that were handed out, and are not yet recorded.
    loaded : LoadedBuilder
        What `run_chunk` is to be given. It is set by `prechunk`, as is `decision`.
    """

    loaded: LoadedBuilder
    decision: Decision

    def __init__(self, definition: Definition, options: Options, setting: Setting) -> None:
        self.definition = definition
        self.options = options
        self.setting = setting
        self.name = definition.name
        self.logger = definition.logger
        self.budget = setting.budget or Budget(options.workers or cores())
        self.counts = Counts()
        self.in_flight: set[str] = set()
        self._started = time.monotonic()
        self.cancelled = False
        self._misconfigured: list[str] = []
        """The error of each chunk that found a mistake in the builder."""
        self._outdated = ""
        """The error of a chunk that found that another version of the builder has run."""
        self._pool: Pool | None = None
        self._connections = ExitStack()
        self._cleanup = ExitStack()  # for all that planning opens

    def __enter__(self) -> Self:
        self.setting.on_start(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._connections:
            self._cleanup.close()

    @property
    def pool(self) -> Pool:
        assert self._pool is not None, "a run has no workers until it plans"
        return self._pool

    def connect(self) -> None:
        """Open the builder's stores, and refuse those that this run cannot use."""
        if self.setting.remote:
            check_networked(self.definition)
        for store in self.definition.stores:
            self._connections.callback(store.close)
            store.connect_without_creating()
        check_recorded_fields(self.definition)

    def prechunk(self) -> None:
        """Work out what there is to do. If it fails, it can be called again."""
        self._cleanup.close()
        self.counts = Counts()
        hold_back(self.name, self.definition.sources, self.definition.targets)
        self._plan()
        self._begin_checks()

    def _begin_checks(self) -> None:
        _, total = self.progress()
        self.checks.begin(will_write=total != 0, allow_deletes=self.options.allow_deletes)

    @property
    def checks(self) -> Checks:
        return Checks(self.definition, owner_by_name(self.definition))

    def cancel(self) -> None:
        """Kill the work in progress, and hand out no more. Any thread may call it."""
        self.cancelled = True
        if self._pool:
            self._pool.close()

    @abstractmethod
    def _plan(self) -> None:
        """Load the builder on workers, and work out the chunks."""

    @abstractmethod
    def _next(self) -> ChunkSpec | None:
        """Return the next chunk, or None if there is none for now."""

    @property
    @abstractmethod
    def window(self) -> int:
        """How many chunks may be in flight at once."""

    @abstractmethod
    def progress(self) -> tuple[int, int | None]:
        """Return the work done, and the work in all if that is known. Any thread may ask."""

    def outline(self) -> str:
        """Return the plan in a few words, for the logs."""
        _, chunks = self.progress()
        if chunks:
            return f"build what get_items gives, in {chunks:,} chunks"
        return "build what get_items gives"

    def counts_so_far(self) -> Counts:
        """Return the counts, with those of this process's unfinished chunks. Any thread may ask."""
        unfinished = list(self.loaded.progress.values())  # a copy, as other threads change it
        return as_reported(sum(unfinished, self.counts))

    def built_so_far(self) -> int:
        return self.counts_so_far().built

    def next_chunk(self) -> ChunkSpec | None:
        """Return a chunk to attempt, if one is ready. More may come while others are in flight."""
        if self.cancelled:
            raise Cancelled("the run was cancelled")
        if self._outdated:
            return None
        if spec := self._next():
            self.in_flight.add(spec.label)
        return spec

    def record(self, spec: ChunkSpec, outcome: Outcome) -> None:
        """Take in the outcome of a chunk's last attempt."""
        self.in_flight.remove(spec.label)
        if outcome.outdated:
            self._outdated = outcome.problem
        self.loaded.progress.pop(spec.label, None)
        failures = tuple(replace(each, chunk=spec.label) for each in outcome.counts.failures)
        self.take_in(replace(outcome, counts=replace(outcome.counts, failures=failures)))

    def take_in(self, outcome: Outcome) -> None:
        """Add an outcome to the run's counts. Its chunk may have been another process's."""
        self.counts += outcome.counts
        if outcome.misconfigured:
            self._misconfigured.append(outcome.problem)

    @property
    def ok(self) -> bool:
        """Whether the run is green so far: no error, no failed check, and few enough failures."""
        counts = self.counts
        allowed = self.options.failures_allowed(counts.built + counts.failed)
        return not (counts.errors or counts.failed_checks) and counts.failed <= allowed

    @property
    def complete(self) -> bool:
        """Whether the target is now as the builder means it to be."""
        return self.ok and not self.counts.unfinished and not self.options.limit

    def finalize(self) -> Report:
        """End the workers, do what had to wait for all chunks, and return the report."""
        self.pool.close()
        if self._outdated:
            raise OtherFingerprint(self._outdated)
        all_misconfigured = len(self._misconfigured) == self.counts.chunks
        if self._misconfigured and all_misconfigured and not self.counts.built:
            raise ConfigurationError(self._misconfigured[0])
        self._settle()
        has_finalize = hasattr(self.definition.builder, "finalize")
        # A `finalize` may tell the world that the target is ready, so it waits for the publishing.
        if self.complete and has_finalize and not self.definition.writes_a_staged_target:
            self._call_finalize()
        return self.report()

    def _settle(self) -> None:  # noqa: B027
        """Do the work that has to wait for all chunks, before the builder's own `finalize`."""

    def _call_finalize(self) -> None:
        wait_for(self.definition.builder.finalize())

    def report(self) -> Report:
        seconds = time.monotonic() - self._started
        return Report(builder=self.name, ok=self.ok, seconds=seconds) + as_reported(self.counts)

    def _open_pool(self) -> None:
        self._use_pool(self._new_pool())

    def _use_pool(self, pool: Pool) -> None:
        self._pool = pool
        self.loaded = LoadedBuilder(pool)
        self._cleanup.callback(pool.close)

    def _new_pool(self) -> Pool:
        """Decide on the mode, and load the builder where that says."""
        setting = self.setting
        if setting.in_process:
            self._adopt(Decision(Mode.ONE_PROCESS, "the run asks for it"))
        else:
            self._adopt(decide(self.definition, self.options, setting.serial, setting.remote))
        return pool_for(self.definition, self.decision, self.budget)

    def _adopt(self, decision: Decision) -> None:
        """Make this the run's mode, and log it, with a warning if it is slower than expected."""
        self.decision = decision
        level = logging.WARNING if decision.unexpected else logging.DEBUG
        self.logger.log(level, "%s runs in the mode %s.", self.name, decision)


def logger_of(builder: object) -> logging.Logger:
    """Return the logger of a user's builder that has not been through `define`."""
    return getattr(builder, "logger", None) or logging.getLogger(name_of(builder))


def pool_for(definition: Definition, decision: Decision, budget: Budget) -> Pool:
    """Return workers for the builder: processes if it could be pickled, or else this thread."""
    if not decision.pickled:
        return LocalPool(definition.builder)
    logger = definition.logger
    return ProcessPool(decision.pickled, budget, {logger.name: logger.getEffectiveLevel()})


def check_networked(definition: Definition, without: str = "Dask") -> None:
    """Refuse stores that only this machine can reach."""
    for store in definition.stores:
        if not store.networked:
            raise ConfigurationError(
                f"{store.name} cannot be reached from other machines. "
                f"Use MongoDB stores, or run without {without}."
            )
