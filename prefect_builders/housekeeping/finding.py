"""Finding builders by their records, whether or not a file still has them.

`retire` must find a builder whose code has been deleted. So `targets_near` lists the targets in the
same databases, and `find_in` looks for the builder's name in their manifests and ledgers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from prefect_builders.engine.options import Options
from prefect_builders.engine.stages import templates_of
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.housekeeping import ledgers
from prefect_builders.housekeeping.side_stores import pairs_suffixes
from prefect_builders.incremental import ledger
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.manifest.listing import Listing
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.records import Records
from prefect_builders.mapreduce.pairs import PAIRS_PREFIX
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.enriched.claims import stored_claims
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.whole_database import neighbour, neighbour_names

_ENRICHER = "._enrich_"


@dataclass(frozen=True)
class Found:
    """A builder in one target.

    Attributes
    ----------
    records : list of Manifest
        Its records in the manifest. A hand-written builder has none.
    pairs : list of str
        The suffixes of its stores of pairs, if it is a map-reduce.
    """

    name: str
    target: Store
    records: list[Manifest]
    pairs: list[str]


def manifests_of(target: Store) -> list[Manifest]:
    """Return the records of a target's builders, or none if the login may not read them."""
    with (
        suppress(StoreConfigurationError),
        closing(target.sibling(manifest.SUFFIX, manifest.KEY)) as store,
    ):
        return manifest.read_manifests(store)
    return []


def find_in(targets: Iterable[Store], name: str) -> list[Found]:
    """Return the builder with this name in each of the targets that has a record of it."""
    found = {}
    for target in targets:
        records = [record for record in manifests_of(target) if record.given_name == name]
        pairs = {record.pairs for record in records if record.pairs}
        if not records:  # A map-reduce that has never reduced has a record only beside its pairs.
            pairs = {each for each in pairs_suffixes(target) if _is_mapped_by(target, each, name)}
        with closing(target.sibling(ledger.SUFFIX, ledger.KEY)) as store:
            if records or pairs or ledgers.runs_of(store, name):
                found[target.identity] = Found(name, target, records, sorted(pairs))
    return list(found.values())


def _is_mapped_by(target: Store, pairs_suffix: str, name: str) -> bool:
    records = manifests_of(target.sibling(pairs_suffix, "_id"))
    return any(record.given_name == name for record in records)


def targets_near(stores: Iterable[Store]) -> Iterator[Store]:
    """Yield the targets of all builders in the databases and files of these stores."""
    for store in stores:
        names = set(neighbour_names(store))
        for name in sorted(names):
            target_name, _, suffix = name.rpartition(".")
            if suffix in (manifest.SUFFIX, ledger.SUFFIX):
                target_name, _, _ = target_name.partition(f".{PAIRS_PREFIX}")
                yield _target_named(store, target_name)


def _target_named(near: Store, name: str) -> Store:
    """Open a target with the key field that its builders have recorded."""
    keys = [record.keys for record in manifests_of(neighbour(near, name, "_id")) if record.keys]
    # A record's `keys` end with the target's key field, and then "one" or "many".
    key = keys[0][-2] if keys else "_id"
    collection_name, _, claim = name.partition(_ENRICHER)
    collection = neighbour(near, collection_name, key)
    writes = stored_claims(collection).get(claim)
    if writes:
        return EnrichedStore(collection, [], writes, frozenset())
    return neighbour(near, name, key)


def builders_lacking(definitions: list[Definition]) -> Iterator[tuple[str, str]]:
    """Yield the builders that are recorded in these builders' targets, but are not in their file.

    Each is given as its target's name and its own name.
    """
    listed = {definition.name for definition in definitions}
    for definition in definitions:
        listing: Listing | None = getattr(definition.builder, "build_listing", None)
        if listing:  # It has the file's builders that were not selected, too.
            listed.update(other.name for other in listing.others())
    for definition in definitions:
        for target in definition.targets:
            records = [each for each in manifests_of(target) if each.given_name not in listed]
            renamed = _owners_of(definitions, target) if records else set()
            for record in records:
                if record.name and record.owner not in renamed:
                    yield target.name, record.given_name


def _owners_of(definitions: list[Definition], target: Store) -> set[str]:
    """Return the ids under which these templates would write a target. A rename keeps the id."""
    owners = set()
    for definition in definitions:
        if definition.is_incremental and definition.targets[0].identity == target.identity:
            with suppress(ConfigurationError):
                last_stage, _ = templates_of(definition, Options())[-1]
                with Records(last_stage) as records:
                    owners.add(records.target.owner)
    return owners
