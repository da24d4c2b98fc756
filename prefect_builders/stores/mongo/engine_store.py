"""The part of `MongoStore` that the engine uses: bulk reads and writes, feeds and indexes."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

from prefect_builders import limits
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.documents.arguments import (
    Criteria,
    key_lists,
    projectable,
)
from prefect_builders.stores.documents.codec_options import check_round_trip
from prefect_builders.stores.documents.encoding import Encoded, Page
from prefect_builders.stores.documents.field_edits import EditOutcome, FieldEdit, FieldEditor
from prefect_builders.stores.documents.raw_fields import raw_column
from prefect_builders.stores.documents.values import Document, among
from prefect_builders.stores.feed import Feed, NoFeed
from prefect_builders.stores.mongo import field_editor, moments
from prefect_builders.stores.mongo.codec import without_zone
from prefect_builders.stores.mongo.connected_store import ConnectedStore
from prefect_builders.stores.mongo.errors import translated, unless_refused
from prefect_builders.stores.mongo.feed import open_feed
from prefect_builders.stores.mongo.indexes import Indexes, with_id
from prefect_builders.stores.mongo.pinned import PinnedCollection, binary_uuid
from prefect_builders.stores.mongo.reader import Reader
from prefect_builders.stores.mongo.writer import Writer
from prefect_builders.stores.pins import Pin, pinned_id


class EngineStore(ConnectedStore, FieldEditor):
    """The engine's methods of `Store`. Each hands its work to a `Reader`, a `Writer` or a feed."""

    @contextmanager
    def _reading(self) -> Iterator[Reader]:
        with translated(self.name):
            yield Reader(self._with_codec(self.codec), self._connected(), self.name, self.key)

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        with translated(self.name, writing=True):
            collection = self._with_codec(without_zone(self.codec))
            if uuid := pinned_id(self._pin_address):
                collection = PinnedCollection(collection, uuid)
            yield Writer(collection, self._connected(), self.name, self.key, self.fetch)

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

    def fetch_encoded(self, keys: Sequence[Any]) -> dict[Any, bytes]:
        if "." in self.key or not keys:
            return super().fetch_encoded(keys)
        with self._reading() as reader:
            return reader.fetch_encoded(keys)

    def encoded_by_id(self, ids: Sequence[Any]) -> Iterator[tuple[Any, bytes]]:
        with self._reading() as reader:
            for some in key_lists(ids):
                for batch in reader.encoded(among("_id", some), None, ahead=False):
                    yield from zip(raw_column(batch, "_id", self.codec), batch, strict=True)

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

    def edit_fields(self, edits: Sequence[FieldEdit]) -> EditOutcome:
        with self._writing() as writer:
            return field_editor.edit_fields(writer, edits)

    @property
    def _pin_address(self) -> str:
        # All generations of a store have one identity, but each has its own collection.
        return f"{self.identity} {self.collection_name}"

    def pin(self) -> Pin | None:
        with self._using() as collection:
            return Pin(self._pin_address, binary_uuid(collection))

    def feed(self) -> Feed | NoFeed:
        return open_feed(self._using, self._connected().streams)

    def delete(self, keys: Sequence[Any]) -> None:
        if keys:  # Otherwise the writer would ask for the indexes in vain.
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

    def stated_size(self) -> int | None:
        with self._using() as collection, unless_refused():
            if Indexes(collection, self._connected()).belong_to_an_application():
                return collection.estimated_document_count()
        return None

    def indexed_size(self) -> int | None:
        with self._using() as collection, unless_refused():
            if Indexes(collection, self._connected()).belong_to_an_application():
                return collection.count_documents({}, hint="_id_")
        return None

    def lacks_index(self, fields: Sequence[str]) -> bool:
        with self._using() as collection, unless_refused():
            if collection.estimated_document_count() < limits.LARGE_COLLECTION:
                return False
            indexes = Indexes(collection, self._connected())
            return indexes.would_scan(fields) and not indexes.would_scan(["_id"])
        return False

    def has_compound_index(self, fields: Sequence[str]) -> bool:
        with self._using() as collection:
            indexes = Indexes(collection, self._connected())
            return any(
                indexes.starting_with(list(index["key"])[: len(fields)], indexes.default_collation)
                for index in indexes.all
                if set(list(index["key"])[: len(fields)]) == set(fields)
            )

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
