"""Checking what an enricher says that it reads and writes, and making its target from that.

The main rule is that no field in `writes` may be one that the enricher depends on: in `reads`, in
its query, or in a look-up into the same collection. Otherwise each run would change its own input.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from prefect_builders.builders.settings import BuilderSettings
from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.expiry import Expires
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.moving_query import Query, declared_query
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.adapters.enriched.fields import top_level
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.documents.arguments import as_fields
from prefect_builders.stores.documents.field_edits import FieldEditor
from prefect_builders.stores.documents.query_fields import fields_tested_by
from prefect_builders.stores.documents.values import Document

_OURS = "prefect_builders."
# The settings of other templates that an enricher refuses, each with the reason.
_WHY_NOT = {
    "target": "It writes to the documents that it reads.",
    "projection": "List the fields in reads=.",
    "compare_content": "It always compares the fields that it reads and writes.",
    "store_process_time": "It leaves no bookkeeping in the documents.",
    "shares_target": "Enrichers share a collection anyway, and no two may write one field.",
    "archive": "To keep the fields of documents that leave the query, give delete_orphans=False.",
    "staged": "The application writes the same documents, so there is no copy to swap in.",
    "indexes": "A run never indexes a collection of yours. Create the index yourself.",
}


class EnrichSettings(BuilderSettings, total=False):
    """The keywords of `EnrichBuilder`."""

    query: Query
    delete_orphans: bool | None
    timeout: float
    retry_failed: bool
    batch_size: int | None
    cache_on: Sequence[str] | None
    concurrency: int | None
    rate_limit: float | None
    lookups: Mapping[str, Lookup] | None
    expires: Expires | None
    max_delete: float | None
    name: str | None
    version: Any
    track: Sequence[str | Path] | None
    untracked: Sequence[str | Path] | None


def check_keywords(keywords: Iterable[str]) -> None:
    """Refuse the settings that other templates have, and that cannot apply to an enricher."""
    for keyword in keywords:
        if keyword in _WHY_NOT:
            raise ConfigurationError(f"an enricher takes no {keyword}. {_WHY_NOT[keyword]}")


def target_for(
    source: Store,
    reads: Sequence[str],
    writes: Sequence[str],
    query: Query,
    lookups: Mapping[str, Lookup],
) -> EnrichedStore:
    """Return an enricher's target. Raise `ConfigurationError` if it could not be kept right."""
    collection = _editable(source)
    inputs = _paths("reads", reads)
    outputs = _outputs(writes, collection)
    for lookup in lookups.values():
        if lookup.via is None:
            inputs += lookup.on_paths

    fields_by_reader = {"reads": top_level(inputs)}
    if isinstance(query, Mapping) or callable(query):  # The base class refuses anything else.
        fields_by_reader["the query"] = _fields_of_query("the query", declared_query(query))
    for name, lookup in lookups.items():
        if as_store(lookup.store).identity == collection.identity:
            fields_by_reader[f"the look-up {name!r}"] = _fields_of_lookup(name, lookups, collection)
    for reader, fields in fields_by_reader.items():
        if both := fields.intersection(outputs):
            raise ConfigurationError(
                f"{min(both)!r} is in writes and in {reader}, so each run would change its own "
                f"input. Write to another field, or take it out of {reader}. An enricher finds the "
                "documents that lack its fields by itself."
            )
    depends_on = frozenset[str]().union(*fields_by_reader.values())
    return EnrichedStore(collection, sorted(set(inputs)), outputs, depends_on)


def _editable(source: Store) -> Store:
    """Return the source as a store whose fields can be set one by one. Raise if it is not one."""
    store = as_store(source) if is_store(source) else None
    # Whoever overrides `update` expects every write to pass through it.
    if not isinstance(store, FieldEditor) or not type(store).update.__module__.startswith(_OURS):
        raise ConfigurationError(
            f"a {type(source).__name__} cannot be enriched, as it has no way to set one field on "
            "condition that another is unchanged. Give a MongoStore, SQLiteStore, MemoryStore or "
            "JSONStore, or use a MapBuilder with another target."
        )
    return store


def _paths(argument: str, given: Sequence[str]) -> list[str]:
    """Return the fields that the argument `reads` or `writes` lists, after checking their form."""
    if not isinstance(given, list | tuple):
        raise ConfigurationError(f"{argument} must be a list of fields, not {given!r}.")
    try:
        return as_fields(given) if given else []
    except StoreConfigurationError as error:
        raise ConfigurationError(f"{argument}: {error}.") from None


def _outputs(writes: Sequence[str], collection: Store) -> list[str]:
    """Return the fields of `writes`. Each must be top-level, listed once, and not reserved."""
    outputs = _paths("writes", writes)
    if not outputs or len(set(outputs)) < len(outputs):
        raise ConfigurationError(f"writes must list each field to set once, and is {writes!r}.")
    reserved = marks.NOT_CONTENT | top_level([collection.key])
    for name in outputs:
        if "." in name:
            parent, _, _ = name.partition(".")
            raise ConfigurationError(
                f"writes takes top-level fields, not {name!r}. Write all of {parent!r}, or a "
                "field of its own."
            )
        if name in reserved:
            raise ConfigurationError(
                f"an enricher cannot write {name!r}, which is a key or the name of bookkeeping."
            )
    return outputs


def _fields_of_query(what: str, query: Document | None) -> set[str]:
    """Return the fields that a query tests. Refuse an operator that could test any field."""
    fields = set(fields_tested_by(query))
    for name in fields:
        if name.startswith("$"):
            raise ConfigurationError(
                f"{what} has {name}, which may test the fields that the enricher writes. Give "
                "conditions on named fields."
            )
    return fields


def _fields_of_lookup(name: str, lookups: Mapping[str, Lookup], collection: Store) -> set[str]:
    """Return the fields that decide the answers of a look-up into the enriched collection."""
    lookup = lookups[name]
    if not lookup.projection:
        raise ConfigurationError(
            f"the look-up {name!r} reads whole documents of {collection.name}, and so the fields "
            "that the enricher writes. Give it a projection."
        )
    tested = _fields_of_query(f"the query of the look-up {name!r}", lookup.query)
    paths = [*lookup.projection, *lookup.to_paths]
    paths += [path for path, _ in lookup.order]
    for follower in lookups.values():
        if follower.via == name:
            paths += follower.on_paths
    return tested | top_level(paths)


def check_cached_fields(cache_on: Sequence[str] | None, reads: Sequence[str], key: str) -> None:
    """Refuse a field in `cache_on` that the function would not be given."""
    if not isinstance(cache_on, list | tuple):  # The base class refuses anything else but None.
        return
    read = top_level([*reads, key])
    for path in cache_on:
        if isinstance(path, str) and not top_level([path]) <= read:
            raise ConfigurationError(f"add {path!r} to reads, as it is in cache_on.")
