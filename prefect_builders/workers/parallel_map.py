"""One list of items, processed by all the workers of a pool at once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from prefect_builders.workers.pool import Pool
from prefect_builders.workers.process import Worker

SLICES_PER_WORKER = 4

Slice = list[tuple[int, Any]]
"""Some items, each after its position in the whole list."""


def map_on_workers(
    pool: Pool,
    items: Sequence[Any],
    results: dict[int, Any],
    process: Callable[[Worker, Slice], list[Any]],
    workers: int | None = None,
    after_last_slice: Callable[[Worker], None] = lambda worker: None,
) -> list[Any]:
    """Return the items' results, in order. `process` returns the results for one slice.

    Results are also kept in `results`, by position. After an error, call again with the same
    dict to process only the rest. `after_last_slice` is called for each worker that took part.
    """
    to_do = [(position, item) for position, item in enumerate(items) if position not in results]
    workers = min(workers or pool.budget.size, len(to_do))
    queue = _SliceQueue(to_do, workers)

    def work() -> None:
        try:
            with pool.lease() as worker:
                took_part = False
                while taken := queue.take():
                    positions = [position for position, _ in taken]
                    results.update(zip(positions, process(worker, taken), strict=True))
                    took_part = True
                if took_part:
                    after_last_slice(worker)
        except BaseException:
            queue.clear()  # The other workers then stop after their present slice.
            raise

    if workers == 1:
        work()
    elif workers > 1:
        _on_threads(work, workers)
    return [results[position] for position in range(len(items))]


class _SliceQueue:
    """Hands out slices that shrink towards the end, so that all the workers finish together."""

    def __init__(self, items: Slice, workers: int) -> None:
        self._waiting = deque(items)
        self._workers = workers
        self._lock = threading.Lock()

    def take(self) -> Slice:
        with self._lock:
            size = len(self._waiting)
            if self._workers > 1:
                size = min(size, size // (SLICES_PER_WORKER * self._workers) + 1)
            return [self._waiting.popleft() for _ in range(size)]

    def clear(self) -> None:
        with self._lock:
            self._waiting.clear()


def _on_threads(work: Callable[[], None], count: int) -> None:
    """Call `work` on so many threads. When all have ended, raise the first one's error, if any."""
    threads = ThreadPoolExecutor(count)
    futures = [threads.submit(copy_context().run, work) for _ in range(count)]
    threads.shutdown(wait=False)  # Ctrl-C must get through to whoever closes the pool.
    errors = [future.exception() for future in futures]
    for error in errors:
        if error:
            raise error
