"""Pools that start workers when they are first needed and replace those that die.

A caller borrows a worker with `with pool.lease() as worker:`, and runs functions on it with
`worker.call`. A `ProcessPool` has real processes. A `LocalPool` runs the same calls in the calling
thread, for a serial run or a builder that cannot be pickled.
"""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect_builders.errors import Cancelled
from prefect_builders.workers.pickling import PickledPayload
from prefect_builders.workers.process import GRACE_SECONDS, LocalWorker, Worker, WorkerProcess
from prefect_builders.workers.spare import spare_slot

_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
"""The files that hold a container's CPU quota and its period, in cgroups 2 and in cgroups 1."""


def cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that this process may use, within any container's CPU limit."""
    if hasattr(os, "sched_getaffinity"):
        usable = len(os.sched_getaffinity(0))
    else:
        usable = os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # With no limit, version 2 says "max" and 1 says -1.
            text = " ".join((cgroup / file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(usable, math.ceil(quota / period))
    return usable


class Budget:
    """How many workers may be busy at once. Pools that share a budget take turns."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._slots = threading.Semaphore(size)

    def slot(self) -> AbstractContextManager[object]:
        """Return a context that waits for a free slot, and holds it until the block ends."""
        return self._slots


class Pool(ABC):
    """Workers that all hold the same object."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.closed = False

    @abstractmethod
    def lease(self) -> AbstractContextManager[Worker]:
        """Wait for a slot of the budget, and lend the block a worker that nobody else uses."""

    def warm(self, count: int) -> None:  # noqa: B027
        """Start up to `count` workers ahead of need."""

    def close(self) -> None:
        """End every worker. Work in progress raises `Cancelled`."""
        self.closed = True

    def _check_open(self) -> None:
        if self.closed:
            raise Cancelled("the run was stopped")


class LocalPool(Pool):
    """One worker, which is the calling thread."""

    def __init__(self, payload: Any) -> None:
        super().__init__(Budget(1))
        self._worker = LocalWorker(payload)

    @contextmanager
    def lease(self) -> Iterator[Worker]:
        with self.budget.slot():
            self._check_open()
            yield self._worker


class ProcessPool(Pool):
    """Worker processes. `log_levels` gives the level of each logger in them, by name.

    Attributes
    ----------
    spare_slot : SpareSlot
        Where it looks for a spare worker, before it starts a new one.
    """

    keeps_workers = True

    def __init__(
        self, pickled: PickledPayload, budget: Budget, log_levels: dict[str, int] | None = None
    ) -> None:
        super().__init__(budget)
        self.pickled = pickled
        self.log_levels = log_levels or {}
        self.spare_slot = spare_slot
        self._idle: list[WorkerProcess] = []
        self._busy: set[WorkerProcess] = set()
        self._lock = threading.Lock()

    def warm(self, count: int) -> None:
        with self._lock:
            if self.closed:
                return
            for _ in range(min(count, self.budget.size) - self.size):
                self._idle.append(self._start_worker())

    @property
    def size(self) -> int:
        """The number of its workers, idle or busy."""
        return len(self._idle) + len(self._busy)

    def shrink(self, size: int) -> None:
        """End idle workers until no more than `size` workers are left. More start when needed."""
        with self._lock:
            leaving = self._idle[: max(0, self.size - size)]
            del self._idle[: len(leaving)]
        for worker in leaving:
            worker.dismiss()
        for worker in leaving:
            worker.kill(GRACE_SECONDS)

    def _start_worker(self) -> WorkerProcess:
        return self.spare_slot.new_worker(self.pickled, self.log_levels)

    @contextmanager
    def lease(self) -> Iterator[Worker]:
        with self.budget.slot():
            worker = self._take()
            try:
                yield worker
            finally:
                self._take_back(worker)

    def _take_back(self, worker: WorkerProcess) -> None:
        """Keep a returned worker for the next lease, or end it."""
        with self._lock:
            self._busy.remove(worker)
            if worker.alive and self.keeps_workers and not self.closed:
                self._idle.append(worker)
            else:
                worker.dismiss()
                worker.kill(GRACE_SECONDS)

    def _take(self) -> WorkerProcess:
        """Return an idle worker that is still alive, or else start one."""
        with self._lock:
            self._check_open()
            while self._idle and not self._idle[0].alive:
                self._idle.pop(0).kill()
            worker = self._idle.pop(0) if self._idle else self._start_worker()
            self._busy.add(worker)
            return worker

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for worker in self._busy:
                worker.cancel()
            # All are dismissed before any is waited for, so that they exit side by side.
            for worker in self._idle:
                worker.dismiss()
            while self._idle:
                self._idle.pop().kill(GRACE_SECONDS)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemotePool, (self.pickled, self.log_levels)


class _RemotePool(ProcessPool):
    """A pool sent to another machine with a task. No one there will close it, so it keeps none."""

    keeps_workers = False

    def __init__(self, pickled: PickledPayload, log_levels: dict[str, int]) -> None:
        super().__init__(pickled, Budget(1), log_levels)
