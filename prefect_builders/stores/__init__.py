"""`Store` and its back ends: the only place that talks to pymongo, mongomock or SQLite."""

from prefect_builders.errors import StoreError
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import Sort
from prefect_builders.stores.local.json_store import JSONStore
from prefect_builders.stores.local.store import MemoryStore, SQLiteStore
from prefect_builders.stores.maggma.adapter import as_store, is_store
from prefect_builders.stores.mongo.store import MongoStore, MongoURIStore
from prefect_builders.stores.secrets import BlockSecret, EnvSecret

__all__ = [
    "BlockSecret",
    "EnvSecret",
    "JSONStore",
    "MemoryStore",
    "MongoStore",
    "MongoURIStore",
    "SQLiteStore",
    "Sort",
    "Store",
    "StoreError",
    "as_store",
    "is_store",
]
