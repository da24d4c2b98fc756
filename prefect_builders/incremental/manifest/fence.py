"""Keeping a run's writes out of a release that is published while the run is writing.

Publishing swaps a staged collection into the live target's place. A run of the old code that is
still writing would then put old results into the new release. So writes are made inside `fenced`,
which *pins* the collection: they reach the one that was checked, or they fail.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefect_builders.errors import StoreUnavailable
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.stores import Store
from prefect_builders.stores.pins import pinned
from prefect_builders.stores.write_checks import allowed_by


@contextmanager
def fenced(target: Store, checked_record: Callable[[], Manifest | None]) -> Iterator[None]:
    """Let the block write only to the collection for which the run's version was checked.

    `checked_record` returns the builder's stored record, and raises if the run may not write. A
    swap shows in that record before it happens. So the collection is pinned first, and the record
    is checked again. If that passes, no later swap can redirect the block's writes.

    A sink cannot be pinned. It repeats the check once its intent is stored, which a swap waits for.
    """
    with allowed_by(lambda _: checked_record()), _pinned_if_released(target, checked_record):
        yield


@contextmanager
def _pinned_if_released(
    target: Store, checked_record: Callable[[], Manifest | None]
) -> Iterator[None]:
    """Pin the target for the block, unless no release has ever been staged for it."""
    latest = checked_record()
    if latest is None or not latest.release.has_releases:
        yield
        return
    with pinned(target.pin()):
        checked_record()
        try:
            yield
        except StoreUnavailable:
            checked_record()  # If a swap is the cause, this says so.
            raise
