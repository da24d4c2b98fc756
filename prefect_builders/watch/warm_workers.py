"""The worker processes of a watch, which go to the builders that have work.

A process never serves two builders, because the code of one could leave state behind that changes
the other's results. So idle workers end, and a spare one is kept ready for whoever needs it next.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from weakref import WeakSet

from prefect_builders.errors import BuildersError
from prefect_builders.stores.mongo.sharing import sharing_connections
from prefect_builders.workers import (
    Pool,
    ProcessPool,
    Supervision,
    Worker,
    WorkerContext,
    cores,
)
from prefect_builders.workers.spare import SpareSlot
from prefect_builders.workers.tuning import collect_garbage_if_due

KEPT_WORKERS = 3
"""The most recently used workers, which stay however long they are idle."""
IDLE_SECONDS = 20.0
"""How long any other worker may be idle. One that has only caught up ends at once."""
TIDY_SECONDS = 0.5


class WorkerReserve:
    """Keeps the number of a whole watch's idle workers small. Any thread may use it."""

    def __init__(self) -> None:
        self._users: list[WarmWorkers] = []
        self.spare_slot = SpareSlot()
        self._lock = threading.Lock()
        self._starting = threading.Semaphore(cores())
        self._closed = threading.Event()

    def join(self, user: WarmWorkers) -> bool:
        """Look after a stage's workers. Return whether there is room to keep one from the start."""
        with self._lock:
            self._users.append(user)
            return len(self._users) <= KEPT_WORKERS

    def turn_to_start(self) -> AbstractContextManager[object]:
        """Wait for a free core, so that a hundred builders do not start their workers at once.

        None of the user's code runs in the block, so no builder can keep the others waiting.
        """
        return self._starting

    def keep_small(self) -> None:
        """End idle workers and replace the spare one, until the reserve is closed."""
        while not self._closed.wait(TIDY_SECONDS):
            users = sorted(self._users, key=lambda user: user.last_used, reverse=True)
            room = KEPT_WORKERS
            for user in users:
                if user.is_idle:
                    user.shrink(room)
                room = max(0, room - user.size)
            if any(user.lacks_workers for user in users):
                self._start_spare()

    def _start_spare(self) -> None:
        with self._lock:
            if not self._closed.is_set():
                self.spare_slot.fill()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.spare_slot.clear()


class WarmWorkers:
    """Keeps one stage's workers between its rounds, for as long as its fingerprint is the same.

    Attributes
    ----------
    last_used : float
        When a worker last had something to do, by `time.monotonic`.
    """

    def __init__(self, reserve: WorkerReserve) -> None:
        self._reserve = reserve
        self._pool: ProcessPool | None = None
        self._fingerprint = ""
        self._prepared = WeakSet[Worker]()
        self._rounds = 0
        self._is_lent = False
        self._has_built_changes = False
        self.last_used = 0.0
        self._loads_ahead = reserve.join(self)

    @property
    def size(self) -> int:
        pool = self._pool
        return pool.size if pool else 0

    @property
    def lacks_workers(self) -> bool:
        return self._pool is not None and not self.size

    @property
    def is_idle(self) -> bool:
        if self._is_lent:
            return False
        return not self._has_built_changes or time.monotonic() - self.last_used > IDLE_SECONDS

    def shrink(self, size: int) -> None:
        if pool := self._pool:
            pool.shrink(size)

    def lend(self, fingerprint: str, start: Callable[[], Pool]) -> Pool:
        """Return the workers for a round. They may hold what the code has read."""
        self._rounds += 1
        if not (self._pool and self._fingerprint == fingerprint):
            self.close()
            pool = start()
            if not isinstance(pool, ProcessPool):
                return pool
            pool.spare_slot = self._reserve.spare_slot
            self._pool = pool
            self._fingerprint = fingerprint
            self._load_ahead(pool)
        self._is_lent = True
        return _BorrowedPool(self._pool, self)

    def take_back(self) -> None:
        self._is_lent = False

    def _load_ahead(self, pool: ProcessPool) -> None:
        """Have a worker import the user's code before the first change comes, if it can stay."""
        if self._loads_ahead:
            with suppress(BuildersError), self.lease(pool) as worker:  # A chunk will report it.
                worker.call(_load, supervision=Supervision())

    @contextmanager
    def lease(self, pool: ProcessPool) -> Iterator[Worker]:
        """Lend the block one of the pool's workers, which is ready to go on for a long time."""
        with ExitStack() as stack:
            with ExitStack() as starting:
                if not pool.size:
                    starting.enter_context(self._reserve.turn_to_start())
                worker = stack.enter_context(pool.lease())
                if worker not in self._prepared:
                    worker.call(_share_connections, supervision=Supervision())
                    self._prepared.add(worker)
            self._has_built_changes |= self._rounds > 1
            yield worker
            self.last_used = time.monotonic()
            with suppress(BuildersError):  # The chunk is done, and may have ended the worker.
                worker.call(_tidy_up, supervision=Supervision())

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool:
            pool.close()


class _BorrowedPool(Pool):
    """A round's use of the warm workers. Closing it leaves them running."""

    def __init__(self, pool: ProcessPool, owner: WarmWorkers) -> None:
        super().__init__(pool.budget)
        self._pool = pool
        self._owner = owner

    def lease(self) -> AbstractContextManager[Worker]:
        self._check_open()
        return self._owner.lease(self._pool)

    def close(self) -> None:
        super().close()
        self._owner.take_back()


def _share_connections(context: WorkerContext) -> None:
    context.at_exit.enter_context(sharing_connections())


def _tidy_up(context: WorkerContext) -> None:
    collect_garbage_if_due()


def _load(context: WorkerContext) -> None:
    context.payload  # noqa: B018
