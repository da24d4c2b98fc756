"""What a run does for a target that is a sink, before its first write and after its last.

The rest of the engine sees only the sink's state. These steps make the sink itself agree with it.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from prefect_builders.engine import retries
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts
from prefect_builders.engine.template.policy import RunPolicy
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.target.leftovers import ALWAYS_REMOVABLE, IF_MEANT
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.drift import find_drift, row_surplus
from prefect_builders.stores.adapters.mirror import Mirror
from prefect_builders.stores.adapters.sink_store import IF_GONE, SinkStore
from prefect_builders.stores.write_checks import allowed_by

CHORE_SHARE = 0.02
"""The share of its time that a watch may spend on counting rows, and on undoing late writes."""


def claim_sink(records: Records, options: Options) -> None:
    """Make a sink ready, or raise `ConfigurationError` if it has rows that its state lacks."""
    target = records.target.store
    if isinstance(target, SinkStore):
        with allowed_by(lambda _: records.check_version()):
            target.claim(options.take_over)


def unsettled_rows(target: Store) -> int:
    """Return about how many rows a run would mend in a sink. This writes nothing."""
    if not isinstance(target, SinkStore):
        return 0
    return len(target.mirror.intents.keys_in_doubt()) or abs(row_surplus(target.mirror))


class SinkEnding:
    """Mends a sink at the end of a run. It does nothing for a target that is a store.

    A *stray* is a row of the sink that has no copy in the state.
    """

    def __init__(self, records: Records, options: Options, policy: RunPolicy) -> None:
        self._records = records
        self._definition = records.definition
        self._options = options
        self._policy = policy

    def settle(self, is_whole: bool) -> Counts:
        """Mend the sink. `is_whole` says that the run has built all that it should have."""
        target = self._definition.target
        if not isinstance(target, SinkStore):
            return Counts()
        with allowed_by(lambda _: self._records.check_version()):
            counts = retries.retried_write(lambda: self._settle(target, is_whole), self._options)
        for writer in target.mirror.intents.overdue_writers()[:1]:
            message = "a write to %s has not ended (%s), so each run sends its rows again. %s"
            self._definition.builder.logger.warning(message, target.name, writer, IF_GONE)
        return counts

    def _settle(self, target: SinkStore, is_whole: bool) -> Counts:
        mirror = target.mirror
        self._undo_late_writes(target)
        mirror.finish_writes()
        if not (is_whole and (self._options.full or self._has_other_count(target))):
            return Counts()
        with closing(Spool[Any]()) as suspects, closing(Spool[Any]()) as strays:
            _mend(mirror, suspects)
            if len(suspects):  # They may have been another run's rows, on their way in or out.
                _mend(mirror, strays)
            return self._deal_with(strays, mirror) if len(strays) else Counts()

    def _undo_late_writes(self, target: SinkStore) -> None:
        """Mend the rows that an unanswered request may have changed, now and then in a watch."""
        began = time.monotonic()
        if self._policy.is_followed_by_another and began < target.next_undo:
            return
        target.mirror.undo_late_writes()
        target.next_undo = _when_due_again(began)

    def _has_other_count(self, target: SinkStore) -> bool:
        """Return whether the sink has more or fewer rows than its state.

        The rounds of a watch ask only now and then, so that their time does not grow with the sink.
        """
        began = time.monotonic()
        if self._policy.is_followed_by_another and began < target.next_count:
            return False
        if row_surplus(target.mirror):
            return True
        target.next_count = _when_due_again(began)
        return False

    def _deal_with(self, strays: Spool[Any], mirror: Mirror) -> Counts:
        options = self._options
        count = len(strays)
        rows = "row" if count == 1 else "rows"
        found = (
            f"{mirror.sink.name} has {count:,} {rows} that no build gave, such as "
            f"{show_key(next(iter(strays)))}"
        )
        max_delete = self._definition.max_delete
        is_too_many = count > max(ALWAYS_REMOVABLE, max_delete * (count + mirror.copies.count()))
        if not (options.full or options.take_over):
            return Counts(errors=(f"{found}. To delete such rows, run with --full (full=True).",))
        if is_too_many and not options.allow_deletes:
            error = f"{found}, which is more than max_delete={max_delete:g} allows. {IF_MEANT}"
            return Counts(errors=(error,))
        mirror.resend(strays)
        mirror.finish_writes()
        return Counts(deleted=count)


def _when_due_again(began: float) -> float:
    """Return when a watch may repeat a chore that began then and has just ended."""
    return began + (time.monotonic() - began) / CHORE_SHARE


def _mend(mirror: Mirror, strays: Spool[Any]) -> None:
    """Send again each row that the sink lacks or has otherwise, and note the keys of strays."""

    def keys_to_resend() -> Iterator[Any]:
        for drift in find_drift(mirror):
            if drift.meant is None:
                strays.add(drift.key)
            else:
                yield drift.key

    mirror.resend(keys_to_resend())
    mirror.finish_writes()
