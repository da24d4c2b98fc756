"""What one round of a watch takes over from the rounds before it.

A round is an ordinary `TemplateRun` that is given a `RunPolicy`. Other runs use the defaults.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from prefect_builders.incremental.changes.unsaved import UnsavedProgress
from prefect_builders.incremental.manifest.record import BuilderVersion
from prefect_builders.incremental.planner.input_sizes import InputSize
from prefect_builders.workers import Pool

PoolProvider = Callable[[str, Callable[[], Pool]], Pool]
"""Is given a fingerprint's digest and a function that starts new workers, and returns a pool."""

PEAK_MINUTES = 10


@dataclass(frozen=True)
class RecentPeaks:
    """The most items, and the largest inputs, that a builder had in the last `PEAK_MINUTES`.

    A source that is being emptied loses only a little between two rounds of a watch. So the losses
    are also counted from these peaks.
    """

    items: int = 0
    inputs: Mapping[str, InputSize] = field(default_factory=dict)


def _always_due(key: Any) -> bool:
    return True


def _new_workers(fingerprint: str, start: Callable[[], Pool]) -> Pool:
    return start()


@dataclass(frozen=True, kw_only=True)
class RunPolicy:
    """What a run takes over from the runs just before it. The defaults suit a run by itself.

    Attributes
    ----------
    is_followed_by_another : bool
        Whether the next run comes at once, as in a watch, and mends what this one leaves stale.
    last_version : BuilderVersion, optional
        The version that this program last recorded. If another has run since, this run stops.
    is_due : callable
        Says whether an item that has failed before has waited long enough to be tried again.
    item_seconds : float
        What an item took lately. Work that is known to be quick is cut into fewer chunks.
    is_prepared : bool
        Whether a run has lately seen to the indexes, and removed any record of checks that the
        builder no longer has. A run that scans looks at the indexes all the same.
    may_put_off_saving : bool
        Whether a run that has only advanced in its feeds may leave the manifest to a later one.
    unsaved : UnsavedProgress, optional
        What the last run has left in that way.
    provide_pool : callable
        Gives the run its workers. The run closes the pool when it ends.
    """

    is_followed_by_another: bool = False
    last_version: BuilderVersion | None = None
    is_due: Callable[[Any], bool] = _always_due
    item_seconds: float = math.inf
    is_prepared: bool = False
    may_put_off_saving: bool = False
    unsaved: UnsavedProgress | None = None
    peaks: RecentPeaks = field(default_factory=RecentPeaks)
    provide_pool: PoolProvider = _new_workers
