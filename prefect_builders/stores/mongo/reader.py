"""The engine's reads on MongoDB, in large batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import bson
from pymongo import CursorType
from pymongo.collection import Collection

from prefect_builders.stores.documents.arguments import (
    as_criteria,
)
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.values import (
    Document,
    both,
    is_position,
)
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.indexes import SIMPLE, Indexes

SCAN_BATCH = 5_000
FETCH_BATCH = 1_000  # Replies of the full 16 MB are slower, as they outgrow the processor's cache.


class Reader:
    def __init__(self, collection: Collection[Document], connection: Connection) -> None:
        self.collection = collection.with_options(codec_options=CODEC)
        self.connection, self.users_codec = connection, collection.codec_options

    def pages(self, by: str, paths: list[str], criteria: Document) -> Iterator[list[Document]]:
        projection = dict.fromkeys(paths, 1)
        if not any(path.split(".")[0] == "_id" for path in paths):
            projection["_id"] = 0
        collection = self.collection
        with self.connection.session() as session:
            options: Document = {"collation": SIMPLE, "session": session}
            cursor: Any
            index = Indexes(collection).ordering(by, paths)
            lists = both(criteria, {"$or": [{path: {"$type": "array"}} for path in prefixes(by)]})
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

    def columns(
        self, fields: Sequence[str], otherwise: Iterator[list[list[Any]]]
    ) -> Iterator[list[list[Any]]]:
        collection = self.collection
        with self.connection.session() as session:
            indexes = Indexes(collection)
            name = indexes.ordering(fields[0], fields)
            if not any(i["name"] == name and list(i["key"]) == list(fields) for i in indexes.all):
                yield from otherwise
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

    def sized(self, criteria: Document, paths: list[str] | None) -> Iterator[tuple[Document, int]]:
        collection = self.collection
        with self.connection.session() as session:
            chosen = self.users_codec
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


def _pages(cursor: Any) -> Iterator[list[Document]]:
    with cursor:
        while page := cursor.to_list(SCAN_BATCH):
            yield page


def prefixes(path: str) -> list[str]:
    """The places along a path where a list makes its whole value a list."""
    parts = path.split(".")
    inner = [depth for depth in range(1, len(parts)) if not is_position(parts[depth])]
    return [*(".".join(parts[:depth]) for depth in inner), path]


def _streaming(collection: Collection[Document]) -> int:
    """Have the server prepare each batch while the last is decoded. Older routers refuse to."""
    routed = collection.database.client.is_mongos
    return CursorType.NON_TAILABLE if routed else CursorType.EXHAUST
