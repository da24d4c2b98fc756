"""Mapping `process_item` over a run's chunks, with a bounded number in flight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from prefect import Task
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture

from prefect_builders.engine.chunk import ChunkSpec, Outcome
from prefect_builders.engine.dispatch import lost_chunk
from prefect_builders.engine.run import Run
from prefect_builders.errors import WorkerLost
from prefect_builders.tasks.build import ChunkAttemptFailed, PendingChunk
from prefect_builders.workers import explained

POLL_SECONDS = 0.1


def map_chunks(task: Task[..., Any], run: Run) -> Iterator[tuple[ChunkSpec, Outcome]]:
    """Yield each chunk with its outcome, in the order in which they finish.

    `Task.map` needs all the chunks at the start. A run makes them as they are needed, so that
    their keys are never all in memory.
    """
    finished = SimpleQueue[tuple[PendingChunk, PrefectFuture[Outcome]]]()

    def submit(chunk: PendingChunk) -> None:
        future = task.submit(chunk, run.logger.name)
        future.add_done_callback(lambda _: finished.put((chunk, future)))

    while True:
        with explained():
            has_room = len(run.in_flight) < run.window
            # For a cancelled run `next_chunk` raises, so we do not wait for remote chunks to end.
            spec = run.next_chunk() if has_room or run.cancelled else None
        chunk = PendingChunk(run.loaded, spec) if spec else None
        if chunk and chunk.spec.portable and run.loaded.portable:
            submit(chunk)
        elif chunk:  # it cannot be sent to a task runner, so it runs in this thread
            spec = chunk.spec
            state = task(chunk, run.logger.name, return_state=True)
            yield spec, _outcome(chunk, state)
        elif not run.in_flight:
            return
        else:
            with suppress(Empty):
                chunk, future = finished.get(timeout=POLL_SECONDS)
                future.wait()
                yield chunk.spec, _outcome(chunk, future.state)


def _outcome(chunk: PendingChunk, state: State[Any]) -> Outcome:
    """Return the outcome in a task's final state. A task that left none has lost its chunk."""
    result = state.result(raise_on_failure=False) if state.is_final() else None
    if isinstance(result, ChunkAttemptFailed):
        return result.outcome
    if isinstance(result, Outcome):
        return result
    error = WorkerLost(f"chunk {chunk.label} ended {state.name}: {state.message}")
    return lost_chunk(chunk.loaded, chunk.spec, error)
