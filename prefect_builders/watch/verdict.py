"""A watched builder's `Status`, from what its rounds have found. No store is asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from prefect_builders.engine.inspection.status import status_from_report
from prefect_builders.engine.inspection.verdict import Status
from prefect_builders.engine.report import Report
from prefect_builders.incremental.definition import Definition
from prefect_builders.stores.documents.timestamps import to_datetime, utc_now
from prefect_builders.watch.progress import WatchSnapshot


def status_in(
    snapshot: WatchSnapshot, definition: Definition, waiting_on: Sequence[str] = ()
) -> Status:
    """Return the status of a watched builder.

    A watch that keeps up is judged by its last round, as of the time when that round began.
    One that is behind or failing is judged as of now, with the round in progress.
    """
    last_round = snapshot.report or Report(builder=snapshot.name)
    status = status_from_report(definition, last_round, to_datetime(snapshot.as_of), waiting_on)
    status = replace(
        status,
        lag_seconds=snapshot.lag,
        behind=snapshot.behind,
        error=last_round.errors[0] if last_round.errors else "",
    )
    if snapshot.ok and status.fresh:
        return status
    status = replace(status, as_of=utc_now())
    if not snapshot.round:
        return status
    if snapshot.round.counts.built:
        status = replace(status, last_built=status.as_of)
    if definition.is_incremental:  # or else the round counts its progress in chunks
        status = replace(status, stale=(snapshot.round.total or 0) - snapshot.round.done)
    return replace(status, failed=snapshot.failed)
