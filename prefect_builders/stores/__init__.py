"""Sources, sinks and stores: the only place that talks to a database."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefect_builders.errors import StoreError
from prefect_builders.stores.adapters.function_sink import Sink
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import Sort
from prefect_builders.stores.documents.encoding import Encoded, Refused
from prefect_builders.stores.feed import Changes, Feed, NoFeed, PositionLost
from prefect_builders.stores.folder.source import FolderSource
from prefect_builders.stores.local.json_store import JSONStore
from prefect_builders.stores.local.store import MemoryStore, SQLiteStore
from prefect_builders.stores.maggma.adapter import as_store, is_store
from prefect_builders.stores.mongo.store import MongoStore, MongoURIStore
from prefect_builders.stores.seams import BaseSink, Source, StateStore
from prefect_builders.stores.secrets import BlockSecret, EnvSecret

if TYPE_CHECKING:
    from prefect_builders.stores.opensearch.sink import OpenSearchSink as OpenSearchSink
    from prefect_builders.stores.parquet.sink import ParquetSink as ParquetSink
    from prefect_builders.stores.postgres.sink import PostgresSink as PostgresSink
    from prefect_builders.stores.postgres.source import PostgresSource as PostgresSource

# The classes that need an extra are imported when they are asked for, and so are not in `__all__`.
_MODULES_OF_EXTRAS = {
    "OpenSearchSink": "opensearch.sink",
    "ParquetSink": "parquet.sink",
    "PostgresSink": "postgres.sink",
    "PostgresSource": "postgres.source",
}

__all__ = [
    "BaseSink",
    "BlockSecret",
    "Changes",
    "Encoded",
    "EnvSecret",
    "Feed",
    "FolderSource",
    "JSONStore",
    "MemoryStore",
    "MongoStore",
    "MongoURIStore",
    "NoFeed",
    "PositionLost",
    "Refused",
    "SQLiteStore",
    "Sink",
    "Sort",
    "Source",
    "StateStore",
    "Store",
    "StoreError",
    "as_store",
    "is_store",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES_OF_EXTRAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES_OF_EXTRAS[name]
    try:
        return getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        extra, _, _ = module.partition(".")
        raise ImportError(
            f"{name} needs {error.name}. Install it with: pip install 'prefect-builders[{extra}]'"
        ) from None
