"""The whole MongoDB database or SQLite file that a store lies in, for `prune` and `retire`."""

from __future__ import annotations

from prefect_builders.stores.base import Store
from prefect_builders.stores.local.generations import collection_names
from prefect_builders.stores.local.store import SQLiteStore
from prefect_builders.stores.mongo.store import MongoStore


def scrub_file(store: SQLiteStore) -> bool:
    """Rewrite a store's file without the bytes of deleted documents, if it may be written."""
    return store._database.scrub()


def neighbour_names(store: Store) -> list[str]:
    """Return the names of all the collections there. Other kinds of store have none."""
    if isinstance(store, SQLiteStore):
        return collection_names(store._database)
    if isinstance(store, MongoStore):
        with store._using() as collection:
            return collection.database.list_collection_names(authorizedCollections=True)
    return []


def neighbour(store: Store, name: str, key: str) -> Store:
    """Open one of the collections that `neighbour_names` gives, with the store's own login."""
    other = store.sibling("_manifest", key)
    assert isinstance(other, SQLiteStore | MongoStore)
    other.collection_name = name
    return other
