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


def map_on_workers(
    pool: Pool,
    items: Sequence[Any],
    results: dict[int, Any],
    process: Callable[[Worker, list[tuple[int, Any]]], list[Any]],
    workers: int | None = None,
) -> list[Any]:
    """Return the items' results, in order. `process` gets slices of (position, item) pairs.

    Results are also kept in `results`, by position. After an error, call again with the same
    dict to process only the rest. Slices shrink towards the end, so that all finish together.
    """
    waiting = deque(pair for pair in enumerate(items) if pair[0] not in results)
    workers = min(workers or pool.budget.size, len(waiting))
    lock = threading.Lock()

    def next_slice() -> list[tuple[int, Any]]:
        with lock:
            size = len(waiting) // (SLICES_PER_WORKER * workers) + 1
            size = len(waiting) if workers == 1 else min(size, len(waiting))
            return [waiting.popleft() for _ in range(size)]

    def drain() -> None:
        try:
            with pool.lease() as worker:
                while pairs := next_slice():
                    positions = (position for position, _ in pairs)
                    results.update(zip(positions, process(worker, pairs), strict=True))
        except BaseException:
            with lock:
                waiting.clear()
            raise

    if workers == 1:
        drain()
    elif workers:
        threads = ThreadPoolExecutor(workers)
        futures = [threads.submit(copy_context().run, drain) for _ in range(workers)]
        threads.shutdown(wait=False)  # Ctrl-C must get through to whoever closes the pool
        for error in [future.exception() for future in futures]:
            if error:
                raise error
    return [results[position] for position in range(len(items))]
