"""`MongoStore`: a collection on a MongoDB server."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.bson_store import BSONStore, Row
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_criteria,
    as_fields,
    as_order,
    as_projection,
    check_window,
    projectable,
)
from prefect_builders.stores.documents.codec_options import check_round_trip
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import Encoded, Page
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Feed, NoFeed
from prefect_builders.stores.keep_open import is_kept_open
from prefect_builders.stores.mongo import encryption, moments
from prefect_builders.stores.mongo.codec import codec_for, with_defaults, without_zone
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.connector import Connector, login_arguments
from prefect_builders.stores.mongo.errors import OUTSIDE_STABLE_API, translated, unless_refused
from prefect_builders.stores.mongo.feed import open_feed
from prefect_builders.stores.mongo.indexes import Indexes, with_id
from prefect_builders.stores.mongo.login import Login, are_on_this_machine
from prefect_builders.stores.mongo.reader import Reader
from prefect_builders.stores.mongo.settings_files import read_db_file, read_launchpad_file
from prefect_builders.stores.mongo.writer import Writer
from prefect_builders.stores.secrets import Reference, Secret, remember, reveal

RESULT_TOO_LARGE = (10334, 17217)


class MongoStore(BSONStore):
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

    _is_sibling = False  # A sibling uses the connector of the store beside it, and never closes it.
    _moment: Any = None  # The cluster time at which it reads, if it comes from `as_of`.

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
        as_order(default_sort)
        self.database, self.collection_name = database, collection_name
        self.uri, self.host, self.port, self.ssh_tunnel = uri, host, port, ssh_tunnel
        self.username, self.password, self.auth_source = username, password, auth_source
        self.mongoclient_kwargs, self.credentials = dict(mongoclient_kwargs or {}), credentials
        self.safe_update, self.default_sort = safe_update, default_sort
        self._connector = Connector()
        super().__init__(**kwargs)

    @classmethod
    def from_uri(
        cls, uri: Secret, collection_name: str, database: str | None = None, **kwargs: Any
    ) -> Self:
        """A store from a connection string."""
        return cls(uri=uri, collection_name=collection_name, database=database, **kwargs)

    @classmethod
    def from_db_file(cls, filename: str | Path, **kwargs: Any) -> Self:
        """A store from a JSON or YAML file of its arguments, which `kwargs` override."""
        return cls.from_dict(read_db_file(filename) | kwargs)

    @classmethod
    def from_launchpad_file(cls, lp_file: str | Path, collection_name: str, **kwargs: Any) -> Self:
        """A store in the database that a FireWorks launchpad file describes."""
        settings = read_launchpad_file(lp_file)
        return cls(**{"database": None, "collection_name": collection_name, **settings, **kwargs})

    @classmethod
    def from_collection(cls, collection: Collection[Document], **kwargs: Any) -> Self:
        """A store on a pymongo collection. It stays in one process, and never closes the client."""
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

    @property
    def name(self) -> str:
        login = self._connector.login
        database = self.database or (login and login.database)
        return f"{database}.{self.collection_name}" if database else self.collection_name

    @property
    def identity(self) -> str:
        servers, database = self._connector.servers(self), self._connector.database_name(self)
        return f"mongodb://{servers}/{database}/{self.collection_name}"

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
            if self._connector.given is not None and not self._is_sibling:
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
        """The collection, with errors translated, for values that no user sees."""
        with translated(self.name):
            yield self._with_codec(without_zone(self.codec))

    @contextmanager
    def _reading(self) -> Iterator[Reader]:
        with translated(self.name):
            yield Reader(self._with_codec(self.codec), self._connected(), self.name, self.key)

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        with translated(self.name, writing=True):
            collection = self._with_codec(without_zone(self.codec))
            yield Writer(collection, self._connected(), self.name, self.key, self.fetch)

    def count(self, criteria: Criteria = None, hint: Order = None) -> int:
        """The number of matching documents. `hint` names an index by its fields."""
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
        """The matching documents. `hint` names an index, and `kwargs` go to pymongo's `find`."""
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

    def sibling(self, suffix: str, key: str) -> MongoStore:
        database = self._connector.database_name(self)
        sibling = MongoStore(database, f"{self.collection_name}.{suffix}", key=key)
        vars(sibling).update(login_arguments(self), _connector=self._connector, _is_sibling=True)
        sibling.credentials, sibling.ssh_tunnel = self.credentials, self.ssh_tunnel
        return sibling

    def exists(self) -> bool:
        with self._using() as collection:
            names = collection.database.list_collection_names(
                filter={"name": collection.name}, authorizedCollections=True
            )
        return bool(names)

    def scan(
        self, by: str, fields: Sequence[str], criteria: Criteria = None, *, few: bool = False
    ) -> Iterator[Document]:
        return chain.from_iterable(self._pages(by, fields, criteria, few))

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        page = None
        if not criteria:
            with self._reading() as reader:
                for page in reader.index_columns(list(fields)):
                    yield page
        if page is None:
            yield from super().columns(fields, criteria)

    def _pages(
        self, by: str, fields: Sequence[str], criteria: Criteria, few: bool
    ) -> Iterator[list[Document]]:
        with self._reading() as reader:
            yield from reader.pages(by, projectable([by, *fields]), self._criteria(criteria), few)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        with self._reading() as reader:
            yield from reader.with_bson(criteria, paths)

    def sweep(self, criteria: Document) -> Iterator[Page]:
        with self._reading() as reader:
            yield from reader.with_bson(criteria, None, ahead=True)

    def encoded(self) -> Iterator[bytes]:
        with self._reading() as reader:
            yield from chain.from_iterable(reader.encoded({}, None, ahead=True))

    def encoded_by_key(
        self, criteria: Criteria, paths: list[str] | None
    ) -> Iterator[tuple[list[Any], list[bytes]]]:
        with self._reading() as reader:
            yield from reader.encoded_by_key(self._criteria(criteria), paths)

    def present_moment(self) -> Any:
        if not self._connected().replicates:
            return None
        with self._using() as collection:
            return moments.present_moment(collection)

    def as_of(self, moment: Any) -> Self:
        past = object.__new__(type(self))
        vars(past).update(vars(self), _moment=moment)
        return past

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        with self._writing() as writer:
            writer.put(rows, new=new)

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        with self._writing() as writer:
            return writer.replace(fields, rows)

    def replace_if(self, document: Document, condition: Document | None) -> bool:
        with self._writing() as writer:
            return writer.replace_if(self.encode(document), condition)

    def feed(self) -> Feed | NoFeed:
        return open_feed(self._using)

    def delete(self, keys: Sequence[Any]) -> None:
        with self._writing() as writer:
            writer.delete(keys)

    def check_as_target(self) -> None:
        check_round_trip(self.codec, self.name)
        with self._writing() as writer:
            writer.check_sharding()

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        with self._writing() as writer:
            writer.prepare(covering, unique=unique)

    def prepare_as_source(self, fields: Sequence[str]) -> None:
        # Building any index locks the collection, and so makes its writers wait for the oldest
        # open transaction. Only the target of another builder has no writers but ours.
        with self._writing() as writer:
            if writer.indexes.belong_to_a_target():
                for field in fields:
                    writer.prepare([field], unique=False)

    def lacks_index(self, fields: Sequence[str]) -> bool:
        with self._using() as collection, unless_refused():
            if collection.estimated_document_count() < limits.LARGE_COLLECTION:
                return False
            indexes = Indexes(collection, self._connected())
            return indexes.would_scan(fields) and not indexes.would_scan(["_id"])
        return False

    def index_advice(self, fields: Sequence[str]) -> str:
        with self._using() as collection:
            if Indexes(collection, self._connected()).belong_to_a_target():
                return ""
        if not self.lacks_index(fields):
            return ""
        # On one field, as an index on two refuses a document that has a list in both.
        pattern = json.dumps(dict.fromkeys(with_id(fields[:1]), 1))
        return (
            f"{self.name} has no index on {fields[0]!r}, so finding a few of its documents means "
            "reading all. Runs leave the indexes of your collections to you. To make this one: "
            f"db.getCollection({json.dumps(self.collection_name)}).createIndex({pattern})"
        )

    def may_hold(self, field: str) -> bool:
        with self._reading() as reader:
            return reader.may_hold(field)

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
