"""The part of `MongoStore` that names a collection and holds the connection to it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

from pymongo.collection import Collection

from prefect_builders.stores.bson_store import BSONStore
from prefect_builders.stores.documents.arguments import (
    Criteria,
    as_criteria,
)
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import split_name
from prefect_builders.stores.keep_open import is_kept_open
from prefect_builders.stores.mongo import encryption, moments
from prefect_builders.stores.mongo.codec import codec_for, with_defaults, without_zone
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.connector import Connector, login_arguments
from prefect_builders.stores.mongo.errors import translated
from prefect_builders.stores.mongo.login import are_on_this_machine
from prefect_builders.stores.secrets import Reference, remember


class ConnectedStore(BSONStore):
    """A store's address, its connection, and the state that its copies and pickles keep."""

    # `MongoStore.__init__` sets these.
    database: str | None
    collection_name: str
    credentials: Reference | None
    ssh_tunnel: Any
    mongoclient_kwargs: dict[str, Any]
    _connector: Connector

    _is_sibling = False
    """A sibling uses the connector of the store beside it, and never closes that connector."""
    _moment: Any = None
    """A store that comes from `as_of` reads the collection as it was at this cluster time."""

    @property
    def name(self) -> str:
        login = self._connector.login
        database = self.database or (login and login.database)
        return f"{database}.{self.collection_name}" if database else self.collection_name

    @property
    def identity(self) -> str:
        servers = self._connector.servers(self)
        database = self._connector.database_name(self)
        return f"mongodb://{servers}/{database}/{self._live_name}"

    @property
    def _live_name(self) -> str:
        """The name of the collection, or of the one that this is a generation of."""
        return split_name(self.collection_name)[0] if self.generation else self.collection_name

    @property
    def shared(self) -> bool:
        return self._connector.given is None and not self.ssh_tunnel

    @property
    def networked(self) -> bool:
        return self.shared

    @property
    def has_local_server(self) -> bool:
        return not self.ssh_tunnel and are_on_this_machine(self._connector.servers(self))

    @cached_property
    def codec(self) -> Codec:
        if self._connector.given is None:
            return codec_for(self._connector.resolved(self), self.name)
        self._connected()  # It explains a collection that was left behind in another process.
        return with_defaults(self._connector.given.codec_options)

    @property
    def decrypts(self) -> bool:
        given = self._connector.given
        if isinstance(given, Collection):
            return given.database.client.options.auto_encryption_opts is not None
        return self.mongoclient_kwargs.get("auto_encryption_opts") is not None

    def first_encrypted(self, paths: Sequence[str]) -> str | None:
        with self._using() as collection:
            return encryption.first_encrypted(collection, self._connected(), paths)

    def connect(self, force_reset: bool = False) -> None:
        """Connect, and prove that the server answers and accepts the login."""
        with self._lock:
            if force_reset:
                self.close()
            self._connector.connect(self)

    def close(self) -> None:
        if not (self._is_sibling or is_kept_open(self)):
            self._connector.close()
            vars(self).pop("codec", None)  # The next connection reads the settings again.

    def _connected(self) -> Connection:
        return self._connector.connection(self)

    @property
    def _collection(self) -> Collection[Document]:
        """The pymongo collection."""
        connection = self._connected()
        with translated(self.name):
            if self._connector.given is not None and not (self._is_sibling or self.generation):
                collection = connection.adopt(self._connector.given)
            else:
                database = self._connector.database_name(self)
                collection = connection.collection(database, self.collection_name)
            return moments.as_of(collection, self._moment) if self._moment else collection

    def _with_codec(self, codec: Codec) -> Collection[Document]:
        return self._collection.with_options(codec_options=codec)

    def _criteria(self, criteria: Criteria) -> Document:
        return as_criteria(criteria, self.codec)

    @contextmanager
    def _using(self) -> Iterator[Collection[Document]]:
        """Give the collection, with its errors translated, for reading values that no user sees."""
        with translated(self.name):
            yield self._with_codec(without_zone(self.codec))

    def exists(self) -> bool:
        with self._using() as collection:
            names = collection.database.list_collection_names(
                filter={"name": collection.name}, authorizedCollections=True
            )
        return bool(names)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(self.__getstate__(), _connector=copy.copy(self._connector))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("codec", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        remember([login_arguments(self), self.credentials])
