"""Process-wide settings, for the processes that this package starts."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prefect_builders.stores.mongo.private import skip_wait_at_exit

ALLOCATIONS_PER_COLLECTION = 200_000
COLLECTING_SHARE = 0.02
"""The most of a process's time that `collect_garbage_if_due` takes."""

_next_collection = 0.0


def tune_process() -> None:
    """Make the garbage collector run rarely, and the process exit without delay."""
    # Documents are many small containers without cycles, so the collector finds nothing in them.
    gc.freeze()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    skip_wait_at_exit()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Make the garbage collector run rarely during a block, in a process that is the user's."""
    before = gc.get_threshold()
    if not 0 < before[0] < ALLOCATIONS_PER_COLLECTION:  # Another block may have done it already.
        yield
        return
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def collect_garbage_if_due() -> None:
    """Free the cycles that finished work has left, unless that was done a moment ago.

    Python counts objects and not bytes, so it would let many large documents pile up first.
    """
    global _next_collection
    if time.monotonic() < _next_collection:
        return
    began = time.thread_time()
    gc.collect()
    _next_collection = time.monotonic() + (time.thread_time() - began) / COLLECTING_SHARE


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Keep the garbage collector away from the objects that the block's imports create.

    Such objects are never garbage, and Prefect creates a great many.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
