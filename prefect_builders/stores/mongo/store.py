"""`MongoStore` as its users see it: its arguments, and the queries that maggma's stores have."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_fields,
    as_order,
    as_projection,
    check_window,
)
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import generation_name, generation_of_side, suffixes_among
from prefect_builders.stores.mongo.connector import Connector, login_arguments
from prefect_builders.stores.mongo.engine_store import EngineStore
from prefect_builders.stores.mongo.errors import OUTSIDE_STABLE_API, translated
from prefect_builders.stores.mongo.generations import MongoGenerations, names_beside
from prefect_builders.stores.mongo.indexes import Indexes
from prefect_builders.stores.mongo.login import Login
from prefect_builders.stores.mongo.settings_files import read_db_file, read_launchpad_file
from prefect_builders.stores.secrets import Reference, Secret, remember, reveal

RESULT_TOO_LARGE = (10334, 17217)


class MongoStore(EngineStore):
    """A collection on a MongoDB server.

    Parameters
    ----------
    database
        The database. It may be None if the URI names one.
    collection_name
        The collection.
    host, port
        The server.
    username, password
        The login. The password may be text, a ``SecretStr``, an `EnvSecret` or a `BlockSecret`.
    ssh_tunnel
        An object with ``start()``, ``stop()`` and ``local_address`` to connect through.
    safe_update
        If true, `update` logs and skips the documents that cannot be stored.
    auth_source
        The database that holds the login; by default `database`.
    mongoclient_kwargs
        More arguments for ``pymongo.MongoClient``, such as those for TLS.
    default_sort
        The order of a `query` that asks for none.
    uri
        A connection string, in place of host and port. It may take any form that a password may.
    credentials
        A `BlockSecret` with a whole login. What it holds overrides the arguments above.
    **kwargs
        The arguments of `Store`.
    """

    def __init__(
        self,
        database: str | None,
        collection_name: str,
        host: str = "localhost",
        port: int = 27017,
        username: Secret = "",
        password: Secret = "",
        ssh_tunnel: Any = None,
        safe_update: bool = False,
        auth_source: str | None = None,
        mongoclient_kwargs: Mapping[str, Any] | None = None,
        default_sort: Order = None,
        uri: Secret | None = None,
        credentials: Reference | None = None,
        **kwargs: Any,
    ) -> None:
        remember({"password": password, "others": [uri, host, mongoclient_kwargs, credentials]})
        if not (collection_name and isinstance(collection_name, str)):
            raise StoreConfigurationError(f"collection_name is {collection_name!r}, not a name")
        if uri is not None and (ssh_tunnel or (host, port) != ("localhost", 27017)):
            raise StoreConfigurationError("give a uri, or host, port and ssh_tunnel, but not both")
        if password and not (username or uri or credentials or mongoclient_kwargs):
            raise StoreConfigurationError("a password needs a username")
        if not database and not credentials and not isinstance(uri, Reference):
            database = Login(reveal(uri), host).database
            if not database:
                raise StoreConfigurationError("no database. Name one, or put it in the URI.")
        as_order(default_sort)  # This refuses a malformed order now, and not at the first query.
        self.database = database
        self.collection_name = collection_name
        self.uri = uri
        self.host = host
        self.port = port
        self.ssh_tunnel = ssh_tunnel
        self.username = username
        self.password = password
        self.auth_source = auth_source
        self.mongoclient_kwargs = dict(mongoclient_kwargs or {})
        self.credentials = credentials
        self.safe_update = safe_update
        self.default_sort = default_sort
        self._connector = Connector()
        super().__init__(**kwargs)

    @classmethod
    def from_uri(
        cls, uri: Secret, collection_name: str, database: str | None = None, **kwargs: Any
    ) -> Self:
        """Return a store from a connection string."""
        return cls(uri=uri, collection_name=collection_name, database=database, **kwargs)

    @classmethod
    def from_db_file(cls, filename: str | Path, **kwargs: Any) -> Self:
        """Return a store from a JSON or YAML file of its arguments, which `kwargs` override."""
        return cls.from_dict(read_db_file(filename) | kwargs)

    @classmethod
    def from_launchpad_file(cls, lp_file: str | Path, collection_name: str, **kwargs: Any) -> Self:
        """Return a store in the database that a FireWorks launchpad file describes."""
        settings = read_launchpad_file(lp_file)
        return cls(**{"database": None, "collection_name": collection_name, **settings, **kwargs})

    @classmethod
    def from_collection(cls, collection: Collection[Document], **kwargs: Any) -> Self:
        """Return a store on a pymongo collection.

        It stays in one process, and never closes the client.
        """
        if not isinstance(collection, Collection):
            raise StoreConfigurationError(
                f"from_collection needs a pymongo collection, not {type(collection).__module__}."
                f"{type(collection).__name__}. For a collection in memory, use MemoryStore."
            )
        store = cls(collection.database.name, collection.name, **kwargs)
        store._connector = Connector(collection)
        return store

    def as_dict(self) -> dict[str, Any]:
        spec = super().as_dict()
        if self._connector.given is not None:  # Else the spec would name a server on localhost.
            spec["host"] = self._connector.servers(self).split(",")
        return spec

    def count(self, criteria: Criteria = None, hint: Order = None) -> int:
        """Return the number of matching documents. `hint` names an index by its fields."""
        options: Document = {"hint": as_order(hint)} if hint else {}
        with self._using() as collection:
            return collection.count_documents(self._criteria(criteria), **options)

    def query(  # type: ignore[override]
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        hint: Order = None,
        skip: int = 0,
        limit: int = 0,
        **kwargs: Any,
    ) -> Iterator[Document]:
        """Yield the matching documents.

        `hint` names an index, and `kwargs` go to pymongo's `find`.
        """
        check_window(skip, limit)
        with translated(self.name), ExitStack() as stack:
            if "session" not in kwargs:
                kwargs["session"] = stack.enter_context(self._connected().session())
            document_class = self._collection.codec_options.document_class
            cursor = self._with_codec(self.codec.with_options(document_class=document_class)).find(
                self._criteria(criteria),
                as_projection(properties),
                skip=skip,
                limit=limit,
                sort=as_order(sort or self.default_sort) or None,
                hint=as_order(hint) or None,
                **kwargs,
            )
            yield from stack.enter_context(cursor)

    def distinct(self, field: str, criteria: Criteria = None, all_exist: bool = False) -> list[Any]:
        if all_exist:
            self._require(field, criteria)
        with translated(self.name):
            try:
                return self._with_codec(self.codec).distinct(field, self._criteria(criteria))
            except OperationFailure as error:
                if error.code not in (*RESULT_TOO_LARGE, OUTSIDE_STABLE_API):
                    raise
        return super().distinct(field, criteria)

    def remove_docs(self, criteria: Document) -> None:
        if criteria is None:
            raise StoreConfigurationError("remove_docs needs criteria; {} removes everything")
        with self._using() as collection:
            collection.delete_many(self._criteria(criteria))

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        with self._using() as collection:
            return Indexes(collection, self._connected()).ensure(as_fields([key])[0], unique)

    def ensure_readers_index(self, index: Sequence[tuple[str, int]]) -> str:
        with self._using() as collection:
            return Indexes(collection, self._connected()).ensure_for_readers(index)

    def sibling(self, suffix: str, key: str) -> MongoStore:
        database = self._connector.database_name(self)
        number = generation_of_side(suffix, self.generation)
        name = generation_name(f"{self._live_name}.{suffix}", number)
        sibling = MongoStore(database, name, key=key)
        sibling.generation = number
        vars(sibling).update(login_arguments(self), _connector=self._connector, _is_sibling=True)
        sibling.credentials = self.credentials
        sibling.ssh_tunnel = self.ssh_tunnel
        if "codec" in vars(self):  # Working it out again would take as long as a small query.
            sibling.codec = self.codec
        return sibling

    def side_suffixes(self) -> list[str]:
        with self._using() as collection:
            return suffixes_among(names_beside(collection), self.collection_name)

    def generations(self) -> MongoGenerations:
        return MongoGenerations(self._using, self._connected, self._open_generation)

    def _open_generation(self, number: int) -> MongoStore:
        twin = copy.copy(self)
        twin.collection_name = generation_name(self.collection_name, number)
        twin.generation = number
        twin.live = self
        if self._is_sibling:
            twin._connector = self._connector
        return twin


class MongoURIStore(MongoStore):
    """A `MongoStore` given by a connection string.

    Parameters
    ----------
    uri
        The connection string: text, a ``SecretStr``, an `EnvSecret` or a `BlockSecret`.
    collection_name
        The collection.
    database
        The database, if not the one in the URI.
    **kwargs
        The other arguments of `MongoStore`.
    """

    def __init__(
        self, uri: Secret, collection_name: str, database: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(database, collection_name, uri=uri, **kwargs)
