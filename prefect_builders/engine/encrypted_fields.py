"""Refusing a builder that would store the values of encrypted fields in the clear.

A store with `auto_encryption_opts` decrypts whatever it reads. The user's function decides what of
that goes to the target. Nothing else that a run stores may hold any of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prefect_builders.engine.modes import is_incremental
from prefect_builders.engine.protocol import is_staged, name_of, stores_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.lookups.lookup import lookups_of
from prefect_builders.incremental.reads.tracking import undeclared_stores
from prefect_builders.stores import Store, as_store


def check_side_stores(builder: Any) -> None:
    """Refuse the features that keep documents or results beside the target. No store is opened."""
    if not is_incremental(builder):
        return
    if (target := as_store(builder.target)).decrypts:
        raise ConfigurationError(
            f"{name_of(builder)}: its target {target.name} decrypts what it reads, so a document "
            "that a run moves or marks would be written back in the clear. Give the target no "
            "auto_encryption_opts, and encrypt in your function, with pymongo's ClientEncryption."
        )
    if is_staged(builder):
        refuse_if_decrypting(builder, "the pairs of a map-reduce", "Use a GroupBuilder.")
    elif builder.build_function().cache_on:
        refuse_if_decrypting(builder, "its cache", "Leave out cache_on.")


def refuse_if_decrypting(builder: Any, place: str, remedy: str) -> None:
    """Refuse to keep a template's values in `place`, if any store that it reads decrypts."""
    for store in map(as_store, [*builder.sources, *undeclared_stores(builder)]):
        if store.decrypts:
            raise ConfigurationError(
                f"{name_of(builder)} reads {store.name}, which decrypts its fields, and {place} "
                f"could reveal them. {remedy} If it needs no encrypted field, give that store no "
                "auto_encryption_opts."
            )


def check_recorded_fields(builder: Any) -> None:
    """Refuse an encrypted field whose values a run would put in its records, logs or queries."""
    for store, paths in _recorded_fields(builder):
        if store.decrypts and (path := store.first_encrypted(paths)):
            raise ConfigurationError(
                f"{name_of(builder)}: {path!r} is encrypted in {store.name}, and a run would "
                "record its values in the clear. Keys, dates of last update, grouping properties "
                "and the fields that a look-up joins on must not be encrypted. Use another field."
            )


def _recorded_fields(builder: Any) -> Iterator[tuple[Store, list[str]]]:
    if not is_incremental(builder):  # Only its failures are recorded, by their keys.
        for store in map(as_store, stores_of(builder)):
            yield store, [store.key]
        return
    lookups = lookups_of(builder).values()
    of_items = list(getattr(builder, "grouping_properties", ()))
    of_items += [path for lookup in lookups for path in lookup.on_paths]
    joined = [lookup.store for lookup in lookups]
    for source in builder.sources:
        if source is builder.sources[0] or not any(source is store for store in joined):
            yield as_store(source), [source.key, source.last_updated_field, *of_items]
    for lookup in lookups:
        store = as_store(lookup.store)
        yield store, [store.key, store.last_updated_field, *lookup.to_paths]
