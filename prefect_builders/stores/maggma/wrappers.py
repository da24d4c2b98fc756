"""Stores that stand in for maggma's, one for each way of reaching the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_criteria,
    as_order,
    as_projection,
)
from prefect_builders.stores.documents.values import Document, get_path
from prefect_builders.stores.feed import NoFeed
from prefect_builders.stores.local.json_store import JSONStore
from prefect_builders.stores.local.matcher import matcher
from prefect_builders.stores.local.projection import projector, sort_key
from prefect_builders.stores.maggma.inspection import Portable, inherits, server_side
from prefect_builders.stores.mongo.errors import translated
from prefect_builders.stores.mongo.store import MongoStore
from prefect_builders.stores.secrets import conceal


def _wrapped_attribute(name: str, default: Any = None) -> Any:
    """An attribute that lives on the wrapped store, where builders assign it."""

    def read(self: Any) -> Any:
        return getattr(self.wrapped, name, default)

    return property(read, lambda self, value: setattr(self.wrapped, name, value))


class Wrapper(Store):
    """What every wrapper takes from the store inside it."""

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

    def close(self) -> None:
        super().close()
        if self._connector.given is None and self.wrapped._coll is not None:
            self.wrapped.close()


class MethodWrapper(Wrapper):
    """Any other store, used through its public methods."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped, self._open = wrapped, False
        self._server = server_side(wrapped)
        # A reset empties such a store, and it cannot connect again once closed.
        self._in_memory = inherits(wrapped, "MemoryStore") and not inherits(wrapped, "MontyStore")

    @property
    def name(self) -> str:
        if inherits(self.wrapped, "JSONStore"):
            return JSONStore(self.wrapped.paths).name
        return self._server.name if self._server else str(conceal(self.wrapped.name))

    @property
    def identity(self) -> str:
        if self._server:
            return self._server.identity
        if inherits(self.wrapped, "JSONStore"):
            return JSONStore(self.wrapped.paths).identity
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
            if force_reset and not self._in_memory:
                self.wrapped.connect(force_reset=True)
            else:
                self.wrapped.connect()
            self._open = True

    def close(self) -> None:
        with self._lock:
            # maggma's `close` raises if the store is not connected.
            connected = getattr(self.wrapped, "_coll", self._open or None) is not None
            if connected and not self._in_memory:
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
            self._live().update(docs, **({"key": key} if key else {}))

    def remove_docs(self, criteria: Document) -> None:
        with self._lock, translated(self.name):
            self._live().remove_docs(criteria)

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        with translated(self.name):
            return bool(self._live().ensure_index(key, unique=unique))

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
        return self._server.sibling(suffix, key) if self._server else super().sibling(suffix, key)


class GridFSWrapper(MethodWrapper):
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

    def _split(self, criteria: Criteria) -> tuple[Document, Document]:
        """The conditions that the server can test, and those left to test here."""
        known = {self.key, self.last_updated_field, *self.wrapped.searchable_fields}
        rest = as_criteria(criteria)
        searchable = {f: rest.pop(f) for f in list(rest) if f in known or f.startswith("metadata.")}
        return searchable, rest
