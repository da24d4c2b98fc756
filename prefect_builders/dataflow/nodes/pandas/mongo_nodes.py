"""The store nodes for a MongoDB collection that is given by its address."""

from __future__ import annotations

import hashlib
from typing import Any

from prefect_builders.builders import grouper
from prefect_builders.dataflow.nodes.pandas.column_names import with_index_as_columns
from prefect_builders.dataflow.nodes.pandas.documents import PAGE, as_documents
from prefect_builders.dataflow.nodes.pandas.store_nodes import StoreReader, StoreWriter
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores import MongoStore
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.login import Login, are_on_this_machine
from prefect_builders.stores.secrets import Secret, reveal


class MongoCSVReader(StoreReader):
    """Read a MongoDB collection, in the order of `_id`, without failure records and orphans.

    Parameters
    ----------
    node_id : str
        The node's id.
    connection : str
        A host, a socket's path or a URI, as text, a `SecretStr`, an `EnvSecret` or a `BlockSecret`.
    db : str
        The database.
    coll : str
        The collection.
    query : dict, optional
        Read only the documents that match.
    columns : list of str, optional
        The fields to read, dotted or not. By default, all but `_id` and a builder's bookkeeping.
    tls : bool, optional
        By default, what the URI says, or else verified TLS for any server but this machine.
    """

    _keeps_id = False

    def __init__(
        self,
        node_id: str,
        connection: Secret,
        db: str,
        coll: str,
        query: Document | None = None,
        columns: list[str] | None = None,
        tls: bool | None = None,
    ) -> None:
        super().__init__(node_id, _store(connection, db, coll, "_id", tls), query, columns)
        _add_address(self.parameters, connection, db, coll)

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.MONGODB, TypeTag.INPUT)


class MongoCSVWriter(StoreWriter):
    """Write a table to a MongoDB collection. Writing it again duplicates nothing.

    Parameters
    ----------
    node_id : str
        The node's id.
    connection : str
        A host, a socket's path or a URI, as text, a `SecretStr`, an `EnvSecret` or a `BlockSecret`.
    db : str
        The database.
    coll : str
        The collection.
    key : str, optional
        The column that identifies a row, which is then written as by `StoreWriter`. Without one,
        the rows are appended, unless this very table was written before.
    tls : bool, optional
        By default, what the URI says, or else verified TLS for any server but this machine.
    """

    def __init__(
        self,
        node_id: str,
        connection: Secret,
        db: str,
        coll: str,
        key: str | None = None,
        tls: bool | None = None,
    ) -> None:
        super().__init__(node_id, _store(connection, db, coll, key or "_id", tls))
        _add_address(self.parameters, connection, db, coll)

    def execute(self) -> None:
        table = with_index_as_columns(self.dataset)
        if self.store.key != "_id" or "_id" in table.columns:
            return super().execute()
        # An `_id` that follows from the table makes a second attempt replace what the first wrote.
        digest = hashlib.blake2b(digest_size=12)
        for document in as_documents(table):
            digest.update(to_bson(document))
        prefix = digest.hexdigest()
        for page in grouper(enumerate(as_documents(table)), PAGE):
            self.store.update([{"_id": f"{prefix}-{number:010}", **row} for number, row in page])
        return None

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.MONGODB, TypeTag.OUTPUT)


def _add_address(parameters: Parameters, connection: Secret, db: str, coll: str) -> None:
    parameters.add_parameter("connection", KeyValueParameter("connection", Any, connection))
    for name, value in {"db": db, "coll": coll}.items():
        parameters.add_parameter(name, KeyValueParameter(name, str, value, is_mandatory=True))


def _store(connection: Secret, db: str, coll: str, key: str, tls: bool | None) -> MongoStore:
    """Return the store at this address. By default it uses TLS unless the server is local."""
    address = reveal(connection)
    address_arguments: dict[str, Any]
    if isinstance(address, dict):  # a block with a whole login
        given = {name: address.get(name) for name in ("uri", "host", "mongoclient_kwargs")}
        login = Login(**{name: value for name, value in given.items() if value})
        address_arguments = {"credentials": connection}
    elif not isinstance(address, str) or not address or ("@" in address and "://" not in address):
        # It is not shown, as it may hold a password in a form that would not be masked.
        raise ConfigurationError("connection must be a host, or a URI that starts with mongodb://.")
    else:
        login = Login(host=address)
        address_arguments = {"uri": connection} if "://" in address else {"host": address}
    local = are_on_this_machine(login.servers)
    if tls is None and not (local or login.sets("tls") or login.sets("ssl")):
        tls = True
    options = {} if tls is None else {"tls": tls}
    return MongoStore(db, coll, key=key, mongoclient_kwargs=options, **address_arguments)
