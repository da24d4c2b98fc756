"""Running `process_item` on workers for a builder that lives in this process.

The workers' copies are kept in step with the original, so the result is that of a serial run.
"""

from __future__ import annotations

import io
import pickle
from contextlib import suppress
from typing import Any

import cloudpickle

from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.handwritten.batches import Batch, process
from prefect_builders.engine.modes import Mode, declared_mode
from prefect_builders.errors import ConfigurationError, NotPortable
from prefect_builders.incremental.definition import Definition
from prefect_builders.stores import is_store
from prefect_builders.workers import (
    LocalPool,
    Pool,
    ProcessPool,
    Supervision,
    Worker,
    WorkerContext,
    map_on_workers,
)


class _Stateful(Exception):
    """`process_item` changed attributes in a way that its code does not show."""


class BatchProcessor:
    """Runs `process_item` over a batch on the workers, and keeps their builders' state in step."""

    def __init__(self, definition: Definition, pool: Pool, mode: Mode) -> None:
        builder = definition.builder
        self.builder = builder
        self.pool = pool
        self.logger = definition.logger
        self._needed = attribute_use.mentioned(builder, *attribute_use.PROCESSING)
        self._in_order = mode is not Mode.BATCHES
        changed = attribute_use.changed(builder, *attribute_use.PROCESSING)
        self._carried_back = changed if self._in_order else set()
        # A builder that declares batches vouches that what its workers change does not matter.
        self._watched = set() if declared_mode(definition) is Mode.BATCHES else self._needed
        self._as_connected = dict(vars(builder))
        self._state: dict[str, bytes] = {}

    def process(
        self, batch: Batch, done: dict[int, Any], supervision: Supervision
    ) -> list[tuple[Any, float]]:
        """The timed results of the batch. `done` keeps those of earlier attempts."""

        def process_slice(worker: Worker, pairs: list[tuple[int, Any]]) -> list[Any]:
            numbered = [(batch.first + position, item) for position, item in pairs]
            known = worker.prepared if isinstance(worker.prepared, dict) else {}
            news = {name: data for name, data in state.items() if known.get(name) is not data}
            worker.prepared = None  # in doubt until the call has returned
            # A worker's first slice is watched. Pickling large state for each would cost too much.
            watched = set() if known else (self._watched & set(state)) - self._carried_back
            arguments = (news, numbered, self._carried_back, watched)
            timed, changed = worker.call(_process, *arguments, supervision=supervision)
            if unforeseen := set(changed) - arguments[2]:
                raise _Stateful(unforeseen)
            vars(self.builder).update(changed)
            worker.prepared = {n: data for n, data in state.items() if n not in self._carried_back}
            return timed

        try:
            state = self._refreshed_state()
            workers = 1 if self._in_order or self._carried_back else None
            return map_on_workers(self.pool, batch.items, done, process_slice, workers)
        except NotPortable as error:
            self._use_this_process(error, supervision)
        except _Stateful as found:
            self._carried_back = self._carried_back | found.args[0]
            self._state.clear()
            done.clear()
        return self.process(batch, done, supervision)

    def _refreshed_state(self) -> dict[str, bytes]:
        """Every attribute at first, and later those that `process_item` names."""
        if not isinstance(self.pool, ProcessPool):
            return {}
        for name, value in vars(self.builder).items():
            if name in self._needed or name not in self._state:
                try:
                    data = self.pool.pickled.dumps(value)
                except NotPortable:
                    # What `connect` made, each worker's own `connect` makes too.
                    if name in self._needed and value is not self._as_connected.get(name):
                        raise
                    data = b""
                if data != self._state.get(name):
                    self._state[name] = data
        return dict(self._state)

    def _use_this_process(self, error: NotPortable, supervision: Supervision) -> None:
        reason = f"an item, a result or the builder's state {error}"
        if (
            supervision.item_timeout
            or supervision.chunk_timeout
            or isinstance(self.pool, LocalPool)
        ):
            raise ConfigurationError(f"a timeout needs worker processes, but {reason}.")
        self.logger.warning("Processing in one process, because %s.", reason)
        self.pool = LocalPool(self.builder)


def _process(
    context: WorkerContext,
    state: dict[str, bytes],
    numbered: list[tuple[int, Any]],
    wanted: set[str],
    watched: set[str],
) -> tuple[list[tuple[Any, float]], dict[str, Any]]:
    """The timed results, and the attributes that are `wanted`, or `watched` and changed."""
    builder = context.connected_payload()
    attributes = vars(builder)
    attributes.update({name: pickle.loads(data) for name, data in state.items() if data})
    watched = {name for name in watched if state.get(name) and not is_store(attributes[name])}
    before = {name: _snapshot(attributes[name]) for name in watched}
    timed = process(builder, context, numbered)
    changed = {name for name in watched if _snapshot(attributes.get(name)) != before[name]}
    return timed, {name: attributes[name] for name in wanted | changed if name in attributes}


def _snapshot(value: Any) -> bytes:
    """Equal for equal contents: without the memo, which depends on reference counts."""
    pickler = cloudpickle.Pickler(file := io.BytesIO())
    pickler.fast = True
    with suppress(Exception):  # a cycle or a connection, of which the start is still compared
        pickler.dump(value)
    return file.getvalue()
