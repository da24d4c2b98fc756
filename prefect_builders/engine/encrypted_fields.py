"""Refusing a builder that would store the values of encrypted fields in the clear.

A store with `auto_encryption_opts` decrypts whatever it reads. The user's function decides what of
that goes to the target. Nothing else that a run stores may hold any of it.
"""

from __future__ import annotations

from collections.abc import Iterator

from prefect_builders.engine.definition import MapReduceDefinition, require_template
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.reads.tracking import undeclared_stores
from prefect_builders.stores import Store, as_store


def check_side_stores(definition: Definition) -> None:
    """Refuse the features that keep documents or results beside the target. No store is opened."""
    if not definition.is_incremental:
        return
    target = definition.targets[0]
    if target.decrypts:
        raise ConfigurationError(
            f"{definition.name}: its target {target.name} decrypts what it reads, so a document "
            "that a run moves or marks would be written back in the clear. Give the target no "
            "auto_encryption_opts, and encrypt in your function, with pymongo's ClientEncryption."
        )
    if isinstance(definition, MapReduceDefinition):
        refuse_if_decrypting(definition, "the pairs of a map-reduce", "Use a GroupBuilder.")
    elif require_template(definition).function.cache_on:
        refuse_if_decrypting(definition, "its cache", "Leave out cache_on.")


def refuse_if_decrypting(definition: Definition, place: str, remedy: str) -> None:
    """Refuse to keep a template's values in `place`, if any store that it reads decrypts."""
    for store in [*definition.sources, *map(as_store, undeclared_stores(definition.builder))]:
        if store.decrypts:
            raise ConfigurationError(
                f"{definition.name} reads {store.name}, which decrypts its fields, and {place} "
                f"could reveal them. {remedy} If it needs no encrypted field, give that store no "
                "auto_encryption_opts."
            )


def check_recorded_fields(definition: Definition) -> None:
    """Refuse an encrypted field whose values a run would put in its records, logs or queries."""
    for store, paths in _recorded_fields(definition):
        if store.decrypts and (path := store.first_encrypted(paths)):
            raise ConfigurationError(
                f"{definition.name}: {path!r} is encrypted in {store.name}, and a run would "
                "record its values in the clear. Keys, dates of last update, grouping properties "
                "and the fields that a look-up joins on must not be encrypted. Use another field."
            )


def _recorded_fields(definition: Definition) -> Iterator[tuple[Store, list[str]]]:
    """Yield each store of one stage, with the fields of it whose values a run records."""
    if not definition.is_incremental:  # Only its failures are recorded, by their keys.
        for store in definition.stores:
            yield store, [store.key]
        return
    item_fields = list(require_template(definition).grouping_properties)
    for lookup in definition.lookups.values():
        if lookup.via is None:
            item_fields += lookup.on_paths
        else:
            yield as_store(definition.lookups[lookup.via].store), lookup.on_paths
        store = as_store(lookup.store)
        yield store, [store.key, store.last_updated_field, *lookup.to_paths]
    for source in definition.item_sources:
        yield source, [source.key, source.last_updated_field, *item_fields]
