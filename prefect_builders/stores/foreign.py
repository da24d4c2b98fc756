"""maggma's stores, or any that look like them, behind our `Store` interface."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.arguments import (
    Criteria,
    Order,
    Properties,
    as_criteria,
    as_order,
    as_projection,
)
from prefect_builders.stores.base import Store
from prefect_builders.stores.matching import matcher
from prefect_builders.stores.mongo import MongoStore
from prefect_builders.stores.mongo_client import servers_of
from prefect_builders.stores.mongo_errors import translated
from prefect_builders.stores.secrets import conceal, remember
from prefect_builders.stores.shaping import projector, sort_key
from prefect_builders.stores.timestamps import to_datetime
from prefect_builders.stores.values import Document, get_path, set_path

INTERFACE = ("connect", "close", "query", "update", "remove_docs", "key", "last_updated_field")
SETTINGS = ("host", "port", "username", "password", "auth_source", "mongoclient_kwargs")
HANDLES = ("_coll", "_fs", "_files_collection", "_chunks_collection")
WRAPPER = "_prefect_builders_wrapper"


def is_store(obj: Any) -> bool:
    """Whether `obj` is one of our stores or has maggma's store interface."""
    if isinstance(obj, Store):
        return True
    # The methods are looked up on the class: some objects make up any attribute that is asked for.
    methods, fields = INTERFACE[:5], INTERFACE[5:]
    return all(hasattr(type(obj), name) for name in methods) and all(
        hasattr(obj, f) for f in fields
    )


def as_store(obj: Any) -> Store:
    """One of our stores as it is, or a foreign one in a wrapper that it keeps from then on."""
    if isinstance(obj, Store):
        return obj
    if not is_store(obj):
        raise StoreConfigurationError(f"expected a store, got {type(obj).__name__}")
    wrapper: Store | None = vars(obj).get(WRAPPER)
    if getattr(wrapper, "wrapped", None) is not obj or wrapper is None:
        _remember_passwords(obj)
        if _is(obj, "MongoStore", "MongoURIStore") and _server_side(obj) is not None:
            wrapper = ForeignMongo(obj)
        else:
            wrapper = ForeignGridFS(obj) if _inherits(obj, "GridFSStore") else Foreign(obj)
        vars(obj)[WRAPPER] = wrapper
    return wrapper


def portable(obj: Any) -> tuple[Any, ...]:
    """A reduce value for a shared maggma store, with the attributes that its own pickle drops."""
    state = {name: value for name, value in vars(obj).items() if name != WRAPPER}
    return _rebuild, (type(obj), state | {name: None for name in HANDLES if name in state})


def _rebuild(kind: type, state: dict[str, Any]) -> Any:
    obj: Any = object.__new__(kind)
    vars(obj).update(state)
    _remember_passwords(obj)
    return obj


def _remember_passwords(obj: Any) -> None:
    for name, value in vars(obj).items():
        if not name.startswith("_"):
            if is_store(value):  # Such as the index of an S3 store.
                as_store(value)
            else:
                remember(value, name)


def _is(obj: Any, *names: str) -> bool:
    return type(obj).__module__.startswith("maggma.") and type(obj).__name__ in names


def _inherits(obj: Any, name: str) -> bool:
    return any(c.__module__.startswith("maggma.") and c.__name__ == name for c in type(obj).__mro__)


def _server_side(obj: Any) -> MongoStore | None:
    """Our own store for the collection that a maggma MongoDB or GridFS store names."""
    mongo = _inherits(obj, "MongoStore") and not _inherits(obj, "MemoryStore")
    if not (mongo or _inherits(obj, "GridFSStore")) or not hasattr(obj, "auth_source"):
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
    """False for a store from `from_collection`, whose arguments are only the defaults."""
    if (obj.host, obj.port) != ("localhost", 27017) or obj.username or obj.mongoclient_kwargs:
        return True
    client = obj._coll.database.client
    if not type(client).__module__.startswith("pymongo."):
        return False
    has_login = client.options.pool_options._credentials is not None
    return bool(obj.ssh_tunnel) or (servers_of(client) == "localhost:27017" and not has_login)


def _followed(name: str, default: Any = None) -> Any:
    """An attribute that lives on the wrapped store, where builders assign it."""

    def read(self: Any) -> Any:
        return getattr(self.wrapped, name, default)

    return property(read, lambda self, value: setattr(self.wrapped, name, value))


class Wrapper(Store):
    """What every wrapper takes from the store inside it."""

    wrapped: Any
    key = _followed("key")
    last_updated_field = _followed("last_updated_field")
    validator = _followed("validator")
    logger = _followed("logger")

    @property
    def last_updated_type(self) -> Any:  # type: ignore[override]
        kind = getattr(self.wrapped, "last_updated_type", "datetime")
        return getattr(kind, "value", kind)

    def as_dict(self) -> dict[str, Any]:
        return dict(conceal(self.wrapped.as_dict()))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_store, (Portable(self.wrapped) if self.shared else self.wrapped,)


class Portable:
    """Unpickles as the maggma store that it holds."""

    def __init__(self, store: Any) -> None:
        self.store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return portable(self.store)


class ForeignMongo(Wrapper, MongoStore):
    """maggma's plain `MongoStore`, read and written through a connection of our own."""

    default_sort = _followed("default_sort")
    safe_update = _followed("safe_update", False)

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        ours = vars(_server_side(wrapped))
        vars(self).update({name: ours[name] for name in ours if not hasattr(Wrapper, name)})

    def connect(self, force_reset: bool = False) -> None:
        super().connect(force_reset)
        if self._given is None:
            self.wrapped.connect()
        else:
            self.wrapped._coll = self._given  # Its own `connect` would go to localhost.

    def close(self) -> None:
        super().close()
        if self._given is None and self.wrapped._coll is not None:
            self.wrapped.close()


class Foreign(Wrapper):
    """Any other store, used through its public methods."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped, self._open = wrapped, False
        self._server = _server_side(wrapped)

    @property
    def name(self) -> str:
        return self._server.name if self._server else str(conceal(self.wrapped.name))

    @property
    def identity(self) -> str:
        if self._server:
            return self._server.identity
        if _inherits(self.wrapped, "JSONStore"):
            return "json://" + "|".join(sorted(str(Path(p).resolve()) for p in self.wrapped.paths))
        return super().identity

    @property
    def shared(self) -> bool:
        return bool(self._server and self._server.shared)

    @property
    def networked(self) -> bool:
        return self.shared

    def connect(self, force_reset: bool = False) -> None:
        if self._server and not self._server.ssh_tunnel:
            self._server.connect(force_reset)  # maggma would find a dead server late and slowly.
        with self._lock, translated(self.name):
            self.wrapped.connect(force_reset=True) if force_reset else self.wrapped.connect()
            self._open = True

    def close(self) -> None:
        with self._lock:
            # maggma's `close` raises if the store is not connected.
            if getattr(self.wrapped, "_coll", self._open or None) is not None:
                self.wrapped.close()
            self._open = False
        if self._server:
            self._server.close()

    def _live(self) -> Any:
        with self._lock:
            if not self._open or getattr(self.wrapped, "_coll", True) is None:
                self.connect()
        return self.wrapped

    def count(self, criteria: Criteria = None) -> int:
        with translated(self.name):
            return int(self._live().count(criteria))

    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        options = {"sort": dict(as_order(sort)), "skip": skip, "limit": limit}
        chosen = {name: value for name, value in options.items() if value}
        with translated(self.name):
            yield from self._live().query(criteria=criteria, properties=properties, **chosen)

    def update(self, docs: Any, key: str | Sequence[str] | None = None) -> None:
        with self._lock, translated(self.name):
            self._live().update(docs, key=key) if key else self._live().update(docs)

    def remove_docs(self, criteria: Document) -> None:
        with self._lock, translated(self.name):
            self._live().remove_docs(criteria)

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        with translated(self.name):
            return bool(self._live().ensure_index(key, unique=unique))

    def exists(self) -> bool:
        return self._server.exists() if self._server else True

    def sibling(self, suffix: str, key: str) -> Store:
        return self._server.sibling(suffix, key) if self._server else super().sibling(suffix, key)


class ForeignGridFS(Foreign):
    """maggma's `GridFSStore`, which can search only the fields that it copies to its metadata."""

    @property
    def identity(self) -> str:
        return f"{super().identity}.files"

    def exists(self) -> bool:
        return self.sibling("files", "_id").exists()

    def count(self, criteria: Criteria = None) -> int:
        searchable, rest = self._split(criteria)
        return sum(1 for _ in self.query(criteria)) if rest else super().count(searchable)

    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        searchable, rest = self._split(criteria)
        docs: Any = filter(matcher(rest), map(self._with_time, super().query(searchable)))
        if order := as_order(sort):
            docs = sorted(docs, key=lambda doc: sort_key(doc, order))
        project = projector(as_projection(properties))
        yield from map(project, islice(docs, skip, skip + limit if limit else None))

    def remove_docs(self, criteria: Document) -> None:
        searchable, rest = self._split(criteria)
        if not rest:
            return super().remove_docs(searchable)
        keys = [get_path(doc, self.key) for doc in self.query(criteria, [self.key])]
        for key in keys:
            super().remove_docs({self.key: {"$eq": key}})
        return None

    def _with_time(self, doc: Document) -> Document:
        """GridFS holds JSON, in which the time of last update became text."""
        stamp = get_path(doc, self.last_updated_field)
        if isinstance(stamp, str) and self.last_updated_type == "datetime":
            with suppress(ValueError):
                set_path(doc, self.last_updated_field, to_datetime(stamp))
        return doc

    def _split(self, criteria: Criteria) -> tuple[Document, Document]:
        """The conditions that the server can test, and those left to test here."""
        known = {self.key, self.last_updated_field, *self.wrapped.searchable_fields}
        rest = as_criteria(criteria)
        searchable = {f: rest.pop(f) for f in list(rest) if f in known or f.startswith("metadata.")}
        return searchable, rest
