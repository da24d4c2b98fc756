"""Removing a builder: its documents, and all its records.

The `retire` command first lists the steps with `removals_for`, so that it can show them, and then
passes them to `retire`. A side store goes whole if no other builder uses the target. Otherwise only
this builder's documents are removed from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from prefect_builders.engine.ready_checks import NOTES_SUFFIX
from prefect_builders.errors import ConfigurationError
from prefect_builders.housekeeping import ledgers, side_stores
from prefect_builders.housekeeping.finding import Found, manifests_of
from prefect_builders.housekeeping.side_stores import SIDE_STORES, SideStore
from prefect_builders.incremental import ledger, marks
from prefect_builders.incremental.manifest import check_results
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.releases.staging import discard
from prefect_builders.releases.target import ReleasedTarget
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.enriched import claims
from prefect_builders.stores.adapters.enriched.store import EnrichedStore, whole_collection
from prefect_builders.stores.adapters.sink_store import SinkStore
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True)
class Removal:
    """One step of retiring a builder. `whole` says that the store goes, and not only documents."""

    store: str
    documents: int
    whole: bool
    carry_out: Callable[[], None]


def removals_for(found: Found) -> list[Removal]:
    """List all that retiring a builder would remove, in the order to do it. Nothing is written.

    The manifest comes last, so a retirement that is cut short can be finished by another.
    """
    target = found.target
    _refuse_state_without_sink(found)
    owners = [record.owner for record in found.records]
    removals = list(_releases(target))
    if owners:
        own = {"$or": [marks.owned_by(owner) for owner in owners]}
        carry_out = partial(_remove_documents, target, own)
        removals.append(Removal(target.name, target.count(own), False, carry_out))
    for suffix in found.pairs:
        removals += _own_pairs(found, suffix)
    is_last = not _has_other_builders(found)
    if isinstance(target, EnrichedStore) or not is_last:
        removals += _records_of_checks(found)
    for kind in SIDE_STORES:
        store = kind.beside(target)
        removals += _whole(store) if is_last else _own_part(found, kind, store)
    return removals


def retire(found: Found, removals: list[Removal]) -> None:
    """Carry out the removals that `removals_for` has listed."""
    if isinstance(found.target, EnrichedStore):  # A failed check would go on holding readers back.
        check_results.forget_check_records(found.target.collection, [found.target.claim.id])
    for removal in removals:
        removal.carry_out()
    if isinstance(found.target, EnrichedStore) and not manifests_of(found.target):
        claims.give_up_claim(found.target.collection, found.target.claim)
        with closing(found.target.collection.sibling(claims.SUFFIX, "_id")) as store:
            if not store.count():
                side_stores.drop(store)


def removals_of_map_reduce(target: Store, pairs_suffix: str) -> Iterator[Removal]:
    """Yield the removal of a map-reduce's pairs, of their records, and of its partial results."""
    pairs, partials = side_stores.stores_of_map_reduce(target, pairs_suffix)
    yield from _whole(partials)
    for kind in SIDE_STORES:
        yield from _whole(kind.beside(pairs))
    yield from _whole(pairs)


def _own_pairs(found: Found, pairs_suffix: str) -> Iterator[Removal]:
    """Yield the removal of a map-reduce's pairs, from a store that others may have theirs in."""
    pairs, partials = side_stores.stores_of_map_reduce(found.target, pairs_suffix)
    all_records = manifests_of(pairs)
    records = [record for record in all_records if record.given_name == found.name]
    if len(records) == len(all_records):
        yield from removals_of_map_reduce(found.target, pairs_suffix)
        return
    yield from _whole(partials)  # The others make theirs again when they need them.
    if records:
        own = {"$or": [marks.owned_by(record.owner) for record in records]}
        yield Removal(pairs.name, pairs.count(own), False, partial(pairs.remove_docs, own))
    map_phase = Found(found.name, pairs, records, [])
    for kind in SIDE_STORES:
        yield from _own_part(map_phase, kind, kind.beside(pairs))


def _releases(target: Store) -> Iterator[Removal]:
    """Yield a removal for each of the target's releases.

    The staged and the previous release go whole, as a swap would bring the builder back.
    """
    released = ReleasedTarget(target)
    for number in released.generations.numbers() if released.record.save else ():
        with closing(released.open(number)) as release:
            yield Removal(release.name, release.count(), True, partial(_discard_releases, target))


def _discard_releases(target: Store) -> None:
    discard(target, staged=True, previous=True)


def _refuse_state_without_sink(found: Found) -> None:
    """Raise if only a sink's state was found, as removing that would strand the sink's rows."""
    with closing(found.target.sibling("_sink", "entry")) as store:
        if store.query_one() and not isinstance(found.target, SinkStore):
            raise ConfigurationError(
                f"{found.name} writes to a sink, and only its state, {found.target.name}, was "
                "found. Put the builder back in the file, so that its rows can be deleted."
            )


def _remove_documents(target: Store, own: Document) -> None:
    with target.deferred():
        target.remove_docs(own)
    if isinstance(target, SinkStore):
        target.mirror.finish_writes()


def _has_other_builders(found: Found) -> bool:
    """Say whether any other builder has a record beside the target, or a document in it."""
    target = found.target
    if any(record.given_name != found.name for record in manifests_of(target)):
        return True
    if any(record.builder != found.name for record in check_results.check_records_on(target)):
        return True
    with closing(target.sibling(ledger.SUFFIX, ledger.KEY)) as store:
        if store.count({"builder": {"$exists": True}}) > len(ledgers.runs_of(store, found.name)):
            return True
    foreign: Document = {marks.TAG: {"$exists": True}}
    if found.records:
        foreign["$nor"] = [marks.owned_by(record.owner) for record in found.records]
    return target.query_one(foreign, [marks.TAG]) is not None


def _records_of_checks(found: Found) -> Iterator[Removal]:
    """Yield the removal of what a builder's checks keep. An enricher's is beside its collection."""
    target = whole_collection(found.target)
    records = [
        each for each in check_results.check_records_on(target) if each.builder == found.name
    ]
    check_ids = [check_id for record in records for check_id in record.memories]
    keys = [check_results.PREFIX + record.owner for record in records]
    own_parts = [
        (target.sibling(NOTES_SUFFIX, "_id"), {"check": {"$in": check_ids}}),
        (target.sibling(manifest.SUFFIX, manifest.KEY), {manifest.KEY: {"$in": keys}}),
    ]
    for store, criteria in own_parts:
        count = store.count(criteria)
        if count and count == store.count():
            yield from _whole(store)
        elif count:
            yield Removal(store.name, count, False, partial(store.remove_docs, criteria))


def _whole(store: Store) -> Iterator[Removal]:
    """Yield the removal of a whole store, if there is anything to remove."""
    if store.exists() and (store.count() or not store.in_memory):
        yield Removal(store.name, store.count(), True, partial(side_stores.drop, store))


def _own_part(found: Found, kind: SideStore, store: Store) -> Iterator[Removal]:
    """Yield the removal of the builder's documents from a side store that it shares."""
    if kind.suffix == "_marks":  # They go with the target's documents.
        return
    owners = [record.owner for record in found.records]
    choices = [side_stores.owned_by(owner) for owner in owners]
    if kind.suffix == ledger.SUFFIX:
        runs = [run["run"] for run in ledgers.runs_of(store, found.name)]
        choices.append({"run": {"$in": runs}})
        choices += [{ledger.KEY: {"$regex": f"^full/{owner}/"}} for owner in owners]
    criteria = {"$or": choices}
    if choices and (count := store.count(criteria)):
        yield Removal(store.name, count, False, partial(store.remove_docs, criteria))
