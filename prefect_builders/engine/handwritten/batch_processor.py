"""Running `process_item` on workers for a builder that lives in this process.

The workers' copies are kept in step with the original, so the result is that of a serial run.

This serves every mode but "chunks". `BatchAttempt`, in `chunks.py`, calls it for each batch.
"""

from __future__ import annotations

import io
import pickle
from contextlib import suppress
from typing import Any

import cloudpickle
from xxhash import xxh3_128_digest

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

_NOT_SENT = b""
"""Stands for the pickle of an attribute that has none, and that each worker makes for itself."""


class _UnforeseenChange(Exception):
    """`process_item` changed these attributes in a way that its code does not show."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(names)
        self.names = names


class BatchProcessor:
    """Runs `process_item` over a batch on the workers, as a serial run would have run it.

    Each worker has a copy of the builder. Before a slice of items, it is sent the attributes that
    have changed here. If `process_item` changes attributes itself, one worker takes the whole batch
    in order, and those attributes are copied back afterwards.
    """

    def __init__(self, definition: Definition, pool: Pool, mode: Mode) -> None:
        builder = definition.builder
        self.builder = builder
        self.pool = pool
        self.logger = definition.logger
        self._in_order = mode is not Mode.BATCHES
        self._attributes_used = attribute_use.mentioned(builder, *attribute_use.PROCESSING)
        self._copied_back: set[str] = set()
        if self._in_order:
            self._copied_back = attribute_use.changed(builder, *attribute_use.PROCESSING)
        # A builder that declares batches vouches that what its workers change does not matter.
        self._looks_for_changes = declared_mode(definition) is not Mode.BATCHES
        self._as_connected = dict(vars(builder))
        self._pickles: dict[str, bytes] = {}
        """The latest pickle of each of the builder's attributes."""

    def process(
        self, batch: Batch, done: dict[int, Any], supervision: Supervision
    ) -> list[tuple[Any, float]]:
        """Return each item's result and seconds. `done` keeps those of earlier attempts."""

        def process_slice(worker: Worker, pairs: list[tuple[int, Any]]) -> list[Any]:
            numbered = [(batch.first + position, item) for position, item in pairs]
            return self._process_on(worker, numbered, pickles, supervision)

        def after_last_slice(worker: Worker) -> None:
            if not self._copied_back:  # Otherwise its one slice has been checked already.
                self._refuse_changes(worker, self._watched(pickles), supervision)

        try:
            pickles = self._refreshed_pickles()
            workers = 1 if self._in_order or self._copied_back else None
            return map_on_workers(
                self.pool, batch.items, done, process_slice, workers, after_last_slice
            )
        except NotPortable as error:
            self._use_this_process(error, supervision)
        except _UnforeseenChange as change:
            self._copied_back = self._copied_back | change.names
            self._pickles.clear()
            done.clear()
        # Both handlers have changed how the batch is processed, so try it again.
        return self.process(batch, done, supervision)

    def _process_on(
        self,
        worker: Worker,
        numbered: list[tuple[int, Any]],
        pickles: dict[str, bytes],
        supervision: Supervision,
    ) -> list[Any]:
        """Bring a worker's builder up to date, and have it process a slice of items."""
        copied_back = self._copied_back
        already_sent = worker.prepared if isinstance(worker.prepared, dict) else {}
        to_send = {
            name: data for name, data in pickles.items() if already_sent.get(name) is not data
        }
        watched = self._watched(pickles)

        worker.prepared = None  # Its attributes are unknown until the call has returned.
        timed, changed = worker.call(
            _process, to_send, numbered, copied_back, watched, supervision=supervision
        )
        # Pickling large attributes after every slice would cost too much. The first slice shows
        # most changes early, and nothing may be copied back from a batch that must be done again.
        if copied_back or not already_sent:
            self._refuse_changes(worker, watched, supervision)
        vars(self.builder).update(changed)
        for deleted in copied_back - set(changed):
            vars(self.builder).pop(deleted, None)
            self._pickles.pop(deleted, None)
        worker.prepared = {name: data for name, data in pickles.items() if name not in copied_back}
        return list(timed)

    def _watched(self, pickles: dict[str, bytes]) -> set[str]:
        """Return the attributes that workers are sent, and that `process_item` should only read."""
        if not self._looks_for_changes:
            return set()
        sent = {name for name, data in pickles.items() if data != _NOT_SENT}
        return (self._attributes_used & sent) - self._copied_back

    def _refuse_changes(self, worker: Worker, watched: set[str], supervision: Supervision) -> None:
        """Raise `_UnforeseenChange` if one of these attributes has changed in the worker."""
        if watched and (changed := worker.call(_changed, watched, supervision=supervision)):
            raise _UnforeseenChange(changed)

    def _refreshed_pickles(self) -> dict[str, bytes]:
        """Pickle every attribute once, and those that `process_item` uses for each batch.

        An unchanged attribute keeps its old pickle, so that workers can be compared by identity.
        """
        if not isinstance(self.pool, ProcessPool):
            return {}
        for name, value in vars(self.builder).items():
            if name in self._attributes_used or name not in self._pickles:
                data = self._pickle_of(name, value, self.pool)
                if data != self._pickles.get(name):
                    self._pickles[name] = data
        return dict(self._pickles)

    def _pickle_of(self, name: str, value: Any, pool: ProcessPool) -> bytes:
        """Pickle an attribute. Return `_NOT_SENT` if it cannot be, and workers can do without."""
        try:
            return pool.pickled.dumps(value)
        except NotPortable:
            # What `connect` made, each worker's own `connect` makes too.
            if name in self._attributes_used and value is not self._as_connected.get(name):
                raise
            return _NOT_SENT

    def _use_this_process(self, error: NotPortable, supervision: Supervision) -> None:
        """Give up the workers, because something cannot be pickled. Raise if they are needed."""
        reason = f"an item, a result or the builder's state {error}"
        has_timeout = supervision.item_timeout or supervision.chunk_timeout
        if has_timeout or isinstance(self.pool, LocalPool):
            raise ConfigurationError(f"a timeout needs worker processes, but {reason}.")
        self.logger.warning("Processing in one process, because %s.", reason)
        self.pool = LocalPool(self.builder)


def _process(
    context: WorkerContext,
    pickles: dict[str, bytes],
    numbered: list[tuple[int, Any]],
    copied_back: set[str],
    watched: set[str],
) -> tuple[list[tuple[Any, float]], dict[str, Any]]:
    """In a worker, take on the pickled attributes and process the items.

    Returns the timed results, and the attributes that are to be copied back. `context.job` keeps a
    snapshot of each watched attribute as it was received.
    """
    builder = context.connected_payload()
    attributes = vars(builder)
    received = {name: pickle.loads(data) for name, data in pickles.items() if data != _NOT_SENT}
    attributes.update(received)
    context.job = context.job or {}
    for name in watched & received.keys():
        if not is_store(received[name]):
            context.job[name] = _snapshot(received[name])
    timed = process(builder, context, numbered)
    return timed, {name: attributes[name] for name in copied_back if name in attributes}


def _changed(context: WorkerContext, watched: set[str]) -> set[str]:
    """In a worker, return the watched attributes that are no longer as they were received."""
    attributes = vars(context.payload)
    snapshots: dict[str, bytes] = context.job
    names = watched & snapshots.keys()
    return {name for name in names if _snapshot(attributes.get(name)) != snapshots[name]}


def _snapshot(value: Any) -> bytes:
    """Return a digest of the contents, or no bytes if the value cannot be pickled."""
    # Without its memo, a pickle does not depend on reference counts. But only with it can a pickle
    # hold a cycle, as that of any class from a loose file does.
    for leaves_out_the_memo in (True, False):
        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file)
        pickler.fast = leaves_out_the_memo
        with suppress(Exception):
            pickler.dump(value)
            return xxh3_128_digest(file.getbuffer())
    return b""
