"""The engine's reads and writes on MongoDB, in large batches."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import bson
from bson.raw_bson import RawBSONDocument
from pymongo import CursorType, ReplaceOne
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError, OperationFailure

from prefect_builders.errors import StoreUnavailable
from prefect_builders.stores.documents.arguments import (
    Criteria,
    as_criteria,
    key_lists,
    projectable,
)
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.encoding import Encoded, Refused, to_json
from prefect_builders.stores.documents.values import (
    Document,
    among,
    both,
    get_path,
    is_position,
    order_key,
)
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.errors import DUPLICATE_KEY, TRANSIENT_CODES, translated
from prefect_builders.stores.mongo.indexes import SIMPLE, Indexes
from prefect_builders.stores.writing import BSONStore, Row

SCAN_BATCH = 5_000
FETCH_BATCH = 1_000  # Replies of the full 16 MB are slower, as they outgrow the processor's cache.


class Raw(RawBSONDocument):
    __slots__ = ()

    def __bool__(self) -> bool:
        # pymongo asks this of each replacement, and the inherited answer decodes the document.
        return True


class MongoBulk(BSONStore):
    """The fast paths of `MongoStore`."""

    @abstractmethod
    def _connected(self) -> Connection: ...

    @property
    @abstractmethod
    def _collection(self) -> Collection[Document]: ...

    @contextmanager
    def _using(self) -> Iterator[Collection[Document]]:
        """The collection with our own codec, whatever the client's, and with errors translated."""
        with translated(self.name):
            yield self._collection.with_options(codec_options=CODEC)

    def exists(self) -> bool:
        with self._using() as collection:
            names = collection.database.list_collection_names(
                filter={"name": collection.name}, authorizedCollections=True
            )
        return bool(names)

    def scan(self, by: str, fields: Sequence[str], criteria: Criteria = None) -> Iterator[Document]:
        if any(map(is_position, by.split(".")[1:])):  # The server cannot sort on these as we do.
            return super().scan(by, fields, criteria)
        pages = self._scan_pages(by, projectable([by, *fields]), as_criteria(criteria))
        return chain.from_iterable(pages)

    def _scan_pages(
        self, by: str, paths: list[str], criteria: Document
    ) -> Iterator[list[Document]]:
        projection = dict.fromkeys(paths, 1)
        if not any(path.split(".")[0] == "_id" for path in paths):
            projection["_id"] = 0
        with self._using() as collection, self._connected().session() as session:
            options: Document = {"collation": SIMPLE, "session": session}
            cursor: Any
            index = Indexes(collection).ordering(by, paths)
            lists = both(criteria, {"$or": [{path: {"$type": "array"}} for path in _prefixes(by)]})
            if index or collection.find_one(lists, ["_id"], collation=SIMPLE) is None:
                cursor = collection.find(
                    criteria,
                    projection,
                    sort=[(by, 1)],
                    hint=None if criteria else index,
                    batch_size=SCAN_BATCH,
                    allow_disk_use=True,
                    cursor_type=_streaming(collection),
                    **options,
                )
            else:
                # A sort takes a list by its least item. Inside a document, it is compared whole.
                pipeline: list[Document] = [
                    {"$match": criteria},
                    {"$project": projection},
                    {"$addFields": {"_sorted_by": {"value": {"$ifNull": [f"${by}", None]}}}},
                    {"$sort": {"_sorted_by": 1}},
                    {"$project": {"_sorted_by": 0}},
                ]
                cursor = collection.aggregate(
                    pipeline, allowDiskUse=True, batchSize=SCAN_BATCH, **options
                )
            # Not raw batches: pymongo takes longer to cut those up than to decode small rows.
            yield from _pages(cursor)

    def columns(self, fields: Sequence[str]) -> Iterator[list[list[Any]]]:
        with self._using() as collection, self._connected().session() as session:
            indexes = Indexes(collection)
            name = indexes.ordering(fields[0], fields)
            if not any(i["name"] == name and list(i["key"]) == list(fields) for i in indexes.all):
                yield from super().columns(fields)
                return
            # The index's own entries, which spares the server building nested documents.
            options: Document = {"hint": name, "return_key": True, "batch_size": SCAN_BATCH}
            options["cursor_type"] = _streaming(collection)
            cursor = collection.find(
                sort=[(fields[0], 1)], collation=SIMPLE, session=session, **options
            )
            for page in _pages(cursor):
                values = list(chain.from_iterable(map(dict.values, page)))
                yield [values[at :: len(fields)] for at in range(len(fields))]

    def _sized(self, criteria: Document, paths: list[str] | None) -> Iterator[tuple[Document, int]]:
        with self._using() as collection, self._connected().session() as session:
            chosen = self._collection.codec_options
            codec = CODEC.with_options(tz_aware=chosen.tz_aware, tzinfo=chosen.tzinfo)
            with collection.find_raw_batches(
                as_criteria(criteria),
                paths and dict.fromkeys(paths, 1),
                collation=SIMPLE,
                batch_size=FETCH_BATCH,
                session=session,
            ) as cursor:
                batch: Any
                for batch in cursor:
                    # One at a time, because 16 MB of BSON takes ten times that as Python objects.
                    start = 0
                    while start < len(batch):
                        size = int.from_bytes(batch[start : start + 4], "little")
                        yield bson.decode(batch[start : start + size], codec), size
                        start += size

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        if not rows:
            return
        with self._using() as collection:
            if not new and self.key != "_id" and self._replaced_by_id(collection, rows):
                return
            indexes = Indexes(collection)
            pending = list(range(len(rows)))
            reasons: dict[int, str] = {}
            if new and indexes.is_unique(self.key):
                documents = [Raw(row.data) for row in rows]
                errors = self._errors(collection.insert_many, documents)
                pending, reasons = _split_duplicates(errors)
            again = [((rows[at].key,), rows[at].data) for at in pending]
            refused = self._upsert(indexes, [self.key], again)
        if reasons := reasons | {pending[at]: reason for at, reason in refused.items()}:
            raise Refused(reasons)

    def _replaced_by_id(self, collection: Collection[Document], rows: Sequence[Encoded]) -> bool:
        """Try the server's short cut for `_id`, which more than pays for looking those up."""
        found = self.fetch([row.key for row in rows], None, ["_id"])
        ids = {order_key(get_path(doc, self.key)): doc["_id"] for doc, _ in found}
        if len(ids) < len(rows) or set(map(type, ids.values())) != {bson.ObjectId}:
            return False
        requests: list[Any] = [
            ReplaceOne({"_id": ids[order_key(key)]}, Raw(data)) for key, data in rows
        ]
        with suppress(BulkWriteError):  # Writing by key meets it again, and explains it.
            result = collection.bulk_write(requests, ordered=False)
            return result.acknowledged and result.matched_count == len(rows)
        return False

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        with self._using() as collection:
            indexes = Indexes(collection)
            if "_id" not in fields and not indexes.starting_with(fields):
                indexes.create(fields, collation=SIMPLE)  # Else each upsert reads the collection.
            return self._upsert(indexes, fields, rows)

    def _upsert(
        self, indexes: Indexes, fields: Sequence[str], rows: Sequence[Row]
    ) -> dict[int, str]:
        collation, write = indexes.collation, indexes.collection.bulk_write
        requests: list[ReplaceOne[Raw]] = [
            ReplaceOne(
                dict(zip(fields, map(_equal, values), strict=True)), Raw(data), True, collation
            )
            for values, data in rows
        ]
        # Of two processes that insert one key at once, the loser succeeds at its second try.
        lost, reasons = _split_duplicates(self._errors(write, requests))
        errors = self._errors(write, [requests[at] for at in lost])
        return reasons | {lost[error["index"]]: _reason(error) for error in errors}

    def _errors(self, write: Callable[..., Any], requests: list[Any]) -> list[Document]:
        """Write, and give the errors that concern single documents."""
        try:
            if requests:
                write(requests, ordered=False)
        except BulkWriteError as failure:
            errors: list[Document] = failure.details["writeErrors"]
            transient = [error for error in errors if error["code"] in TRANSIENT_CODES]
            if faults := transient + failure.details["writeConcernErrors"]:
                message = f"{self.name}: MongoDB did not confirm a write: {faults[0]['errmsg']}"
                raise StoreUnavailable(message) from None
            return errors
        return []

    def delete(self, keys: Sequence[Any]) -> None:
        # A plain query also finds lists that hold a key, and takes a missing field for null.
        no_lists = {path: {"$not": {"$type": "array"}} for path in _prefixes(self.key)}
        with self._using() as collection:
            for some in key_lists(keys):
                plain = among(self.key, [key for key in some if not isinstance(key, list)])
                criteria = both(plain, no_lists, {self.key: {"$exists": True}})
                collection.delete_many(as_criteria(criteria), collation=SIMPLE)
                if lists := [key for key in some if isinstance(key, list)]:
                    whole = {"$expr": {"$in": [f"${self.key}", {"$literal": lists}]}}
                    collection.delete_many(as_criteria(whole), collation=SIMPLE)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        fields = list(dict.fromkeys(covering))
        with self._using() as collection:
            indexes = Indexes(collection)
            if unique and not indexes.is_unique(self.key):
                # Sparse, so that documents without the key do not count as duplicates.
                made = indexes.create([self.key], unique=True, sparse=True, collation=SIMPLE)
                if not made and not indexes.starting_with([self.key]):
                    indexes.create([self.key], collation=SIMPLE)
            if fields and not indexes.complete(fields):
                indexes.create(fields, collation=SIMPLE)

    def may_hold(self, field: str) -> bool:
        top = field.split(".")[0]
        with self._using() as collection:
            if any(field in index["key"] for index in Indexes(collection).all):
                return True
            try:
                ends = [collection.find_one({}, [top], sort=[("$natural", way)]) for way in (1, -1)]
            except OperationFailure:  # A view has no natural order to look at.
                return True
        return any(doc and top in doc for doc in ends)


def _pages(cursor: Any) -> Iterator[list[Document]]:
    with cursor:
        while page := cursor.to_list(SCAN_BATCH):
            yield page


def _prefixes(path: str) -> list[str]:
    """The places along a path where a list makes its whole value a list."""
    parts = path.split(".")
    inner = [depth for depth in range(1, len(parts)) if not is_position(parts[depth])]
    return [*(".".join(parts[:depth]) for depth in inner), path]


def _streaming(collection: Collection[Document]) -> int:
    """Have the server prepare each batch while the last is decoded. Older routers refuse to."""
    routed = collection.database.client.is_mongos
    return CursorType.NON_TAILABLE if routed else CursorType.EXHAUST


def _equal(value: Any) -> Any:
    """The condition for a key, which must not be read as an operator or match a missing field."""
    if type(value) in (int, str):
        return value
    return {"$type": "null"} if value is None else {"$eq": value}


def _split_duplicates(errors: list[Document]) -> tuple[list[int], dict[int, str]]:
    """The positions refused for a duplicate key, and the reasons for the others."""
    duplicates = [error["index"] for error in errors if error["code"] == DUPLICATE_KEY]
    return duplicates, {e["index"]: _reason(e) for e in errors if e["code"] != DUPLICATE_KEY}


def _reason(error: Document) -> str:
    details = error.get("errInfo", {}).get("details")
    return (f"{error['errmsg']}: {to_json(details)}" if details else str(error["errmsg"]))[:1000]
