"""Mapping `process_item` over a run's chunks, with a bounded number in flight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from prefect import Task
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture

from prefect_builders.engine.chunk import Chunk, Outcome
from prefect_builders.engine.run import Run
from prefect_builders.errors import WorkerLost
from prefect_builders.tasks.build import ChunkFailed
from prefect_builders.workers import explained

POLL_SECONDS = 0.1


def map_chunks(task: Task[..., Outcome], run: Run) -> Iterator[tuple[Chunk, Outcome]]:
    """Each chunk with its outcome, as they finish.

    `Task.map` needs all the chunks at the start. A run makes them as they are needed, and makes
    more when a slow chunk shares its work.
    """
    finished = SimpleQueue[tuple[Chunk, PrefectFuture[Outcome]]]()

    def submit(chunk: Chunk) -> None:
        future = task.submit(chunk, run.logger.name)
        future.add_done_callback(lambda _: finished.put((chunk, future)))

    while True:
        with explained():
            # A cancelled run raises here, as chunks on other machines would not end of themselves.
            has_room = len(run.in_flight) < run.window
            chunk = run.next_chunk() if has_room or run.cancelled else None
        if chunk and chunk.portable:
            submit(chunk)
        elif chunk:
            yield chunk, _outcome(chunk, task(chunk, run.logger.name, return_state=True))
        elif not run.in_flight:
            return
        else:
            with suppress(Empty):
                chunk, future = finished.get(timeout=POLL_SECONDS)
                future.wait()
                yield chunk, _outcome(chunk, future.state)


def _outcome(chunk: Chunk, state: State[Any]) -> Outcome:
    result = state.result(raise_on_failure=False) if state.is_final() else None
    if isinstance(result, ChunkFailed):
        return result.outcome
    if isinstance(result, Outcome):
        return result
    return chunk.outcome_of(WorkerLost(f"chunk {chunk.label} ended {state.name}: {state.message}"))
