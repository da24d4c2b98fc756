"""A hand-written builder's items and results, one batch at a time.

`batches` cuts the items of `get_items` into batches, `process` calls `process_item` on each item,
and `Results` passes the results to `update_targets`. `chunks.py` puts these steps together.
"""

from __future__ import annotations

import heapq
import pickle
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

from bson import ObjectId

from prefect_builders.engine.adapter import adapt
from prefect_builders.engine.protocol import stores_of
from prefect_builders.engine.report import MAX_SLOWEST, Counts, Timing
from prefect_builders.incremental import marks
from prefect_builders.incremental.failures import Failure
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.workers import WorkerContext
from prefect_builders.workers.faults import headline

BATCH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ItemsRead:
    """A worker's note that it holds this many items, whose results are not written yet."""

    count: int


@dataclass(frozen=True)
class ItemRaised:
    """A worker's note that the error which follows came from the item of this number."""

    number: int


@dataclass(frozen=True)
class Batch:
    """The items for one call of `update_targets`.

    `first` is the number of the first item, counted from 1. `pickles` has each item's pickle, or is
    empty if any item cannot be pickled. `is_last` says that the items ran out in this batch.
    """

    items: list[Any]
    first: int
    pickles: list[bytes]
    is_last: bool


def batches(items: Iterator[Any], size: int) -> Iterator[Batch]:
    """Yield batches of `size` items, or fewer if they are large. No item is read ahead."""
    first = 1
    while True:
        batch = _next_batch(items, size, first)
        if batch.items:
            yield batch
        if batch.is_last:
            return
        first += len(batch.items)


def _next_batch(items: Iterator[Any], size: int, first: int) -> Batch:
    taken = []
    pickles = []
    total_bytes = 0
    is_last = True
    for item in items:
        taken.append(item)
        pickles.append(_pickled(item))
        total_bytes += len(pickles[-1])
        if len(taken) >= size or total_bytes >= BATCH_BYTES:
            is_last = False
            break
    if not all(pickles):
        pickles = []
    return Batch(taken, first, pickles, is_last)


def _pickled(value: Any) -> bytes:
    """Return the value's pickle, or empty bytes if it cannot be pickled."""
    try:
        return pickle.dumps(value)
    except Exception:  # noqa: BLE001 - `__reduce__` may raise anything
        return b""


def describe(builder: UserBuilder, item: Any, number: int) -> str:
    """Name an item by its key if it has one. Its content stays out of messages."""
    sample = item[0] if isinstance(item, list | tuple) and item else item
    if isinstance(sample, dict):
        for store in stores_of(builder):
            if (key := get_path(sample, store.key)) is not None:
                return f"the item with {store.key} {show_key(key)}"
    elif isinstance(sample, int | ObjectId) or (isinstance(sample, str) and len(sample) < 80):
        return f"item {show_key(sample)}"
    return f"item number {number}"


def process(
    builder: UserBuilder, context: WorkerContext, numbered: Sequence[tuple[int, Any]]
) -> list[tuple[Any, float]]:
    """Return each item's result and its seconds. An error gets a note that names its item."""
    results = []
    current_item = context.current_item
    for number, item in numbered:
        label = describe(builder, item, number)
        started = current_item.begin(number, label)
        try:
            result = builder.process_item(item)
            if isinstance(result, GeneratorType):
                result = list(result)  # its work is done here, and a write can be tried twice
        except (Exception, SystemExit) as error:
            error.add_note(f"while processing {label}")
            context.notify(ItemRaised(number))
            raise
        finally:
            current_item.end()
        results.append((result, time.monotonic() - started))
    return results


class Results:
    """A processed batch, ready for `update_targets`."""

    def __init__(
        self,
        builder: UserBuilder,
        batch: Batch,
        timed: Sequence[tuple[Any, float]],
        keep_copy: bool,
    ) -> None:
        self.builder = builder
        self.results = [result for result, _ in timed if result is not None]
        # A write that fails may have altered its results first, so a retry takes a copy.
        self._copy = _pickled(self.results) if keep_copy else b""
        self._tried = False
        failures = tuple(self._failures())
        slowest_positions = heapq.nlargest(MAX_SLOWEST, range(len(timed)), lambda at: timed[at][1])
        # Adding to empty counts cuts the list of failures to its limit.
        self.counts = Counts() + Counts(
            built=len(self.results) - len(failures),
            failed=len(failures),
            failures=failures,
            slowest=tuple(
                Timing(timed[at][1], describe(builder, batch.items[at], batch.first + at))
                for at in slowest_positions
            ),
        )

    def _failures(self) -> Iterator[Failure]:
        """Yield the failures among the results, as a template turns an item's error into one."""
        adapter = adapt(self.builder)
        for result in self.results:
            if isinstance(result, dict) and adapter.is_failure(result):
                error = headline(Exception(result.get("error") or "it failed or timed out"))
                key = adapter.key_of(result)
                traceback = get_path(result, f"{marks.FIELD}.traceback") or ""
                yield Failure(key, error.removeprefix("Exception: "), traceback).as_reported()

    def write(self) -> None:
        """Call `update_targets`. A second try gets the copy of the results, if one was kept."""
        results = list(self.results)
        if self._tried and self._copy:
            results = pickle.loads(self._copy)
        self._tried = True
        self.builder.update_targets(results)
