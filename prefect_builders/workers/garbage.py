"""The garbage collector's settings, for the processes that this package starts."""

import gc

ALLOCATIONS = 200_000


def collect_less() -> None:
    """Documents are many small containers without cycles, and looking among them is in vain.

    At Python's default of 700 allocations, that took a fifth of a build's time.
    """
    gc.freeze()
    gc.set_threshold(ALLOCATIONS)
