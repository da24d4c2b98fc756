"""`count_falls_at_most`, the check that a target does not lose too many of its documents."""

from __future__ import annotations

from datetime import timedelta

from prefect_builders.checks.documents import SAMPLE_KEYS, CheckFailed, keys_of, listed
from prefect_builders.engine.ready_checks import CheckHistory, ReadyCheck
from prefect_builders.engine.template.policy import PEAK_MINUTES
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks, present
from prefect_builders.incremental.target.leftovers import IF_MEANT
from prefect_builders.incremental.target.live_view import LiveView
from prefect_builders.stores import Store
from prefect_builders.stores.documents.timestamps import to_datetime

UNCOUNTED_PART = 0.1
"""The documents are counted again once the changes come to this part of the allowed fall."""


def count_falls_at_most(share: float) -> ReadyCheck:
    """Return a check that the number of documents does not fall by more than a share, such as 0.1.

    It compares with the count when it last passed, or with a higher one from the last ten minutes,
    so that the small losses in a watch's rounds add up. `allow_deletes` accepts any fall.
    """
    if isinstance(share, bool) or not (isinstance(share, int | float) and 0 <= share < 1):
        raise ConfigurationError(
            f"count_falls_at_most takes a share from 0 to below 1, such as 0.1, not {share!r}."
        )
    return _Count(share)


class _Count(ReadyCheck):
    """Its memory has the last `count`, the `changes` since then, and the `peak` with `peak_at`."""

    def __init__(self, share: float) -> None:
        super().__init__("count_falls_at_most", [])  # Another share keeps the earlier count.
        self._share = share

    def examine(self, target: Store, history: CheckHistory) -> None:
        memory = history.memory
        ids = history.changed_ids(target)
        now = to_datetime(present.now())
        has_counted = "count" in memory
        peak = 0
        if has_counted:
            is_recent = now - to_datetime(memory["peak_at"]) <= timedelta(minutes=PEAK_MINUTES)
            peak = memory["peak"] if is_recent else memory["count"]
        fewest = peak - self._share * peak

        if has_counted and ids is not None:
            changes = memory["changes"] + len(ids)
            are_few = changes <= UNCOUNTED_PART * self._share * memory["count"]
            if are_few and memory["count"] - changes >= fewest:
                memory["changes"] = changes
                return

        count = LiveView(target).count()
        if count < fewest:
            raise CheckFailed(
                f"the documents fell from {peak:,} to {count:,}, which is more than "
                f"{100 * self._share:g}%{_examples(target, peak - count)}. {IF_MEANT}"
            )
        if count >= peak or peak != memory["peak"]:
            memory |= {"peak": max(count, peak), "peak_at": now}
        memory |= {"count": count, "changes": 0}


def _examples(target: Store, lost: int) -> str:
    """Name some documents that are leaving. A template only marks those until its checks pass."""
    orphans = {marks.TAG: {"$regex": f":{marks.State.ORPHAN}$"}}
    found = target.query(orphans, [target.key], limit=min(lost, SAMPLE_KEYS))
    keys = list(keys_of(found, target))
    return f" ({listed(keys, lost, target)})" if keys else ""
