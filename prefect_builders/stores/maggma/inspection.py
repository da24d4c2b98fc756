"""Facts about a maggma store that can be found from outside, without importing maggma."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from gridfs import GridFS
from pymongo.collection import Collection

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.mongo.connector import anonymous, servers_of
from prefect_builders.stores.mongo.current import FROM_PRIMARY, CurrentCollection
from prefect_builders.stores.mongo.store import MongoStore
from prefect_builders.stores.secrets import remember

SETTINGS = ("host", "port", "username", "password", "auth_source", "mongoclient_kwargs")
HANDLES = ("_coll", "_fs", "_files_collection", "_chunks_collection")


def inherits(obj: Any, name: str) -> bool:
    """Return whether an object is an instance of maggma's class with this name."""
    bases = type(obj).__mro__
    return any(base.__module__.startswith("maggma.") and base.__name__ == name for base in bases)


def server_side(obj: Any) -> MongoStore | None:
    """Return our own store for the collection that a maggma MongoDB or GridFS store names."""
    mongo = inherits(obj, "MongoStore") and not inherits(obj, "MemoryStore")
    if not (mongo or inherits(obj, "GridFSStore")) or not hasattr(obj, "auth_source"):
        return None
    if uri := getattr(obj, "uri", None):
        options = obj.mongoclient_kwargs
        return MongoStore(obj.database, obj.collection_name, uri=uri, mongoclient_kwargs=options)
    if mongo and obj._coll is not None and not _follows_arguments(obj):
        with suppress(StoreConfigurationError):
            return MongoStore.from_collection(obj._coll)
        return None
    settings = {name: getattr(obj, name) for name in (*SETTINGS, "ssh_tunnel")}
    if not obj.username:  # maggma then leaves these out.
        settings |= {"password": "", "auth_source": None}
    return MongoStore(obj.database, obj.collection_name, **settings)


def _follows_arguments(obj: Any) -> bool:
    """Return False for a store from `from_collection`, whose arguments are only the defaults."""
    if (obj.host, obj.port) != ("localhost", 27017) or obj.username or obj.mongoclient_kwargs:
        return True
    client = obj._coll.database.client
    if not type(client).__module__.startswith("pymongo."):
        return False
    return bool(obj.ssh_tunnel) or (servers_of(client) == "localhost:27017" and anonymous(client))


def connect(obj: Any) -> None:
    """Connect a maggma store and have it read from the primary, as ours do."""
    obj.connect()
    read_from_primary(obj)


def read_from_primary(obj: Any) -> None:
    """Replace a connected maggma store's handles with ones that read from the primary."""
    handle = getattr(obj, "_coll", None)
    if isinstance(handle, Collection) and not isinstance(handle, CurrentCollection):
        obj._coll = CurrentCollection(handle)
    elif isinstance(handle, GridFS) and inherits(obj, "GridFSStore"):
        database = obj._files_collection.database.with_options(**FROM_PRIMARY)
        obj._coll = GridFS(database, obj.collection_name)
        obj._files_collection = obj._fs._coll = database[obj._files_collection.name]


def portable(obj: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` value that keeps the attributes that maggma's own pickle drops."""
    state = {name: None if name in HANDLES else value for name, value in vars(obj).items()}
    return _rebuild, (type(obj), state)


class Portable:
    """A holder whose pickle loads as the maggma store inside it."""

    def __init__(self, store: Any) -> None:
        self.store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return portable(self.store)


def _rebuild(kind: type, state: dict[str, Any]) -> Any:
    obj: Any = object.__new__(kind)
    vars(obj).update(state)
    remember_passwords(obj)
    return obj


def remember_passwords(obj: Any) -> None:
    """Note the passwords among a store's public attributes, so that messages mask them."""
    remember({name: value for name, value in vars(obj).items() if not name.startswith("_")})
