"""The engine's writes on MongoDB, in large batches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import bson
from pymongo import ReplaceOne, UpdateMany
from pymongo.collection import Collection
from pymongo.errors import AutoReconnect, BulkWriteError, DuplicateKeyError

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.documents.arguments import (
    as_criteria,
    key_lists,
)
from prefect_builders.stores.documents.encoding import Duplicate, Encoded, Refused, to_json
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both, order_key
from prefect_builders.stores.mongo.clustered import as_seeks
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.errors import DOCUMENT_CODES, DUPLICATE_KEY
from prefect_builders.stores.mongo.indexes import Indexes
from prefect_builders.stores.mongo.raw import Raw
from prefect_builders.stores.mongo.reader import prefixes

SHARD_KEY = re.compile(r"shard key(?: pattern)?:? ({.*?})")
IMMUTABLE_FIELD = 66
COLLATED_ID = "another document has an _id that the collection's collation holds equal"
_NOT_RETRYABLE = UpdateMany({"_id": {"$in": []}}, {"$unset": {"nothing": ""}})
"""A request that matches nothing. With it in a batch, pymongo does not send a retryable write.

For a retryable write, mongod updates the session's record after each replacement, which is a third
of its work. Repeating a replacement does no harm, so that record is not needed.
"""


class Writer:
    """One write to the store called `name`, whose key field is `key`."""

    def __init__(
        self,
        collection: Collection[Document],
        connection: Connection,
        name: str,
        key: str,
        fetch: Callable[..., Iterator[tuple[Document, bytes]]],
    ) -> None:
        self.collection = collection
        self.connection = connection
        self.name = name
        self.key = key
        self.fetch = fetch

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self.collection, self.connection)

    def _criteria(self, criteria: Document) -> Document:
        return as_criteria(criteria, self.collection.codec_options)

    def _exact_collation(self, fields: Sequence[str]) -> Document | None:
        """Return the collation under which a write finds only these very values.

        `_id` has no index but under the collection's own. There the server itself refuses to put
        "A" in place of "a".
        """
        return None if list(fields) == ["_id"] else self.indexes.exact

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        """Write the rows by their keys. With `new`, try inserting them first, which is quicker."""
        if not rows:
            return
        by_id = not (new or self.key == "_id" or self.connection.is_router)
        if by_id and self._replaced_by_id(rows):
            return
        pending = list(range(len(rows)))
        reasons: dict[int, str] = {}
        if new and self.indexes.is_unique(self.key):
            documents = [Raw(row.data) for row in rows]
            errors = self._errors(self.collection.insert_many, documents)
            pending, reasons = _split_duplicates(errors)
        again = [((rows[at].key,), rows[at].data) for at in pending]
        refused = self.replace([self.key], again) if again else {}
        reasons |= {pending[at]: reason for at, reason in refused.items()}
        if reasons:
            raise Refused(reasons)

    def _replaced_by_id(self, rows: Sequence[Encoded]) -> bool:
        """Try to replace the rows by `_id`, and return whether all were written.

        The server has a short cut for `_id`, which more than pays for looking the ids up.
        """
        found = self.fetch([row.key for row in rows], None, ["_id"])
        ids = {order_key(get_path(doc, self.key)): doc["_id"] for doc, _ in found}
        if len(ids) < len(rows) or set(map(type, ids.values())) != {bson.ObjectId}:
            return False
        requests: list[Any] = [
            ReplaceOne({"_id": ids[order_key(key)]}, Raw(data)) for key, data in rows
        ]
        if self.connection.replicates and not self.connection.decrypts:
            requests.append(_NOT_RETRYABLE)
        # Writing by key explains a refusal, and is tried again after an election.
        with suppress(BulkWriteError, AutoReconnect):
            result = self.collection.bulk_write(requests, ordered=False)
            return result.matched_count == len(rows)
        return False

    def replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        if "_id" not in fields and not self.indexes.starting_with(fields):
            self.indexes.create_exact(fields)  # Else each upsert reads the collection.
        return self._upsert(fields, rows)

    def replace_if(self, row: Encoded, condition: Document | None) -> bool:
        own = {self.key: _equal(row.key)}
        if condition is not None:
            criteria = self._criteria(both(own, condition))
            result = self.collection.replace_one(
                criteria, Raw(row.data), collation=self._exact_collation([self.key])
            )
            return bool(result.matched_count)
        # Only a unique index stops two inserts at the same moment.
        if self.key != "_id" and not self.indexes.is_unique(self.key):
            self.prepare([])
            if not self.indexes.is_unique(self.key):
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

    def _upsert(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        collation = self._exact_collation(fields)
        write = self.collection.bulk_write
        requests: list[ReplaceOne[Raw]] = [
            ReplaceOne(
                dict(zip(fields, map(_equal, values), strict=True)),
                Raw(data),
                upsert=True,
                collation=collation,
            )
            for values, data in rows
        ]
        # Of two processes that insert one key at once, the loser succeeds at its second try.
        errors = self._errors(write, requests)
        duplicates, reasons = _split_duplicates(errors)
        if list(fields) == ["_id"]:
            # The match was an `_id` that is equal only under the collation, as "a" is to "A".
            alike = [error["index"] for error in errors if error["code"] == IMMUTABLE_FIELD]
            reasons |= dict.fromkeys(alike, Duplicate.of(["_id"], COLLATED_ID))
        errors = self._errors(write, [requests[at] for at in duplicates])
        return reasons | {duplicates[error["index"]]: reason_of(error) for error in errors}

    def _errors(self, write: Callable[..., Any], requests: list[Any]) -> list[Document]:
        """Write, and give the errors that concern single documents."""
        try:
            if requests:
                write(requests, ordered=False)
        except BulkWriteError as failure:
            return document_errors(failure)
        return []

    def delete(self, keys: Sequence[Any]) -> None:
        # A plain query also finds lists that hold a key, and takes a missing field for null.
        no_lists = {path: {"$not": {"$type": "array"}} for path in prefixes(self.key)}
        collation = self._exact_collation([self.key])
        if self.indexes.exact and not collation:  # Deleting "A" would then delete "a".
            keys = [doc["_id"] for doc, _ in self.fetch(keys, None, ["_id"])]
        for some in key_lists(keys):
            plain = among(self.key, [key for key in some if not isinstance(key, list)])
            criteria = both(plain, no_lists, {self.key: {"$exists": True}})
            for part in as_seeks(self._criteria(criteria), self.collection, self.connection):
                self.collection.delete_many(part, collation=collation)
            if lists := [key for key in some if isinstance(key, list)]:
                whole = {"$expr": {"$in": [f"${self.key}", {"$literal": lists}]}}
                self.collection.delete_many(self._criteria(whole), collation=collation)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        fields = list(dict.fromkeys(covering))
        indexes = self.indexes
        if unique and not (self._make_key_unique() or indexes.starting_with([self.key])):
            indexes.create_exact([self.key])
        if fields and fields != ["_id"] and not indexes.listing_all_documents(fields):
            indexes.create_exact(fields)
        if indexes.exact:
            for field in dict.fromkeys([self.key, *fields[:1]] if unique else fields[:1]):
                indexes.ensure_for_queries(field)

    def _make_key_unique(self) -> bool:
        unique = self.key == "_id" or self.indexes.is_unique(self.key)
        return unique or self.indexes.create_unique(self.key)

    def check_sharding(self) -> None:
        """Refuse a collection that is sharded on another field than its key.

        Few logins may read the shard key, so a wrong one is found by its effects.
        """
        if not self.connection.is_router:
            return
        if self.key == "_id" and not self.indexes.exact:
            plan = self.indexes.plan(hint="_id_", projection={"_id": 1})
            if {"SHARDING_FILTER", "FETCH"} <= {stage["stage"] for stage in plan}:
                self._refuse_sharding("another field")  # The index did not hold the shard key.
        # The server allows a unique index only if it starts with the shard key.
        if not self._make_key_unique() and (found := SHARD_KEY.search(self.indexes.refusal)):
            self._refuse_sharding(found[1])

    def _refuse_sharding(self, shard_key: str) -> None:
        raise StoreConfigurationError(
            f"{self.name} is sharded on {shard_key}, so MongoDB cannot keep its key {self.key!r} "
            f'unique. Shard it on {{"{self.key}": "hashed"}} or {{"{self.key}": 1}}.'
        )


def _equal(value: Any) -> Any:
    """Return the condition for a key.

    It is not read as an operator, nor matches a missing field.
    """
    if type(value) in (int, str):
        return value
    return {"$type": "null"} if value is None else {"$eq": value}


def document_errors(failure: BulkWriteError) -> list[Document]:
    """Return a batch's errors if all concern single documents. Otherwise raise the failure."""
    errors: list[Document] = failure.details["writeErrors"]
    documents_at_fault = all(error["code"] in DOCUMENT_CODES for error in errors)
    if failure.details["writeConcernErrors"] or not documents_at_fault:
        raise failure
    return errors


def _split_duplicates(errors: list[Document]) -> tuple[list[int], dict[int, str]]:
    """Return the positions refused for a duplicate key, and the reasons for the others."""
    duplicates = [error["index"] for error in errors if error["code"] == DUPLICATE_KEY]
    return duplicates, {e["index"]: reason_of(e) for e in errors if e["code"] != DUPLICATE_KEY}


def reason_of(error: Document) -> str:
    if error["code"] == DUPLICATE_KEY and "keyPattern" in error:
        return Duplicate.of(list(error["keyPattern"]), str(error["errmsg"])[:1000])
    details = error.get("errInfo", {}).get("details")
    return (f"{error['errmsg']}: {to_json(details)}" if details else str(error["errmsg"]))[:1000]
