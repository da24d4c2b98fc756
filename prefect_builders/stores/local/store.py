"""The stores that need no server. All keep BSON in SQLite, in a file or in memory."""

from __future__ import annotations

import copy
import heapq
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError
from prefect_builders.pages import grouper
from prefect_builders.stores.base import Store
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
    key_lists,
)
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Page, from_bson, in_pages, to_bson
from prefect_builders.stores.documents.field_edits import EditOutcome, FieldEdit, FieldEditor
from prefect_builders.stores.documents.paths import MISSING, column, get_path
from prefect_builders.stores.documents.values import Document, among, order_key
from prefect_builders.stores.feed import Feed, NoFeed
from prefect_builders.stores.generations import (
    generation_name,
    generation_of_side,
    is_shared,
    split_name,
    suffixes_among,
)
from prefect_builders.stores.keep_open import is_kept_open
from prefect_builders.stores.local.bulk_reads import BulkReads
from prefect_builders.stores.local.change_log import ChangeLog
from prefect_builders.stores.local.generations import SQLiteGenerations, collection_names
from prefect_builders.stores.local.projection import projector, sort_key
from prefect_builders.stores.local.sqlite_collection import Collection, Found
from prefect_builders.stores.local.sqlite_database import SQLiteDatabase
from prefect_builders.stores.pins import Pin

FEW = 100  # Up to this many sorted documents are picked without sorting the rest.


class LocalStore(BSONStore, FieldEditor):
    """MongoDB's behaviour on a SQLite collection."""

    @property
    @abstractmethod
    def _documents(self) -> Collection: ...

    @property
    def in_memory(self) -> bool:
        return not self.shared

    def count(self, criteria: Criteria = None, hint: Order = None) -> int:
        if not criteria and not hint:
            return self._documents.size()
        return sum(1 for _ in self._find(criteria, hint))

    def query(  # type: ignore[override]
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        hint: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        check_window(skip, limit)
        project = projector(as_projection(properties))
        order = as_order(sort)
        found = self._find(criteria, hint)
        stop = skip + limit if limit else None
        docs = _sorted(found, order, stop) if order else (doc for _, doc, _ in found)
        yield from map(project, islice(docs, skip, stop))

    def remove_docs(self, criteria: Document) -> None:
        if criteria is None:
            raise StoreConfigurationError("remove_docs needs criteria; {} removes everything")
        self._remove(as_criteria(criteria), lambda doc: True)

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        return self._documents.add_index(as_fields([key])[0], bool(unique))

    def delete(self, keys: Sequence[Any]) -> None:
        wanted = set(map(order_key, keys))

        def exactly(doc: Document) -> bool:
            key = get_path(doc, self.key, MISSING)
            return key is not MISSING and order_key(key) in wanted

        for some in key_lists(keys):
            self._remove(as_criteria(among(self.key, some)), exactly)

    def replace_if(self, document: Document, condition: Document | None) -> bool:
        key, data = self.encode(document)
        criteria = None if condition is None else as_criteria(condition)
        return self._documents.replace_if(self.key, ((key,), data), criteria)

    def edit_fields(self, edits: Sequence[FieldEdit]) -> EditOutcome:
        return self._documents.edit_fields(self.key, edits, self._checked_bson)

    def pin(self) -> Pin | None:
        documents = self._documents
        return Pin(documents.address, documents.id())

    def feed(self) -> Feed | NoFeed:
        documents = self._documents
        if not documents.database.is_current():
            return NoFeed("its file has an older format, and gains a change log at the next write")
        return ChangeLog(documents.database, documents.name)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        # The key needs no unique index here: each write looks it up inside its transaction.
        try:
            super().prepare(covering, unique=unique)
        except StoreConfigurationError as error:
            self.logger.debug("%s stays without an index: %s", self.name, error)

    def prepare_date_ranges(self, field: str) -> None:
        """Index a field that holds one date. The indexes of `prepare` find only equal values."""
        self._documents.add_date_index(field)

    def prepare_as_source(self, fields: Sequence[str]) -> None:
        # Such an index refuses no document and conflicts with no other.
        if self.exists():  # or an index would make a mistyped name look real
            for field in fields:
                self.prepare([field], unique=False)

    def _find(self, criteria: Criteria, hint: Order = None) -> Iterator[Found]:
        documents = self._documents
        field = self.key
        if hint:
            field, _ = as_order(hint)[0]
            if (field,) not in documents.indexes():
                raise StoreConfigurationError(f"{self.name}: the hint {field!r} names no index")
        return documents.find(as_criteria(criteria), field)

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        # Tuples are much quicker to make and to sort than documents with only these fields.
        rows = chain.from_iterable(
            zip(*(column(page.documents, field) for field in fields), strict=True)
            for page in self.with_bson(as_criteria(criteria), None)
        )
        ordered = sort_on_disk(rows, key=lambda row: order_key(row[0]))
        for page in grouper(ordered, limits.COLUMN_ROWS):
            yield [list(values) for values in zip(*page, strict=True)]

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        if paths is None:
            return in_pages((doc, data) for _, doc, data in self._find(criteria))
        parts = map(projector(as_projection(paths)), (doc for _, doc, _ in self._find(criteria)))
        return in_pages((part, to_bson(part)) for part in parts)

    def encoded(self) -> Iterator[bytes]:
        return self._documents.encoded()

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        return self._documents.replace(fields, rows)

    def _remove(self, criteria: Document, also: Callable[[Document], bool]) -> None:
        self._documents.remove(criteria, self.key, also)


def _sorted(
    found: Iterable[Found], order: list[tuple[str, int]], stop: int | None
) -> Iterator[Document]:
    """Sort the documents. `stop`, if given, is the number of them that will be used."""
    rows = ((sort_key(doc, order), data) for _, doc, data in found)
    ordered: Iterable[tuple[Any, bytes]]
    if stop and stop <= FEW:
        ordered = heapq.nsmallest(stop, rows, key=itemgetter(0))
    else:
        ordered = sort_on_disk(rows, key=itemgetter(0), size=lambda row: len(row[1]))
    return (from_bson(data) for _, data in ordered)


class SQLiteStore(BulkReads, LocalStore):
    """A collection in a SQLite file, which many processes can use at once.

    Parameters
    ----------
    path
        The file. The first write creates it.
    collection_name
        The collection. One file holds any number.
    **kwargs
        The arguments of `Store`.
    """

    _beside: SQLiteStore | None = None  # For a sibling, the store whose connection it uses.

    def __init__(self, path: str | os.PathLike[str], collection_name: str, **kwargs: Any) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise StoreConfigurationError("SQLiteStore needs a file. For none, use MemoryStore.")
        if not isinstance(collection_name, str) or not collection_name:
            raise StoreConfigurationError(f"{collection_name!r} is not a collection name")
        # Resolved now, because a worker process may have another working directory.
        self._database = SQLiteDatabase(Path(path).expanduser().resolve())
        self.collection_name = collection_name
        super().__init__(**kwargs)

    @property
    def path(self) -> Path:
        assert self._database.path is not None
        return self._database.path

    @property
    def name(self) -> str:
        return f"{self.path.name}:{self.collection_name}"

    @property
    def identity(self) -> str:
        return f"sqlite://{self.path}#{self._live_name}"

    @property
    def _live_name(self) -> str:
        """The name of the collection, or of the one that this is a generation of."""
        return split_name(self.collection_name)[0] if self.generation else self.collection_name

    @property
    def shared(self) -> bool:
        return True

    @property
    def _documents(self) -> Collection:
        return Collection(self._database, self.collection_name)

    def connect(self, force_reset: bool = False) -> None:
        if force_reset:
            self._database.close()
        self._database.follow_path()
        self.exists()  # Refuses a file that is not ours.

    def close(self) -> None:
        # Only a connection that stays open can notice that its file is replaced.
        if is_kept_open(self._beside or self):
            self._database.rest()
        else:
            self._database.close()

    def exists(self) -> bool:
        return self._documents.exists()

    def sibling(self, suffix: str, key: str) -> SQLiteStore:
        number = generation_of_side(suffix, self.generation)
        name = generation_name(f"{self._live_name}.{suffix}", number)
        sibling = SQLiteStore(self.path, name, key=key)
        sibling.generation = number
        sibling._database = self._database
        sibling._beside = self._beside or self
        return sibling

    def side_suffixes(self) -> list[str]:
        return suffixes_among(collection_names(self._database), self.collection_name)

    def generations(self) -> SQLiteGenerations:
        return SQLiteGenerations(self._documents, self._open_generation)

    def _open_generation(self, number: int) -> SQLiteStore:
        twin = copy.copy(self)
        twin.collection_name = generation_name(self.collection_name, number)
        twin.generation = number
        twin.live = self
        if self._beside is None:
            twin._database = SQLiteDatabase(self.path)
        return twin


class MemoryStore(BulkReads, LocalStore):
    """A collection in this process's memory. Each instance has its own documents.

    A pickle or a deep copy takes a snapshot of them; a shallow copy shares them.

    Parameters
    ----------
    collection_name
        A name for messages.
    **kwargs
        The arguments of `Store`.
    """

    def __init__(self, collection_name: str = "memory_db", **kwargs: Any) -> None:
        self.collection_name = collection_name
        self._memory = Collection(SQLiteDatabase(), "memory")
        super().__init__(**kwargs)

    @property
    def name(self) -> str:
        return f"mem://{self.collection_name}"

    @property
    def _documents(self) -> Collection:
        return self._memory

    def connect(self, force_reset: bool = False) -> None:
        """There is no connection to make or reset, and the documents stay."""

    def close(self) -> None:
        """There is no connection to close, and the documents stay."""

    def sibling(self, suffix: str, key: str) -> Store:
        if self.live is None:
            return super().sibling(suffix, key)
        side = self.live.sibling(suffix, key)
        assert isinstance(side, MemoryStore)
        return side if is_shared(suffix) else side._open_generation(self.generation)

    def generations(self) -> SQLiteGenerations:
        return SQLiteGenerations(self._memory, self._open_generation)

    def _open_generation(self, number: int) -> MemoryStore:
        twin = copy.copy(self)
        twin.collection_name = generation_name(self.collection_name, number)
        twin.generation = number
        twin._memory = Collection(self._memory.database, generation_name(self._memory.name, number))
        twin.live = self
        twin._siblings = {}
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


Store._default_sibling = MemoryStore
