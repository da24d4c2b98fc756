"""Worker processes that stay between the rounds of a watch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from prefect_builders.errors import BuildersError
from prefect_builders.workers import LocalPool, Pool, Supervision, Worker, WorkerContext


class WarmWorkers:
    """Keeps one stage's workers for as long as its fingerprint stays the same."""

    def __init__(self) -> None:
        self._pool: Pool | None = None
        self._fingerprint = ""

    def lend(self, fingerprint: str, start: Callable[[], Pool]) -> Pool:
        """Return the workers for a round. They may hold what the code has read."""
        if self._pool and self._fingerprint == fingerprint:
            return _BorrowedPool(self._pool)
        self.close()
        pool = start()
        if isinstance(pool, LocalPool):
            return pool
        self._pool = pool
        self._fingerprint = fingerprint
        with suppress(BuildersError), pool.lease() as worker:  # A chunk will report the error.
            worker.call(_load, supervision=Supervision())
        return _BorrowedPool(pool)

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool:
            pool.close()


class _BorrowedPool(Pool):
    """A round's use of the warm workers. Closing it leaves them running."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.budget)
        self._pool = pool

    def lease(self) -> AbstractContextManager[Worker]:
        self._check_open()
        return self._pool.lease()


def _load(context: WorkerContext) -> None:
    """Have a worker import the user's code before the first change comes."""
    context.payload  # noqa: B018
