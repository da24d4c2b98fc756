"""Stores that stand in for maggma's, one for each way of reaching the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_order,
)
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import NoFeed
from prefect_builders.stores.maggma.inspection import (
    Portable,
    inherits,
    read_from_primary,
    server_side,
)
from prefect_builders.stores.mongo.errors import translated
from prefect_builders.stores.mongo.store import MongoStore
from prefect_builders.stores.secrets import conceal


def _wrapped_attribute(name: str, default: Any = None) -> Any:
    """Return an attribute that lives on the wrapped store, where builders assign it."""

    def read(self: Any) -> Any:
        return getattr(self.wrapped, name, default)

    return property(read, lambda self, value: setattr(self.wrapped, name, value))


class Wrapper(Store):
    """The base of the wrappers, which takes its key and other settings from the store inside."""

    wrapped: Any
    key = _wrapped_attribute("key")
    last_updated_field = _wrapped_attribute("last_updated_field")
    validator = _wrapped_attribute("validator")
    logger = _wrapped_attribute("logger")

    @property
    def last_updated_type(self) -> Any:
        kind = getattr(self.wrapped, "last_updated_type", "datetime")
        return getattr(kind, "value", kind)

    def as_dict(self) -> dict[str, Any]:
        return dict(conceal(self.wrapped.as_dict()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (Portable(self.wrapped) if self.shared else self.wrapped,)


class MongoWrapper(Wrapper, MongoStore):
    """maggma's plain `MongoStore`, read and written through a connection of our own."""

    database = _wrapped_attribute("database")
    collection_name = _wrapped_attribute("collection_name")
    default_sort = _wrapped_attribute("default_sort")
    safe_update = _wrapped_attribute("safe_update", False)

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        vars(self).update(vars(server_side(wrapped)))

    def connect(self, force_reset: bool = False) -> None:
        super().connect(force_reset)
        if self._connector.given is None:
            self.wrapped.connect()
        else:
            self.wrapped._coll = self._connector.given  # Its own `connect` would go to localhost.
        read_from_primary(self.wrapped)

    def close(self) -> None:
        super().close()
        if self._connector.given is None and self.wrapped._coll is not None:
            self.wrapped.close()

    def _open_generation(self, number: int) -> MongoStore:
        own = server_side(self.wrapped)
        assert own is not None, "only a store with a server side gets this wrapper"
        for setting in ("key", "last_updated_field", "last_updated_type", "validator"):
            setattr(own, setting, getattr(self, setting))
        return own._open_generation(number)


class MethodWrapper(Wrapper):
    """Any other store, used through its public methods."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self._open = False
        self._server = server_side(wrapped)
        # A reset empties such a store, and it cannot connect again once closed.
        self._in_memory = inherits(wrapped, "MemoryStore") and not inherits(wrapped, "MontyStore")
        if not inherits(wrapped, "MongoStore"):  # Such as GridFS or S3, which are for large ones.
            self.max_document_bytes = None

    @property
    def name(self) -> str:
        return self._server.name if self._server else str(conceal(self.wrapped.name))

    @property
    def identity(self) -> str:
        return self._server.identity if self._server else super().identity

    @property
    def shared(self) -> bool:
        return bool(self._server and self._server.shared)

    @property
    def in_memory(self) -> bool:
        is_mocked = type(getattr(self.wrapped, "_coll", None)).__module__.startswith("mongomock")
        return self._in_memory or is_mocked or getattr(self.wrapped, "in_memory", False) is True

    @property
    def codec(self) -> Codec:
        return self._server.codec if self._server else super().codec

    @property
    def networked(self) -> bool:
        return self.shared

    @property
    def decrypts(self) -> bool:
        return bool(self._server and self._server.decrypts)

    def first_encrypted(self, paths: Sequence[str]) -> str | None:
        return self._server.first_encrypted(paths) if self._server else None

    def connect(self, force_reset: bool = False) -> None:
        if self._server and not self._server.ssh_tunnel:
            self._server.connect(force_reset)  # maggma would find a dead server late and slowly.
        with self._lock, translated(self.name):
            if force_reset and not self._in_memory:
                self.wrapped.connect(force_reset=True)
            else:
                self.wrapped.connect()
            read_from_primary(self.wrapped)
            self._open = True

    def close(self) -> None:
        with self._lock:
            # maggma's `close` raises if the store is not connected.
            connected = self._open
            if hasattr(self.wrapped, "_coll"):
                connected = self.wrapped._coll is not None
            if connected and not self._in_memory:
                self.wrapped.close()
            self._open = False
        if self._server:
            self._server.close()

    def _connected_store(self) -> Any:
        """Return the wrapped store, after connecting it if need be."""
        with self._lock:
            if not self._open or getattr(self.wrapped, "_coll", True) is None:
                self.connect()
        return self.wrapped

    def count(self, criteria: Criteria = None) -> int:
        with translated(self.name):
            return int(self._connected_store().count(criteria))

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
            yield from self._connected_store().query(
                criteria=criteria, properties=properties, **chosen
            )

    def update(self, docs: Any, key: str | Sequence[str] | None = None) -> None:
        options = {"key": key} if key else {}
        with self._lock, translated(self.name):
            self._connected_store().update(docs, **options)

    def remove_docs(self, criteria: Document) -> None:
        with self._lock, translated(self.name):
            self._connected_store().remove_docs(criteria)

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        with translated(self.name):
            return bool(self._connected_store().ensure_index(key, unique=unique))

    def replace_if(self, document: Document, condition: Document | None) -> bool:
        if self.shared:  # Each process has its own lock then, and the store has no atomic write.
            raise StoreConfigurationError(
                f"{self.name}: a {type(self.wrapped).__name__} cannot replace a document "
                "atomically. Use a MongoStore."
            )
        return super().replace_if(document, condition)

    def feed(self) -> NoFeed:
        return NoFeed(f"a {type(self.wrapped).__name__} keeps no record of its changes")

    def exists(self) -> bool:
        return self._server.exists() if self._server else True

    def sibling(self, suffix: str, key: str) -> Store:
        if hasattr(self.wrapped, "sibling"):
            own: Store = self.wrapped.sibling(suffix, key)
            return own
        return self._server.sibling(suffix, key) if self._server else super().sibling(suffix, key)

    def _new_sibling(self, suffix: str) -> Store:
        if index := server_side(getattr(self.wrapped, "index", None)):  # As an S3 store has.
            return index.sibling(suffix, self.key)
        return super()._new_sibling(suffix)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        if not (self._server and self.shared):
            return super().prepare(covering, unique=unique)
        # maggma's own `ensure_index` waits for a member of the replica set that is down.
        if unique:
            self._index_on_server(self._server, self.key)
        for field in covering[:1]:
            self._index_on_server(self._server, field)
        return None

    def lacks_index(self, fields: Sequence[str]) -> bool:
        return bool(self._server and self._server.lacks_index(fields))

    def has_compound_index(self, fields: Sequence[str]) -> bool:
        return bool(self._server and self._server.has_compound_index(fields))

    def index_advice(self, fields: Sequence[str]) -> str:
        return self._server.index_advice(fields) if self._server else ""

    def _index_on_server(self, server: MongoStore, field: str) -> None:
        server.ensure_index(field)
