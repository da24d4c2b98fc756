"""The four Prefect tasks of a build: prechunk, process_item, update_targets and finalize.

Each task only calls the engine. Documents stay in the stores and the worker processes, so none
passes through Prefect.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefect.client.schemas.objects import State
from prefect.states import Cancelled
from prefect.transactions import CommitMode, transaction

from prefect_builders.builders import Options, Report
from prefect_builders.engine.chunk import ChunkSpec, LoadedBuilder, Outcome
from prefect_builders.engine.dispatch import run_chunk
from prefect_builders.engine.retries import plan_may_heal, write_may_heal
from prefect_builders.engine.run import Run
from prefect_builders.errors import BuildersError
from prefect_builders.tasks.dask_private import when_abandoned
from prefect_builders.tasks.logs import forwarding
from prefect_builders.tasks.policy import as_task
from prefect_builders.workers import explained


class PendingChunk:
    """The part of a chunk that is still to be built, as the argument of `process_item`.

    Prefect retries a task with the same argument, so each attempt replaces `spec` with what is
    left. This is not a dataclass, because Prefect would search all the keys of one for futures.
    """

    def __init__(self, loaded: LoadedBuilder, spec: ChunkSpec) -> None:
        self.loaded = loaded
        self.spec = spec
        self.label = spec.label


class ChunkAttemptFailed(BuildersError):
    """An attempt at a chunk left something unbuilt."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.problem


def prechunk(run: Run) -> None:
    """Find the stale items, and split them into chunks."""
    with explained():
        run.prechunk()


def process_item(chunk: PendingChunk, logger_name: str) -> Outcome | State[Any]:
    """Have a worker build what is left of a chunk."""
    retry_writes = write_may_heal if chunk.spec.idempotent else None
    name = f"update_targets {chunk.label}"
    task = as_task(update_targets, chunk.spec.options, retry_writes, task_run_name=name)

    def writer(write: Callable[[], None]) -> None:
        # A write stays even if its chunk fails. Uncommitted, Prefect would show it as RolledBack.
        with transaction(commit_mode=CommitMode.EAGER):
            task(write)

    with forwarding(logger_name), when_abandoned(chunk.loaded.pool.close):
        outcome = run_chunk(chunk.loaded, chunk.spec, writer)
    chunk.spec = outcome.remaining or chunk.spec
    if outcome.cancelled:
        return Cancelled(message=outcome.problem, data=ChunkAttemptFailed(outcome))
    if outcome.problem:
        raise ChunkAttemptFailed(outcome)
    return outcome


def update_targets(write: Callable[[], None]) -> None:
    """Have the worker write the results that it holds, so that a retry computes nothing again."""
    with explained():
        write()


def finalize(run: Run) -> Report:
    """Remove orphans and call the builder's `finalize`, if the run is complete."""
    with explained():
        return run.finalize()


def _is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, ChunkAttemptFailed) and error.outcome.retryable


class BuildTasks:
    """The Prefect tasks of one run, made with that run's retry settings."""

    def __init__(self, options: Options) -> None:
        self.prechunk = as_task(prechunk, options, plan_may_heal, task_run_name="prechunk")
        self.process_item = as_task(
            process_item, options, _is_worth_retrying, task_run_name="process_item {chunk.label}"
        )
        self.finalize = as_task(finalize, options, task_run_name="finalize")
