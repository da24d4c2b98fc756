"""Sources, sinks and stores: the only place that talks to pymongo, mongomock or SQLite."""

from prefect_builders.errors import StoreError
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import Sort
from prefect_builders.stores.documents.encoding import Encoded, Refused
from prefect_builders.stores.feed import Changes, Feed, NoFeed, PositionLost
from prefect_builders.stores.local.json_store import JSONStore
from prefect_builders.stores.local.store import MemoryStore, SQLiteStore
from prefect_builders.stores.maggma.adapter import as_store, is_store
from prefect_builders.stores.mongo.store import MongoStore, MongoURIStore
from prefect_builders.stores.seams import BaseSink, Source, StateStore
from prefect_builders.stores.secrets import BlockSecret, EnvSecret

__all__ = [
    "BaseSink",
    "BlockSecret",
    "Changes",
    "Encoded",
    "EnvSecret",
    "Feed",
    "JSONStore",
    "MemoryStore",
    "MongoStore",
    "MongoURIStore",
    "NoFeed",
    "PositionLost",
    "Refused",
    "SQLiteStore",
    "Sort",
    "Source",
    "StateStore",
    "Store",
    "StoreError",
    "as_store",
    "is_store",
]
