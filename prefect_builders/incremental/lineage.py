"""How a template's target documents derive from its source documents.

The planner and the workers know only this interface, so a new kind of template is a new
`Lineage`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import dropwhile
from typing import Any, NamedTuple

from prefect_builders.engine.report import Failure
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.source import Source, date_of, getter
from prefect_builders.incremental.streams import same_key, with_twins
from prefect_builders.stores.documents.encoding import Encoded, Refused, to_bson
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.maggma.adapter import as_store

BUNDLE_DOCUMENTS = 5_000
BUNDLE_BYTES = 32 * 2**20
DUPLICATED = "duplicated"
"""The tag given to a key that the target has more than once."""

# Plain tuples, because millions of them are made and pickled.
Expected = tuple[Any, Revision, Any]
"""A key that the target should have, its revision, and a hint that lets `read` find its item."""
Built = tuple[Any, Any, str]
"""A key that the target has, with its stored revision and tag."""
Item = tuple[Any, Revision, Any, str]
"""A key, its revision, what `process_item` takes, and why it cannot be built, if so."""


class Result(NamedTuple):
    """What to write for one key."""

    position: int
    key: Any
    new: bool
    rows: Sequence[Encoded]
    documents: Sequence[Document] = ()
    """The rows as dicts, if the builder or its store writes them in a way of its own."""
    record: bool = False
    """Whether the row is bookkeeping, such as a failure record, and not a result."""
    failure: Failure | None = None
    retryable: bool = False


class Lineage(ABC):
    """The relation between a target and its sources."""

    outputs_can_collide = False
    revisions_last = True
    """Whether the same data has the same revision after the builder is renamed."""
    owner = ""
    """Whose documents these are, once that is known."""

    def __init__(self, sources: Sequence[Source], target: Any) -> None:
        self.sources = sources
        self.target = as_store(target)
        self.records = self.target
        """Where failure records go."""
        self._key_of = getter(target.key)

    @abstractmethod
    def expected(self) -> Iterator[Expected]:
        """What a clean build would make, in key order."""

    @abstractmethod
    def selected(self, query: Document) -> Iterator[Any]:
        """The keys that derive from source documents matching `query`, in order."""

    @abstractmethod
    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[Item]:
        """The items for these keys and hints, in any order. Those that have vanished are absent."""

    @abstractmethod
    def leftovers(self, keys: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Of keys that were not expected: the orphans, and those that others have superseded."""

    def weight(self, hint: Any) -> int:
        """How many source documents the item has."""
        return 1

    def doubts(self) -> Iterator[str]:
        """What looks like a mistake in the builder, but may be meant."""
        return iter(())

    def built(self) -> Iterator[Built]:
        """What the target holds, in key order."""
        pages = self.target.columns([self.target.key, marks.REVISION, marks.TAG])
        rows = (
            zip(keys, revs, [tag or "" for tag in tags], strict=True) for keys, revs, tags in pages
        )
        keyed = (dropwhile(lambda row: row[0] is None, page) for page in rows)  # they come first
        return with_twins(keyed, lambda twins: [(twins[0][0], None, DUPLICATED)])

    def tags(self, keys: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        """The tag of each of these keys that the target has."""
        found = self.target.fetch(keys, None, [self.target.key, marks.TAG])
        return ((self._key_of(document), marks.tag_of(document)) for document, _ in found)

    def has_tag(self, pattern: str) -> bool:
        query = {marks.TAG: {"$regex": pattern}}
        stores = [self.target] if self.records is self.target else [self.target, self.records]
        return any(store.query_one(query, [marks.TAG]) for store in stores)

    def built_by_maggma(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None, bool]]:
        """For those documents that maggma built: key, `last_updated`, and whether it failed."""
        fields = [self.target.key, self.target.last_updated_field, "_bt", "state", "error"]
        for doc, _ in self.target.fetch(keys, None, fields):
            if "_bt" in doc:
                yield self._key_of(doc), date_of(self.target, doc), marks.is_failure(doc)

    def source_dates(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None]]:
        """For each key, the `last_updated` that proves maggma's document current, if one can."""
        return iter(())

    def prepare(self) -> None:
        """Make the indexes that writing and planning need."""
        self.target.prepare([self.target.key, marks.REVISION, marks.TAG])

    def prepare_sources(self) -> None:
        """Make the indexes that `read` needs."""
        for store in (source.store for source in self.sources):
            if store.exists():  # or an index would make a mistyped name look real
                store.prepare([store.key], unique=False)

    def outputs(self, key: Any, processed: Any, mark: Document) -> list[Document]:
        """The documents to write for what `process_item` returned."""
        if processed is None:
            return []
        if not (isinstance(processed, dict) and same_key(self._key_of(processed), key)):
            raise InvalidDocument(
                f"process_item must return a dict with the item's own {self.target.key}. "
                "For other keys, or several documents, use FlatMapBuilder."
            )
        return [{**processed, marks.FIELD: mark}]

    def is_record(self, document: Document) -> bool:
        """Whether an output is only bookkeeping, for `records`."""
        return False

    def record_row(self, key: Any, record: Document) -> Encoded:
        """A record is ours and not the user's, so the target's validator has no say in it."""
        return Encoded(key, to_bson(record))

    def write(self, results: Sequence[Result], put: Callable[[Sequence[Result]], None]) -> None:
        """Store a batch. `put` writes results to the target, as the builder wants it done."""
        if outputs := [result for result in results if result.rows and not result.record]:
            put(outputs)
        if records := [row for result in results if result.record for row in result.rows]:
            with suppress(Refused):  # the item then stays stale, and is in the report all the same
                self.records.put(records)
        if dropped := [result.key for result in results if not (result.rows or result.new)]:
            self.delete(dropped)

    def delete(self, keys: Sequence[Any]) -> None:
        self.target.delete(keys)

    def overwritten(self, planned: Iterable[Expected]) -> Iterator[Failure]:
        """After a complete run, the items whose outputs were replaced by another item's."""
        return iter(())


def in_bundles(
    wanted: Sequence[tuple[Any, Any]],
    weight: Callable[[Any], int],
    read: Callable[[Sequence[tuple[Any, Any]]], Iterator[tuple[Any, ...]]],
) -> Iterator[tuple[Sequence[tuple[Any, Any]], list[tuple[Any, ...]]]]:
    """Read items of several documents, a bundle of whole items at a time, in bounded memory.

    `read` yields tuples that end with a size in bytes.
    """
    start, documents = 0, BUNDLE_DOCUMENTS
    while start < len(wanted):
        end, total = start, 0
        while end < len(wanted) and total < documents:
            total, end = total + weight(wanted[end][1]), end + 1
        found, size = [], 0
        for row in read(wanted[start:end]):
            found.append(row)
            size += row[-1]
            if size > BUNDLE_BYTES and end - start > 1:
                documents = max(1, len(found) // 2)
                break
        else:
            yield wanted[start:end], found
            start = end
            if size < BUNDLE_BYTES // 4:
                documents = min(2 * documents, BUNDLE_DOCUMENTS)
