"""The opening of a `MongoStore`'s connection, and the login that its pickles carry."""

from __future__ import annotations

import threading
import uuid
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any, Protocol

import pymongo
from pymongo.collection import Collection

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo import sharing
from prefect_builders.stores.mongo.connection import Client, Connection
from prefect_builders.stores.mongo.errors import translated
from prefect_builders.stores.mongo.login import Login, spell_servers
from prefect_builders.stores.secrets import remember

CONNECT_SECONDS = 5
ELECTION_SECONDS = 60
CLOSE_SECONDS = 1
THIS_PROCESS = uuid.uuid4().hex


class Settings(Protocol):
    """A store's attributes, with those of `Login`. They are read at each new connection."""

    database: Any
    collection_name: str
    credentials: Any
    ssh_tunnel: Any

    @property
    def name(self) -> str: ...


class Connector:
    """A connector opens a connection on first use, and again after `close`. Siblings share one.

    Parameters
    ----------
    given
        A collection on a client of the user's own, which is used in place of the settings.
    """

    def __init__(self, given: Collection[Document] | None = None) -> None:
        self.given = given
        self.login: Login | None = None  # What the references last resolved to.
        self._carried: Login | None = None  # The login of the connector that this was pickled from.
        self._connection: Connection | None = None
        self._lock = threading.RLock()

    def connection(self, settings: Settings) -> Connection:
        with self._lock:
            if self._connection is None:
                self._connection = self._open(settings)
            return self._connection

    def connect(self, settings: Settings) -> None:
        """Prove that the server answers and accepts the login, even if it did before.

        A watch connects in every round, so on a shared connection it is enough that the client's
        own monitor sees a primary.
        """
        with self._lock:
            connection = self._connection
            if connection is None:
                self.connection(settings)
            elif not (connection.is_shared and connection.sees_a_primary):
                self._check_access(connection.client, settings)

    def close(self) -> None:
        with self._lock:
            connection = self._connection
            self._connection = None
        if connection:
            connection.let_go()

    def servers(self, settings: Settings) -> str:
        if self.given is not None:
            return servers_of(self.given.database.client)
        return self.resolved(settings).servers

    def resolved(self, settings: Settings) -> Login:
        """Return the login, with its references read if they have not been."""
        return self.login or self._resolve(settings)

    def database_name(self, settings: Settings) -> str:
        if database := settings.database or self.resolved(settings).database:
            return str(database)
        raise StoreConfigurationError(
            f"{settings.name}: no database. Name one, or put it in the URI."
        )

    def _open(self, settings: Settings) -> Connection:
        if self.given is not None:
            return self._open_new(settings, None)
        login = self._resolve(settings)
        if settings.ssh_tunnel or login.sets("auto_encryption_opts") or not sharing.is_sharing():
            return self._open_new(settings, login)
        login = login.with_default("maxIdleTimeMS", sharing.IDLE_MILLISECONDS)
        arguments = login.exact_arguments(self.database_name(settings))
        open_new = partial(self._open_new, settings, login, is_shared=True)
        connection = sharing.shared_connection(arguments, open_new)
        try:
            self._check_access(connection.client, settings)  # to this store's own database
        except BaseException:
            connection.let_go()
            raise
        return connection

    def _open_new(
        self, settings: Settings, login: Login | None, is_shared: bool = False
    ) -> Connection:
        """Open a connection with a login, or with none on the user's own client."""
        release = ExitStack()
        with ExitStack() as cleanup:
            if login is None:
                assert self.given is not None
                client = self.given.database.client
            else:
                if tunnel := settings.ssh_tunnel:
                    tunnel.start()
                    cleanup.callback(tunnel.stop)
                    host, port = tunnel.local_address
                    login = replace(login, host=host, port=port)
                client = login.client(settings.name, self.database_name(settings))
                cleanup.callback(_close_client, client)
            self._check_access(client, settings)
            with translated(settings.name):
                connection = Connection(client, release.close, is_shared)
            # From here on, the connection closes the client and the tunnel.
            release.enter_context(cleanup.pop_all())
            return connection

    def _check_access(self, client: Client, settings: Settings) -> None:
        def ask(seconds: float | None) -> None:
            with translated(settings.name), pymongo.timeout(seconds):
                # Unlike `ping`, this needs a login where the server has them, yet no privilege.
                client[self.database_name(settings)].list_collection_names(
                    filter={"name": settings.collection_name}, authorizedCollections=True
                )

        if self.login and self.login.sets("serverSelectionTimeoutMS"):
            return ask(None)
        try:
            return ask(CONNECT_SECONDS)
        except StoreUnavailable:
            # If any server answered, the address is right, and a primary is worth waiting for.
            if not client.topology_description.has_known_servers:
                raise
        return ask(ELECTION_SECONDS)

    def _resolve(self, settings: Settings) -> Login:
        self.login = self._carried or Login.resolve(login_arguments(settings), settings.credentials)
        return self.login

    def __getstate__(self) -> dict[str, Any]:
        # The user's client cannot travel. A copy in this process can still use it.
        given = None if self.given is None else UsersCollection(self.given)
        if self._connection:
            return {"given": given, "process": THIS_PROCESS, "login": self.login}
        return {"given": given, "process": None, "login": self._carried}

    def __setstate__(self, state: dict[str, Any]) -> None:
        given = state["given"]
        Connector.__init__(self, given.collection if isinstance(given, UsersCollection) else given)
        if state["process"] != THIS_PROCESS:  # A copy made here can read the references again.
            self._carried = state["login"]
        remember(self._carried and vars(self._carried))


def login_arguments(settings: Settings) -> Document:
    """Return the arguments of `Login` as the user gave them, with their references unread."""
    return {field.name: getattr(settings, field.name) for field in fields(Login)}


class UsersCollection:
    """A user's collection in a store's state: it can be copied, but not pickled."""

    def __init__(self, collection: Any) -> None:
        self.collection = collection

    def __deepcopy__(self, memo: Any) -> UsersCollection:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return LeftBehind, (self.collection.full_name,)


class LeftBehind:
    """The stand-in for a user's collection in another process. Using it raises an error."""

    def __init__(self, name: str) -> None:
        self.full_name = name

    @property
    def database(self) -> Any:
        raise StoreConfigurationError(
            f"{self.full_name} was made by from_collection, so it cannot be used in another "
            "process. Give MongoStore the address and login instead."
        )


def servers_of(client: Any) -> str:
    addresses = client.topology_description.server_descriptions()
    return spell_servers(f"{host}:{port}" for host, port in addresses)


def anonymous(client: Client) -> bool:
    """Return whether the server says that this client has not logged in."""
    try:
        with pymongo.timeout(CONNECT_SECONDS):
            return not client.admin.command("connectionStatus")["authInfo"]["authenticatedUsers"]
    except pymongo.errors.PyMongoError:
        return False


def _close_client(client: Client) -> None:
    """Close a client without waiting long for a server that is down.

    Closing only asks the server to end some sessions, which would expire by themselves.
    """
    with pymongo.timeout(CLOSE_SECONDS):
        client.close()
