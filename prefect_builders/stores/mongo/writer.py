"""The engine's writes on MongoDB, in large batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import bson
from bson.raw_bson import RawBSONDocument
from pymongo import ReplaceOne
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError, DuplicateKeyError

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.bulk import BulkAccess
from prefect_builders.stores.documents.arguments import (
    as_criteria,
    key_lists,
)
from prefect_builders.stores.documents.encoding import Encoded, Refused, to_json
from prefect_builders.stores.documents.values import (
    Document,
    among,
    both,
    get_path,
    order_key,
)
from prefect_builders.stores.mongo.errors import DUPLICATE_KEY, TRANSIENT_CODES
from prefect_builders.stores.mongo.indexes import SIMPLE, Indexes
from prefect_builders.stores.mongo.reader import prefixes


class Raw(RawBSONDocument):
    __slots__ = ()

    def __bool__(self) -> bool:
        # pymongo asks this of each replacement, and the inherited answer decodes the document.
        return True


class Writer:
    def __init__(self, collection: Collection[Document], name: str, store: BulkAccess) -> None:
        self.collection, self.name, self.key, self.fetch = collection, name, store.key, store.fetch

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        if not rows:
            return
        collection = self.collection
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

    def replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        collection = self.collection
        indexes = Indexes(collection)
        if "_id" not in fields and not indexes.starting_with(fields):
            indexes.create(fields, collation=SIMPLE)  # Else each upsert reads the collection.
        return self._upsert(indexes, fields, rows)

    def replace_if(self, row: Encoded, condition: Document | None) -> bool:
        own = {self.key: _equal(row.key)}
        if condition is not None:
            criteria = as_criteria(both(own, condition))
            result = self.collection.replace_one(criteria, Raw(row.data), collation=SIMPLE)
            return bool(result.matched_count)
        # Only a unique index stops two inserts at the same moment.
        if self.key != "_id" and not Indexes(self.collection).is_unique(self.key):
            self.prepare([])
            if not Indexes(self.collection).is_unique(self.key):
                raise StoreConfigurationError(
                    f"{self.name}: {self.key!r} needs a unique index, which could not be made. "
                    "Remove duplicate keys, or use a login that may create indexes."
                )
        try:
            self.collection.insert_one(Raw(row.data))
        except DuplicateKeyError as error:
            if set((error.details or {}).get("keyPattern", own)) - {self.key, "_id"}:
                raise
            return False
        return True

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
        no_lists = {path: {"$not": {"$type": "array"}} for path in prefixes(self.key)}
        collection = self.collection
        for some in key_lists(keys):
            plain = among(self.key, [key for key in some if not isinstance(key, list)])
            criteria = both(plain, no_lists, {self.key: {"$exists": True}})
            collection.delete_many(as_criteria(criteria), collation=SIMPLE)
            if lists := [key for key in some if isinstance(key, list)]:
                whole = {"$expr": {"$in": [f"${self.key}", {"$literal": lists}]}}
                collection.delete_many(as_criteria(whole), collation=SIMPLE)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        fields = list(dict.fromkeys(covering))
        collection = self.collection
        indexes = Indexes(collection)
        if unique and not indexes.is_unique(self.key):
            # Sparse, so that documents without the key do not count as duplicates.
            made = indexes.create([self.key], unique=True, sparse=True, collation=SIMPLE)
            if not made and not indexes.starting_with([self.key]):
                indexes.create([self.key], collation=SIMPLE)
        if fields and not indexes.complete(fields):
            indexes.create(fields, collation=SIMPLE)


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
