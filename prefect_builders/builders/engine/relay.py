"""Running `process_item` on workers for a builder that lives in this process.

The workers' copies are kept in step with the original, so the result is that of a serial run.
"""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterable
from typing import Any

from prefect_builders.builders import habits
from prefect_builders.builders.engine.batches import Batch, process
from prefect_builders.errors import ConfigurationError, NotPortable
from prefect_builders.workers import Desk, LocalPool, Pool, ProcessPool, Watch, Worker, spread

PROCESSING = ("process_item", "unary_function")


class Relay:
    def __init__(self, builder: Any, pool: Pool, logger: logging.Logger) -> None:
        self.builder, self.pool, self.logger = builder, pool, logger
        self._needed = habits.mentioned(builder, *PROCESSING)
        self._carried_back = habits.changed(builder, *PROCESSING)
        self._as_connected = dict(vars(builder))
        self._state: dict[str, bytes] = {}
        if self._carried_back and isinstance(pool, ProcessPool):
            message = "process_item changes self.%s, so one worker takes the items in order."
            logger.warning(message, min(self._carried_back))

    def process(self, batch: Batch, done: dict[int, Any], watch: Watch) -> list[tuple[Any, float]]:
        """The timed results of the batch. `done` keeps those of earlier attempts."""

        def process_slice(worker: Worker, pairs: list[tuple[int, Any]]) -> list[Any]:
            numbered = [(batch.first + position, item) for position, item in pairs]
            known = worker.prepared if isinstance(worker.prepared, dict) else {}
            news = {name: data for name, data in state.items() if known.get(name) is not data}
            worker.prepared = None  # in doubt until the call has returned
            timed, changed = worker.call(_process, news, numbered, self._carried_back, watch=watch)
            vars(self.builder).update(changed)
            worker.prepared = {n: data for n, data in state.items() if n not in self._carried_back}
            return timed

        try:
            state = self._refreshed_state()
            workers = 1 if self._carried_back else None
            return spread(self.pool, batch.items, done, process_slice, workers)
        except NotPortable as error:
            self._come_home(error, watch)
            return self.process(batch, done, watch)

    def _refreshed_state(self) -> dict[str, bytes]:
        """Every attribute at first, and later those that `process_item` names."""
        if not isinstance(self.pool, ProcessPool):
            return {}
        for name, value in vars(self.builder).items():
            if name in self._needed or name not in self._state:
                try:
                    data = self.pool.parcel.dumps(value)
                except NotPortable:
                    # What `connect` made, each worker's own `connect` makes too.
                    if name in self._needed and value is not self._as_connected.get(name):
                        raise
                    data = b""
                if data != self._state.get(name):
                    self._state[name] = data
        return dict(self._state)

    def _come_home(self, error: NotPortable, watch: Watch) -> None:
        reason = f"an item, a result or the builder's state {error}"
        if watch.item_timeout or watch.chunk_timeout or isinstance(self.pool, LocalPool):
            raise ConfigurationError(f"a timeout needs worker processes, but {reason}.")
        self.logger.warning("Processing in one process, because %s.", reason)
        self.pool = LocalPool(self.builder)


def _process(
    desk: Desk, state: dict[str, bytes], numbered: list[tuple[int, Any]], wanted: Iterable[str]
) -> tuple[list[tuple[Any, float]], dict[str, Any]]:
    builder = desk.cargo
    if not desk.connected:
        builder.connect()
        desk.connected = True
    vars(builder).update({name: pickle.loads(data) for name, data in state.items() if data})
    timed = process(builder, desk.beacon, numbered)
    return timed, {name: vars(builder)[name] for name in wanted if name in vars(builder)}
