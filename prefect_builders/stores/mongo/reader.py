"""The engine's reads on MongoDB, in large batches.

Criteria are always judged under the collection's own collation, as in `query`. Order is exact.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import bson
from bson.binary import UuidRepresentation
from bson.errors import InvalidBSON
from pymongo import CursorType
from pymongo.client_session import ClientSession
from pymongo.collection import Collection

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.pages import by_size, grouper
from prefect_builders.stores.documents import raw_fields
from prefect_builders.stores.documents.arguments import as_criteria, key_lists
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Page, Unreadable, in_pages
from prefect_builders.stores.documents.paths import column, get_path, is_position
from prefect_builders.stores.documents.values import Document, among, both, equality_keys, order_key
from prefect_builders.stores.mongo.clustered import as_seeks
from prefect_builders.stores.mongo.codec import without_zone
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.errors import UNICODE_REMEDY, unless_refused
from prefect_builders.stores.mongo.indexes import Indexes
from prefect_builders.stores.mongo.raw import Raw

LENIENT = CODEC.with_options(
    unicode_decode_error_handler="replace", uuid_representation=UuidRepresentation.UNSPECIFIED
)


class Reader:
    """One read of the store called `name`, whose key field is `key`."""

    def __init__(
        self, collection: Collection[Document], connection: Connection, name: str, key: str
    ) -> None:
        self.connection = connection
        self.name = name
        self.key = key
        self.codec = collection.codec_options
        handler = self.codec.unicode_decode_error_handler
        # A scan passes over bad text. The document is refused when it is fetched.
        in_scans = "replace" if handler == "strict" else handler
        scan_codec = without_zone(self.codec).with_options(unicode_decode_error_handler=in_scans)
        self._raw_codec: Any = scan_codec.with_options(document_class=Raw)
        self.collection = collection.with_options(codec_options=scan_codec)

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self.collection, self.connection)

    def pages(
        self, by: str, paths: list[str], criteria: Document, few: bool
    ) -> Iterator[list[Document]]:
        """Yield `paths` of the matching documents, in order of the exact, whole value of `by`."""
        projection = dict.fromkeys(paths, 1)
        if not any(path.split(".")[0] == "_id" for path in paths):
            projection["_id"] = 0
        with self.connection.session() as session:
            for page in self._in_order(by, projection, criteria, session, few):
                if by == self.key:
                    self._check_keys(column(page, by))
                yield page

    def _in_order(
        self, by: str, projection: Document, criteria: Document, session: ClientSession, few: bool
    ) -> Iterator[list[Document]]:
        """Have the server sort the documents if it can, and otherwise sort them here on disk."""
        first = None
        paths = [path for path, shown in projection.items() if shown]
        options = None if few else self._server_sort(by, paths, criteria)
        if options:
            pages = self._find(criteria, projection, session, **options)
            with unless_refused():  # Such as a large sort on a server that may not use its disk.
                first = next(pages, [])
        if first is None:
            parts = as_seeks(criteria, self.collection, self.connection)
            found = chain.from_iterable(self._find(part, projection, session) for part in parts)
            docs = sort_on_disk(
                chain.from_iterable(found), lambda doc: order_key(get_path(doc, by))
            )
            yield from grouper(docs, limits.SCAN_BATCH)
        elif first:
            yield first
            yield from pages

    def _find(
        self,
        criteria: Document,
        projection: Document | None,
        session: ClientSession,
        **options: Any,
    ) -> Iterator[list[Document]]:
        options |= {
            "batch_size": limits.SCAN_BATCH,
            "cursor_type": self._cursor_type(ahead=True),
            "session": session,
        }
        # Not raw batches: pymongo takes longer to cut those up than to decode small rows.
        with self.collection.find(criteria, projection, **options) as cursor:
            while page := cursor.to_list(limits.SCAN_BATCH):
                yield page

    def _cursor_type(self, ahead: bool) -> int:
        """Choose a cursor. With `ahead`, the server prepares a batch while the last is decoded.

        Older routers refuse that, and so does a client that decrypts.
        """
        sends_ahead = ahead and not (self.connection.is_router or self.connection.decrypts)
        return CursorType.EXHAUST if sends_ahead else CursorType.NON_TAILABLE

    def index_columns(self, fields: list[str]) -> Iterator[list[list[Any]]]:
        """Yield the entries of an index on just these fields as columns, if the server can.

        It takes half the time of `pages`, which counts on a standalone server, where every run
        scans. Hosted imitations of MongoDB and the strict Stable API have no `returnKey`.
        """
        api = self.connection.client.options.pool_options.server_api
        if self.connection.replicates or (api and api.strict) or self.indexes.exact:
            return
        options = self._server_sort(fields[0], fields, {})
        named = {index["name"]: list(index["key"]) for index in self.indexes.all}
        if not options or named.get(options["hint"]) != fields:
            return
        with self.connection.session() as session:
            pages = self._find({}, None, session, return_key=True, **options)
            first = []
            with unless_refused():
                first = list(islice(pages, 1))
            for page in chain(first, pages):
                # Slicing one flat list is quicker than a loop over the rows for each field.
                values = list(chain.from_iterable(map(dict.values, page)))
                columns = [values[at :: len(fields)] for at in range(len(fields))]
                if fields[0] == self.key:
                    self._check_keys(columns[0])
                yield columns

    def encoded_by_key(
        self, criteria: Document, paths: list[str] | None
    ) -> Iterator[tuple[list[Any], list[bytes]]]:
        """Do `Store.encoded_by_key`. Nothing is yielded unless an index gives the order."""
        if self.connection.decrypts or "." in self.key or not self.indexes.ordering(self.key, []):
            return
        options = self._server_sort(self.key, [], criteria)
        if not options:
            return
        options |= {"batch_size": limits.FETCH_BATCH, "cursor_type": self._cursor_type(ahead=True)}
        projection = paths and dict.fromkeys(paths, 1)
        with (
            self.connection.session() as session,
            self.collection.find_raw_batches(
                criteria, projection, session=session, **options
            ) as cursor,
        ):
            batches: Any = cursor
            first = []
            with unless_refused():
                first = list(islice(batches, 1))
            if not first:
                return
            for batch in chain(first, batches):
                documents = raw_fields.split(batch)
                keys = raw_fields.raw_column(documents, self.key, self.collection.codec_options)
                self._check_keys(keys)
                yield keys, documents

    def _server_sort(self, by: str, paths: list[str], criteria: Document) -> Document | None:
        """Return the options of a `find` in our order, or None if the server's would differ."""
        if self.codec.uuid_representation != UuidRepresentation.STANDARD:
            return None  # The server would sort UUIDs by the bytes as they are stored.
        collation = self.indexes.exact
        if any(map(is_position, by.split(".")[1:])) or (collation and criteria):
            return None
        index = self.indexes.ordering(by, paths)
        # The server sorts a list by its least item. A view's collation cannot be overridden.
        lists = {"$or": [{path: {"$type": "array"}} for path in prefixes(by)]}
        if not index and (collation or self.collection.find_one(both(criteria, lists), ["_id"])):
            return None
        return {"sort": [(by, 1)], "hint": None if criteria else index, "collation": collation}

    def _check_keys(self, keys: list[Any]) -> None:
        """Refuse a key whose bad bytes were replaced, or its document would seem to be deleted."""
        for key in [key for key in keys if type(key) is str and "\ufffd" in key]:
            if self.collection.find_one({self.key: key}, [self.key]) is None:
                raise InvalidDocument(
                    f"{self.name}: the key {key!r} is not valid UTF-8. Repair that document's "
                    f"{self.key}, or leave it out with query=."
                )

    def with_bson(
        self, criteria: Document, paths: list[str] | None, ahead: bool = False
    ) -> Iterator[Page]:
        """Yield the matching documents. Afterwards, raise `Unreadable` if any was not decodable."""
        unreadable: list[tuple[Document, str]] = []
        for batch in self.encoded(criteria, paths, ahead):
            for encoded in by_size(batch, limits.DECODED_PAGE_BYTES):
                try:
                    yield Page(bson.decode_all(b"".join(encoded), self.codec), encoded)
                except InvalidBSON:
                    yield from in_pages(self._readable(encoded, unreadable))
        if unreadable:
            raise Unreadable(unreadable)

    def _readable(
        self, encoded: list[bytes], unreadable: list[tuple[Document, str]]
    ) -> Iterator[tuple[Document, bytes]]:
        for data in encoded:
            try:
                yield bson.decode(data, self.codec), data
            except InvalidBSON as error:
                unreadable.append(self._describe(data, error))

    def encoded(
        self, criteria: Document, paths: list[str] | None, ahead: bool
    ) -> Iterator[list[bytes]]:
        """Yield the BSON of the matching documents, one reply of the server's at a time."""
        for part in as_seeks(as_criteria(criteria, self.codec), self.collection, self.connection):
            yield from self._replies(part, paths, ahead)

    def fetch_encoded(self, keys: Sequence[Any]) -> dict[Any, bytes]:
        """Do `Store.fetch_encoded` for a key that is a top-level field. Only that is decoded."""
        found: dict[Any, bytes] = {}
        for some in key_lists(keys):
            for batch in self.encoded(among(self.key, some), None, ahead=False):
                held = raw_fields.raw_column(batch, self.key, self.collection.codec_options)
                found.update(zip(equality_keys(held), batch, strict=True))
        return found

    def _replies(
        self, criteria: Document, paths: list[str] | None, ahead: bool
    ) -> Iterator[list[bytes]]:
        raw: Any = self.collection.with_options(codec_options=self._raw_codec)
        projection = paths and dict.fromkeys(paths, 1)
        taken = 0
        options = {"batch_size": limits.FETCH_BATCH, "cursor_type": self._cursor_type(ahead)}
        with (
            self.connection.session() as session,
            raw.find(criteria, projection, session=session, **options) as cursor,
        ):
            for first in cursor:
                # Take the rest of the reply that has arrived, without asking for another.
                waiting = cursor.retrieved - taken - 1
                taken = cursor.retrieved
                batch = [first]
                if waiting:
                    batch += cursor.to_list(waiting)
                yield list(map(bytes, map(attrgetter("raw"), batch)))

    def _describe(self, data: bytes, error: InvalidBSON) -> tuple[Document, str]:
        """Return as much of an undecodable document as can be read, and a message about it."""
        try:
            doc = bson.decode(data, self.collection.codec_options)
        except InvalidBSON:
            doc = bson.decode(data, LENIENT)
        which = f"{self.name}: the document with {self.key} {get_path(doc, self.key)!r}"
        if "codec can't decode" in str(error):
            return doc, f"{which} holds text that is not valid UTF-8. {UNICODE_REMEDY}"
        return doc, f"{which} cannot be decoded: {error}"

    def may_hold(self, field: str) -> bool:
        """Return whether the field has an index, or is in the first or the last document."""
        top = field.split(".")[0]
        if any(field in index["key"] for index in self.indexes.all):
            return True
        with unless_refused():  # A view has no natural order to look at.
            ends = (
                self.collection.find_one({}, [top], sort=[("$natural", way)]) for way in (1, -1)
            )
            return any(doc and top in doc for doc in ends)
        return True


def prefixes(path: str) -> list[str]:
    """Return the places along a path where a list makes its whole value a list."""
    parts = path.split(".")
    inner = [depth for depth in range(1, len(parts)) if not is_position(parts[depth])]
    return [*(".".join(parts[:depth]) for depth in inner), path]
