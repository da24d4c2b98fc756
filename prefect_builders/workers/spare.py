"""A worker that is started before anyone knows which object it will hold.

A new interpreter takes a while to import this package. The `run` command starts a spare before it
imports Prefect, so that the two overlap. A watch has a spare of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect_builders.workers.pickling import PickledPayload
from prefect_builders.workers.process import WorkerProcess


class SpareWorker(WorkerProcess):
    """A process that imports this package, and then waits to be given an object."""

    def __init__(self) -> None:
        super().__init__(PickledPayload(None), {})
        self._folder = Path.cwd()

    def assign(self, pickled: PickledPayload, log_levels: dict[str, int]) -> bool:
        """Give the worker its object, before any call. Return False if it cannot take this one."""
        has_same_variables = pickled.environment == self._pickled.environment
        if not (self.alive and has_same_variables and self._folder == Path.cwd()):
            return False
        self._set_payload(pickled, log_levels)
        return True


class SpareSlot:
    """Holds at most one spare worker, for whichever pool next needs a new one."""

    def __init__(self) -> None:
        self._spare: SpareWorker | None = None
        self._lock = threading.Lock()

    def fill(self) -> None:
        """Start a spare worker, unless there is one."""
        with self._lock:
            if self._spare is None:
                self._spare = SpareWorker()

    def new_worker(self, pickled: PickledPayload, log_levels: dict[str, int]) -> WorkerProcess:
        """Return the spare worker if it can take this object, or else start another."""
        spare = self._take()
        if spare and spare.assign(pickled, log_levels):
            return spare
        if spare:
            spare.kill()
        return WorkerProcess(pickled, log_levels)

    def clear(self) -> None:
        """End the spare worker, if there is one."""
        if spare := self._take():
            spare.kill()

    def _take(self) -> SpareWorker | None:
        with self._lock:
            spare = self._spare
            self._spare = None
        return spare


spare_slot = SpareSlot()
"""The slot that a pool tries first. It stays empty unless a command fills it."""


@contextmanager
def spare_ready() -> Iterator[None]:
    """Have a worker start at once, for the first pool that needs one during the block."""
    spare_slot.fill()
    try:
        yield
    finally:
        spare_slot.clear()
