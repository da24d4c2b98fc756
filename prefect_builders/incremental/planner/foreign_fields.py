"""Stopping an enricher before it overwrites values that it did not write.

An enricher writes into the application's own documents, so a field may have values already. The run
replaces those only with `take_over`. An enricher and another template may never write the same
collection.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.manifest import record as manifest
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.planner.findings import SAMPLES
from prefect_builders.incremental.records import Records
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.enriched.claims import stored_claims
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.documents.values import order_key

_KEY_WIDTH = 40
_TAKE_OVER = "run with --take-over (take_over=True). Nothing was changed."


def refuse_foreign_fields(records: Records, take_over: bool) -> None:
    """Stop an enricher that is about to write a field, or a document, that it has not so far.

    Afterwards those fields are its own, and whatever the application puts there is replaced. Any
    other template is stopped before its first run on a collection that has an enricher.
    """
    store = records.target.store
    name = records.manifest.given_name
    if not isinstance(store, EnrichedStore):
        if not records.before.name:
            _refuse_enriched_target(name, store)
        return
    new_fields = set(store.writes) - store.claim.held
    if new_fields:
        _refuse_builders_target(name, store.collection)
    if take_over:
        return
    if store.claim.contested:
        raise ConfigurationError(
            f"{name} writes {min(store.claim.contested)!r} in {store.collection.name}, as another "
            f"enricher does, and two cannot write one field. If {name} replaces it, {_TAKE_OVER}"
        )
    may_have_new_documents = not records.before.name or (
        records.before.scope_digest != records.manifest.scope_digest
    )
    for field in store.writes:
        if field in new_fields:
            _refuse_values(records, field, _keys_with_value(records, field))
        elif may_have_new_documents:
            _refuse_values(records, field, _unmarked(records, _keys_with_value(records, field)))


def _refuse_builders_target(name: str, collection: Store) -> None:
    """Raise if some template builds the collection that this enricher would write."""
    with closing(collection.sibling(manifest.SUFFIX, manifest.KEY)) as manifests:
        builders = manifest.read_manifests(manifests)
    if builders:
        raise builders_target(name, collection, builders[0].given_name)


def _refuse_enriched_target(name: str, target: Store) -> None:
    """Raise if some enricher writes the collection that this template would build."""
    if fields := [field for writes in stored_claims(target).values() for field in writes]:
        raise ConfigurationError(
            f"{name} cannot build {target.name}, because an enricher writes {min(fields)!r} there, "
            "and each would undo the other's work. Give it another target, or `retire` the "
            "enricher first. Nothing was changed."
        )


def builders_target(name: str, collection: Store, builder: str) -> ConfigurationError:
    """Return the refusal for an enricher of a collection that a template builds."""
    return ConfigurationError(
        f"{name} cannot enrich {collection.name}, because {builder} builds it, and would take the "
        f"fields for damage and remove them. Compute them in {builder}, or in a MapBuilder."
    )


def _keys_with_value(records: Records, field: str) -> Iterator[Any]:
    """Return the keys of the builder's documents in which the field is neither absent nor null."""
    source = records.lineage.sources[0]
    has_value = {"$or": [{field: {"$ne": None}}, {field: {"$type": "array"}}]}
    return map(source.key_of, source.matching(has_value))


def _unmarked(records: Records, keys: Iterator[Any]) -> Iterator[Any]:
    """Yield those of the keys for which the target has no mark."""
    for page in pages(keys):
        marked = {order_key(key) for key, _ in records.target.tags(page)}
        yield from (key for key in page if order_key(key) not in marked)


def _refuse_values(records: Records, field: str, keys: Iterator[Any]) -> None:
    """Raise if there are any keys, since each has a value that the enricher did not write."""
    if samples := [show_key(key, _KEY_WIDTH) for key in islice(keys, SAMPLES)]:
        raise ConfigurationError(
            f"{records.manifest.given_name} would replace values of {field!r} in "
            f"{records.lineage.sources[0].store.name} that it did not write, under keys such as "
            f"{', '.join(samples)}. Write another field, or leave those documents out with query=. "
            f"To replace the values, {_TAKE_OVER}"
        )
