"""The four tasks. They supervise: documents stay in the stores and the workers."""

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


class Chunk:
    """The argument of `process_item`. Prefect retries with the same one, so it keeps what is left.

    It is no dataclass, or Prefect would search all its keys for futures.
    """

    def __init__(self, loaded: LoadedBuilder, spec: ChunkSpec) -> None:
        self.loaded, self.spec, self.label = loaded, spec, spec.label


class ChunkFailed(BuildersError):
    """An attempt at a chunk left something unbuilt."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.problem


def prechunk(run: Run) -> None:
    """Work out the stale work, and split it."""
    with explained():
        run.prechunk()


def process_item(chunk: Chunk, logger_name: str) -> Outcome | State[Any]:
    """Have a worker build what is left of a chunk."""
    retry_writes = write_may_heal if chunk.spec.idempotent else None
    name = f"update_targets {chunk.label}"
    task = as_task(update_targets, chunk.spec.options, retry_writes, task_run_name=name)

    def writer(write: Callable[[], None]) -> None:
        # A write stands whatever becomes of its chunk. Uncommitted, it would show as RolledBack.
        with transaction(commit_mode=CommitMode.EAGER):
            task(write)

    with forwarding(logger_name), when_abandoned(chunk.loaded.pool.close):
        outcome = run_chunk(chunk.loaded, chunk.spec, writer)
    chunk.spec = outcome.remaining or chunk.spec
    if outcome.cancelled:
        return Cancelled(message=outcome.problem, data=ChunkFailed(outcome))
    if outcome.problem:
        raise ChunkFailed(outcome)
    return outcome


def update_targets(write: Callable[[], None]) -> None:
    """Write results where they are held, so that a retry computes nothing again."""
    with explained():
        write()


def finalize(run: Run) -> Report:
    """Remove orphans and call the builder's `finalize`, if the run is complete."""
    with explained():
        return run.finalize()


def _left_work(error: BaseException) -> bool:
    return isinstance(error, ChunkFailed) and error.outcome.retryable


class Tasks:
    """The tasks, with one run's retry settings."""

    def __init__(self, options: Options) -> None:
        self.prechunk = as_task(prechunk, options, plan_may_heal, task_run_name="prechunk")
        self.process_item = as_task(
            process_item, options, _left_work, task_run_name="process_item {chunk.label}"
        )
        self.finalize = as_task(finalize, options, task_run_name="finalize")
