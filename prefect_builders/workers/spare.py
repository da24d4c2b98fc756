"""A worker that is started before anyone knows which object it will hold."""

from __future__ import annotations

from prefect_builders.workers.pickling import PickledPayload
from prefect_builders.workers.process import WorkerProcess


class SpareWorker(WorkerProcess):
    """A process that imports this package, and then waits to be given an object."""

    def __init__(self) -> None:
        super().__init__(PickledPayload(None), {})

    def assign(self, pickled: PickledPayload, log_levels: dict[str, int]) -> bool:
        """Give the worker its object, before any call. Return False if it cannot take this one."""
        if not self.alive or pickled.environment != self._pickled.environment:
            return False
        self._set_payload(pickled, log_levels)
        return True
