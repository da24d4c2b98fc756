"""Process-wide settings, for the processes that this package starts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from prefect_builders.stores.mongo.private import skip_wait_at_exit

ALLOCATIONS_PER_COLLECTION = 200_000


def tune_process() -> None:
    """Make the garbage collector run rarely, and the process exit without delay."""
    # Documents are many small containers without cycles, so the collector finds nothing in them.
    gc.freeze()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    skip_wait_at_exit()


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
