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
from prefect_builders.tasks.build import Chunk, ChunkFailed
from prefect_builders.workers import explained

POLL_SECONDS = 0.1


def map_chunks(task: Task[..., Any], run: Run) -> Iterator[tuple[ChunkSpec, Outcome]]:
    """Each chunk with its outcome, as they finish.

    `Task.map` needs all the chunks at the start. A run makes them as they are needed, so that
    their keys are never all in memory.
    """
    finished = SimpleQueue[tuple[Chunk, PrefectFuture[Outcome]]]()

    def submit(chunk: Chunk) -> None:
        future = task.submit(chunk, run.logger.name)
        future.add_done_callback(lambda _: finished.put((chunk, future)))

    while True:
        with explained():
            # A cancelled run raises here, as chunks on other machines would not end of themselves.
            has_room = len(run.in_flight) < run.window
            spec = run.next_chunk() if has_room or run.cancelled else None
        chunk = Chunk(run.loaded, spec) if spec else None
        if chunk and chunk.spec.portable and run.loaded.portable:
            submit(chunk)
        elif chunk:
            yield chunk.spec, _outcome(chunk, task(chunk, run.logger.name, return_state=True))
        elif not run.in_flight:
            return
        else:
            with suppress(Empty):
                chunk, future = finished.get(timeout=POLL_SECONDS)
                future.wait()
                yield chunk.spec, _outcome(chunk, future.state)


def _outcome(chunk: Chunk, state: State[Any]) -> Outcome:
    result = state.result(raise_on_failure=False) if state.is_final() else None
    if isinstance(result, ChunkFailed):
        return result.outcome
    if isinstance(result, Outcome):
        return result
    error = WorkerLost(f"chunk {chunk.label} ended {state.name}: {state.message}")
    return lost_chunk(chunk.loaded, chunk.spec, error)
