"""Process-wide settings, for the processes that this package starts."""

import gc

from prefect_builders.stores.mongo.private import skip_wait_at_exit

ALLOCATIONS = 200_000


def tune_process() -> None:
    # Documents are many small containers without cycles, and looking among them is in vain.
    gc.freeze()
    gc.set_threshold(ALLOCATIONS)
    skip_wait_at_exit()
