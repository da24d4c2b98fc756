"""Writing the `ReleaseNote`s in a target's manifests, by which releases and runs keep in step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from prefect_builders.errors import StoreUnavailable
from prefect_builders.incremental.manifest.record import (
    Manifest,
    read_manifests,
    save_manifest,
    stored_manifest,
)
from prefect_builders.incremental.manifest.release_note import BarredVersion, ReleaseNote, Standing
from prefect_builders.incremental.records import MOST_SAVES
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.sink_store import SinkStore
from prefect_builders.stores.generations import LIVE

MOST_BARRED = 100
"""How many of its earlier versions a builder's record remembers."""

Change = Callable[[Manifest], Manifest]


def set_swapping(target: ReleasedTarget, number: int, swapping: bool) -> None:
    """Hold back all runs on one generation of the target, or let them go on."""

    def changed(record: Manifest) -> Manifest:
        return replace(record, release=replace(record.release, swapping=swapping))

    _amend_all(target, number, changed)


def hold_sink(target: ReleasedTarget, take_over: bool = False) -> None:
    """If the target is a sink, hold back its runs, and wait for the writes that they have begun.

    No database can refuse such a write once it is late. If one does not end, this raises, and the
    caller must let the runs go on.
    """
    if isinstance(target.store, SinkStore):
        set_swapping(target, LIVE, True)
        target.store.wait_for_writers(take_over)


def start_afresh(target: ReleasedTarget, number: int) -> None:
    """Remove from a copy of the manifests what is true only of the live generation."""
    _amend_all(target, number, lambda record: replace(record, checkpoint={}, writing=False))


def admit_any_version(target: ReleasedTarget, number: int) -> None:
    """Let any version of the builders write a staged generation."""
    note = ReleaseNote(has_releases=True)
    _amend_all(target, number, lambda record: replace(record, release=note))


def bar_staged_version(manifests: Store, staged: Manifest) -> None:
    """Keep the version that is being staged from being built in place."""

    def changed(live: Manifest) -> Manifest:
        others = [each for each in _without_staged(live) if not staged.has_version(each)]
        barred = others + _bar(staged, Standing.STAGED, in_favour_of=live)
        return replace(live, release=replace(live.release, barred=barred, has_releases=True))

    _amend(manifests, staged.owner, changed)


def forget_staged_version(target: ReleasedTarget) -> None:
    """Let the version that was staged be built in place again."""

    def changed(live: Manifest) -> Manifest:
        return replace(live, release=replace(live.release, barred=_without_staged(live)))

    _amend_all(target, LIVE, changed)


def hand_over(target: ReleasedTarget, incoming: int, outgoing_standing: Standing) -> None:
    """Prepare the manifests that are about to become live, and hold back runs on them."""
    live_manifests = target.manifests()
    for suffix, manifests in target.manifests(incoming).items():
        live = {record.owner: record for record in read_manifests(live_manifests[suffix])}
        for record in read_manifests(manifests):
            change = partial(_succeeding, live.get(record.owner), outgoing_standing)
            _amend(manifests, record.owner, change)


def _succeeding(live: Manifest | None, standing: Standing, record: Manifest) -> Manifest:
    """Return the record as it is to be once it has taken the place of `live`."""
    if live is None:
        return replace(record, release=ReleaseNote(has_releases=True, swapping=True))
    barred = [each for each in live.release.barred if not record.has_version(each)]
    barred += _bar(live, standing, in_favour_of=record)
    return replace(
        record,
        release=ReleaseNote(has_releases=True, swapping=True, barred=barred[-MOST_BARRED:]),
        # A run that was planned on the outgoing documents stops, even if it has the same code.
        edits=max(live.edits, record.edits) + 1,
    )


def has_same_code(one: Manifest, other: Manifest) -> bool:
    """Return whether two records are of the same code, whatever their sources and queries."""
    return (one.fingerprint, one.logic_digest) == (other.fingerprint, other.logic_digest)


def _bar(record: Manifest, standing: Standing, in_favour_of: Manifest) -> list[BarredVersion]:
    """Return the entry that bars one version and spares the other, or none if they are the same."""
    barred = BarredVersion(standing, record.fingerprint, record.logic_digest)
    if has_same_code(record, in_favour_of):
        barred = replace(barred, scope_digest=record.scope_digest)
    return [] if in_favour_of.has_version(barred) else [barred]


def _without_staged(record: Manifest) -> list[BarredVersion]:
    return [each for each in record.release.barred if each.standing is not Standing.STAGED]


def _amend_all(target: ReleasedTarget, number: int, change: Change) -> None:
    for manifests in target.manifests(number).values():
        for record in read_manifests(manifests):
            _amend(manifests, record.owner, change)


def _amend(manifests: Store, owner: str, change: Change) -> None:
    """Change a builder's record, if it has one. A try fails only because a run has saved it."""
    for _ in range(MOST_SAVES):
        record, condition = stored_manifest(manifests, owner)
        if record is None:
            return
        changed = change(record)
        if changed == record or save_manifest(manifests, changed, condition):
            return
    raise StoreUnavailable(f"other runs keep changing {manifests.name}.")
