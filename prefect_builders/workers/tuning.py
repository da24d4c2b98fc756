"""Process-wide settings, for the processes that this package starts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from prefect_builders.stores.mongo.private import skip_wait_at_exit

ALLOCATIONS = 200_000


def tune_process() -> None:
    # Documents are many small containers without cycles, and looking among them is in vain.
    gc.freeze()
    gc.set_threshold(ALLOCATIONS)
    skip_wait_at_exit()


@contextmanager
def importing_for_good() -> Iterator[None]:
    """What a library makes as it is imported is never garbage, and Prefect makes a great deal."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
