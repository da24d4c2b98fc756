"""What a run does for a target that is a sink, before its first write and after its last.

The rest of the engine sees only the sink's state. These steps make the sink itself agree with it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from prefect_builders.engine import retries
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Counts
from prefect_builders.incremental.definition import IncrementalDefinition
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.target.leftovers import ALWAYS_REMOVABLE, IF_MEANT
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.drift import find_drift, row_surplus
from prefect_builders.stores.adapters.mirror import Mirror
from prefect_builders.stores.adapters.sink_store import SinkStore


def claim_sink(target: Store, options: Options) -> None:
    """Make a sink ready, or raise `ConfigurationError` if it has rows that its state lacks."""
    if isinstance(target, SinkStore):
        target.claim(options.take_over)


def unsettled_rows(target: Store) -> int:
    """Return about how many rows a run would mend in a sink. This writes nothing."""
    if not isinstance(target, SinkStore):
        return 0
    return target.mirror.keys_in_doubt() or abs(row_surplus(target.mirror))


class SinkEnding:
    """Mends a sink at the end of a run. It does nothing for a target that is a store.

    A *stray* is a row of the sink that has no copy in the state.
    """

    def __init__(self, definition: IncrementalDefinition, options: Options) -> None:
        self._definition = definition
        self._options = options

    def settle(self, is_whole: bool) -> Counts:
        """Mend the sink. `is_whole` says that the run has built all that it should have."""
        target = self._definition.target
        if not isinstance(target, SinkStore):
            return Counts()
        return retries.retried_write(lambda: self._settle(target.mirror, is_whole), self._options)

    def _settle(self, mirror: Mirror, is_whole: bool) -> Counts:
        _finish_writes(mirror)
        if not (is_whole and (self._options.full or row_surplus(mirror))):
            return Counts()
        with closing(Spool[Any]()) as suspects, closing(Spool[Any]()) as strays:
            _mend(mirror, suspects)
            if len(suspects):  # They may have been another run's rows, on their way in or out.
                _mend(mirror, strays)
            return self._deal_with(strays, mirror) if len(strays) else Counts()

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
        _finish_writes(mirror)
        return Counts(deleted=count)


def _finish_writes(mirror: Mirror) -> None:
    mirror.settle_intents()
    mirror.sink.end_writing()


def _mend(mirror: Mirror, strays: Spool[Any]) -> None:
    """Send again each row that the sink lacks or has otherwise, and note the keys of strays."""

    def keys_to_resend() -> Iterator[Any]:
        for drift in find_drift(mirror):
            if drift.meant is None:
                strays.add(drift.key)
            else:
                yield drift.key

    mirror.resend(keys_to_resend())
    _finish_writes(mirror)
