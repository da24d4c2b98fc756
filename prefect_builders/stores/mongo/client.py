"""How a `MongoStore` comes by its connection, and what it takes along in a pickle."""

from __future__ import annotations

import uuid
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

import pymongo
from pymongo.collection import Collection

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.bulk import MongoBulk
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.errors import translated
from prefect_builders.stores.mongo.login import Login, spell_servers
from prefect_builders.stores.secrets import remember

CONNECT_SECONDS = 5
THIS_PROCESS = uuid.uuid4().hex


class MongoAccess(MongoBulk):
    """A MongoDB collection that connects on first use."""

    database: str | None
    collection_name: str
    credentials: Any
    ssh_tunnel: Any

    _connection: Connection | None = None
    _login: Login | None = None  # What the references last resolved to.
    _carried: Login | None = None  # The login of the connected store that this was pickled from.
    _given: Collection[Document] | None = None  # A collection on a client of the user's own.
    _parent: MongoAccess | None = None  # The store whose connection a sibling uses.

    @property
    def name(self) -> str:
        database = self.database or (self._login and self._login.database)
        return f"{database}.{self.collection_name}" if database else self.collection_name

    @property
    def identity(self) -> str:
        return f"mongodb://{self._servers()}/{self._database_name()}/{self.collection_name}"

    @property
    def shared(self) -> bool:
        return self._parent.shared if self._parent else self._given is None and not self.ssh_tunnel

    @property
    def networked(self) -> bool:
        return self.shared

    def connect(self, force_reset: bool = False) -> None:
        """Connect, and prove that the server answers and accepts the login."""
        with self._lock:
            if force_reset:
                self.close()
            if self._parent:
                self._parent.connect()
            elif self._connection:
                self._prove(self._connection.client)
            else:
                self._connected()

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @property
    def _collection(self) -> Collection[Document]:
        """The pymongo collection."""
        connection = self._connected()
        if self._given is not None:
            return self._given
        with translated(self.name):
            database = connection.client[self._database_name()]
            return database.get_collection(
                self.collection_name, None, None, connection.write_concern
            )

    def _connected(self) -> Connection:
        if self._parent:
            return self._parent._connected()
        with self._lock:
            if self._connection is None:
                self._connection = self._open()
            return self._connection

    def _open(self) -> Connection:
        with ExitStack() as cleanup:
            if self._given is not None:
                client = self._given.database.client
            else:
                login = self._resolve()
                if self.ssh_tunnel:
                    self.ssh_tunnel.start()
                    cleanup.callback(self.ssh_tunnel.stop)
                    host, port = self.ssh_tunnel.local_address
                    login = replace(login, host=host, port=port)
                client = login.client(self.name, self._database_name())
                cleanup.callback(client.close)
            self._prove(client)
            return Connection(client, cleanup.pop_all().close)

    def _prove(self, client: pymongo.MongoClient[Document]) -> None:
        # Only this waits so briefly. Later calls keep pymongo's 30 s, which outlasts an election.
        chosen = self._login and self._login.sets("serverSelectionTimeoutMS")
        with translated(self.name), pymongo.timeout(None if chosen else CONNECT_SECONDS):
            # Unlike `ping`, this needs a login where the server has them, yet no privilege.
            client[self._database_name()].list_collection_names(
                filter={"name": self.collection_name}, authorizedCollections=True
            )

    def _resolve(self) -> Login:
        given = {field.name: getattr(self, field.name) for field in fields(Login)}
        self._login = self._carried or Login.resolve(given, self.credentials)
        return self._login

    def _servers(self) -> str:
        if self._parent:
            return self._parent._servers()
        if self._given is not None:
            return servers_of(self._given.database.client)
        return (self._login or self._resolve()).servers

    def _database_name(self) -> str:
        if self._parent:
            return self._parent._database_name()
        if database := self.database or (self._login or self._resolve()).database:
            return database
        raise StoreConfigurationError(f"{self.name}: no database. Name one, or put it in the URI.")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_connection"], state["_login"] = None, None
        if self._connection:
            state["_resolved"] = THIS_PROCESS, self._login
        if self._given is not None:
            # The user's client cannot travel. A copy in this process can still use it.
            state["_given"] = OwnCollection(self._given, self.name)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        process, login = state.pop("_resolved", (THIS_PROCESS, None))
        super().__setstate__(state)
        if process != THIS_PROCESS:  # A copy made here can read the references again.
            self._carried = login
        if isinstance(self._given, OwnCollection):
            self._given = self._given.collection
        remember({field.name: getattr(self, field.name) for field in fields(Login)})
        remember([self.credentials, self._carried and vars(self._carried)])


class OwnCollection:
    """A user's collection in a store's state: it can be copied, but not pickled."""

    def __init__(self, collection: Any, name: str) -> None:
        self.collection, self.name = collection, name

    def __deepcopy__(self, memo: Any) -> OwnCollection:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Unreachable, (self.name,)


class Unreachable:
    """What is left of a user's collection in another process."""

    def __init__(self, name: str) -> None:
        self.store_name = name

    @property
    def database(self) -> Any:
        raise StoreConfigurationError(
            f"{self.store_name} was made by from_collection, so it cannot be used in another "
            "process. Give MongoStore the address and login instead."
        )


def servers_of(client: Any) -> str:
    addresses = client.topology_description.server_descriptions()
    return spell_servers(f"{host}:{port}" for host, port in addresses)
