"""The garbage collector's settings, for the processes that this package starts."""

import gc

ALLOCATIONS = 200_000


def collect_less() -> None:
    """Documents are many small containers without cycles, and looking among them is in vain."""
    gc.freeze()
    gc.set_threshold(ALLOCATIONS)
