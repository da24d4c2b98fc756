"""Noticing a look-up that is declared wrongly, from what its stores hold."""

from __future__ import annotations

from collections.abc import Iterator

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.incremental.lookups.table import LookupTable
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.values import both


def check_store(table: LookupTable) -> None:
    """Refuse a store that can only be a mistake."""
    table.check_exists()
    store = table.store
    if table.lookup.to is None and (fields := fields_instead_of(store, store.key)):
        raise ConfigurationError(
            f"the look-up {table.name!r} matches the key {store.key!r} of {store.name}, which "
            f"no document has (the fields of one: {fields}). Set key= on the store, or to= on "
            "the Lookup."
        )


def try_the_first_reference(table: LookupTable) -> None:
    """Find references of the wrong type while planning, as a first build compares nothing."""
    end = table.on_ends[0]
    having = both(end.query, {end.path: {"$ne": None}})
    first = end.store.query_one(having, projectable(table.lookup.on_paths))
    question = table.question_with(table.references_of(first or {}))
    table.check_types(question.references)


def advice_on(table: LookupTable) -> Iterator[str]:
    """Yield a warning for a missing index, and for each path that no document has."""
    lookup = table.lookup
    if advice := table.store.index_advice(lookup.to_paths):
        yield advice
    ends = [(end.store, end.path) for end in table.on_ends]
    ends += [(table.store, path) for path in lookup.to_paths]
    for store, path in ends:
        if fields := fields_instead_of(store, path):
            yield (
                f"the look-up {table.name!r} finds nothing, as no document in {store.name} has "
                f"{path!r} (the fields of one: {fields}). Check its spelling."
            )
    named = [("projection", path) for path in lookup.projection or ()]
    named += [("sort", path) for path, _ in lookup.order]
    for argument, path in named:
        if fields := fields_instead_of(table.store, path):
            yield (
                f"no document in {table.store.name} has {path!r}, which the {argument} of the "
                f"look-up {table.name!r} names (the fields of one: {fields}). Check its spelling."
            )
