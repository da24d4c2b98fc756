"""How a template's items derive from its source documents.

The planner and the workers know only this interface, so a new kind of template is a new
`Lineage`. The `lineages` package has the kinds.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.followed import Followed, Touched, source_role
from prefect_builders.incremental.changes.links import links_from
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.moving_query import query_at
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.values import Document, order_key

R = TypeVar("R", bound=tuple[Any, ...])

# Plain tuples, because millions of them are made and pickled.
Expected = tuple[Any, Revision, Any]
"""A key that the target should have, its revision, and a hint that lets `read` find its item."""
ReadItem = tuple[Any, Document, Any, str]
"""A key, its stamp, what `process_item` takes, and why it cannot be built, if so.

The stamp is the part of the mark that says what was read: `rev`, `read` and the links, `from`.
"""


class Lineage(ABC):
    """The relation between a builder's keys and its sources."""

    revision_is_content = False
    """Whether no edit can hide behind a revision, so that reading an item would tell no more."""

    outlives_documents = False
    """Whether an item can lose some of its source documents, and still be built."""
    forms_groups = False
    """Whether a document can pass from one item to another, so that two must be read together."""

    def __init__(self, sources: Sequence[SourceView]) -> None:
        self.sources = sources

    def with_queries(self, queries: Sequence[Document | None]) -> Lineage:
        """What a builder would make that differs from this one in its query on each source."""
        other = copy.copy(self)
        other.sources = list(map(copy.copy, self.sources))
        for source, query in zip(other.sources, queries, strict=True):
            source.query = query
        return other

    def set_time(self, now: datetime) -> None:
        """Take this for the present time in the queries, so that all of a run agrees on it."""
        for source in self.sources:
            source.query = query_at(source.given_query, now)

    @abstractmethod
    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        """What a clean build would make, in key order.

        With `by_content`, each has what `read` would stamp as `read`, in place of its revision.
        With `near`, only those keys are needed, and any others that come may be wrong.
        """

    @abstractmethod
    def selected(self, query: Document) -> Iterator[Any]:
        """The keys that derive from source documents matching `query`, in order."""

    @abstractmethod
    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[ReadItem]:
        """The items for these keys and hints, in any order. Those that have vanished are absent."""

    def read_to_build(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[ReadItem]:
        """As `read`, with the answers of any look-ups in the stamps."""
        return self.read(wanted)

    def look_up(self, item: Any) -> Document:
        """The answers for an item that no run has read, by the names of the look-ups."""
        return {}

    def differing_lookups(self, expected: Revision, stored: Any) -> list[str]:
        """The look-ups whose answers differ between two revisions, if nothing else does."""
        return []

    def expected_keys(self) -> Iterator[Expected]:
        """As `expected`, for a caller that compares no revision. They may then be wrong."""
        return self.expected()

    def current(self, keys: Sequence[Any], by_content: bool = False) -> Iterator[Expected]:
        """Those of the keys that a clean build would make now, in any order."""
        for some in (some for page in pages(keys) for some in key_lists(page)):
            wanted = set(map(order_key, some))
            yield from (
                row for row in self.expected(by_content, some) if order_key(row[0]) in wanted
            )

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        """Those of the keys that a clean build would not make now."""
        present = {order_key(key) for key, _, _ in self.current(keys)}
        return [key for key in keys if order_key(key) not in present]

    def superseded(self, keys: Sequence[Any], target: Store) -> list[Any]:
        """Those of the absent keys that are no orphans, as their sources now count elsewhere."""
        return []

    def followed(self) -> list[Followed]:
        """The stores whose changes can make items stale."""
        return [
            Followed(source_role(at), source.present_store, partial(self.touched, at), source.query)
            for at, source in enumerate(self.sources)
        ]

    def touched(self, number: int, ids: list[Any]) -> Touched | None:
        """The items that these documents of a source concern, where an item has their key."""
        keys = self.sources[number].changed(ids)
        return Touched(keys, links_from(source_role(number), ids))

    def leftover_stamp(self, document: Document) -> Document:
        """What to change in the mark of a document that becomes an orphan."""
        return {}

    def source_keys(self, key: Any, hint: Any) -> list[Any]:
        """The keys of the item's source documents."""
        return [key]

    def weight(self, hint: Any) -> int:
        """How many source documents the item has."""
        return 1

    def check(self) -> None:
        """Refuse sources that can only be a mistake."""
        for store in (source.store for source in self.sources):
            if not store.exists():
                raise ConfigurationError(f"source {store.name} does not exist. Check its name.")

    def advice(self) -> Iterator[str]:
        """What looks like a mistake in the settings, and may not be one. It may cost a scan."""
        for source in self.sources:
            if advice := source.store.index_advice([source.store.key]):
                yield advice
            for path in source.projection:
                if fields := fields_instead_of(source.store, path):
                    yield (
                        f"no document in {source.store.name} has {path!r}, which the projection "
                        f"names (the fields of one: {fields}). Check its spelling."
                    )

    def look_again(self) -> None:
        """Have later reads find the documents that the sources have gained since earlier ones."""
        for source in self.sources:
            source.finder.forget()

    def source_dates(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None]]:
        """For each key, the `last_updated` that proves maggma's document current, if one can."""
        return iter(())

    def prepare_to_follow(self) -> None:  # noqa: B027
        """Make the indexes that `expected` needs for a few keys, beyond those of `prepare`."""

    def prepare(self) -> None:
        """Make the indexes that `read` needs, where that hinders nobody."""
        for source in self.sources:
            source.store.prepare_as_source([source.store.key])


def in_bundles(
    wanted: Sequence[tuple[Any, Any]],
    weight: Callable[[Any], int],
    read: Callable[[Sequence[tuple[Any, Any]]], Iterator[R]],
) -> Iterator[tuple[Sequence[tuple[Any, Any]], list[R]]]:
    """Read items of several documents, a bundle of whole items at a time, in bounded memory.

    `read` yields tuples that end with a size in bytes. A bundle that turns out too large is read
    again with half as many items, and one item is taken at any size. So every turn of the loop
    either yields a bundle or halves one.
    """
    start = 0
    most_items = len(wanted)
    while start < len(wanted):
        bundle = _next_bundle(wanted, start, most_items, weight)
        found = []
        size = 0
        for row in read(bundle):
            found.append(row)
            size += row[-1]
            if size > limits.BUNDLE_BYTES and len(bundle) > 1:
                most_items = len(bundle) // 2
                break
        else:
            yield bundle, found
            start += len(bundle)
            if size < limits.BUNDLE_BYTES // 4:
                most_items = min(2 * most_items, len(wanted))


def _next_bundle(
    wanted: Sequence[tuple[Any, Any]], start: int, most_items: int, weight: Callable[[Any], int]
) -> Sequence[tuple[Any, Any]]:
    """Take at least one item from `start` on, and stop once the bundle has enough documents."""
    last = min(start + most_items, len(wanted))
    end = start
    documents = 0
    while end < last and documents < limits.BUNDLE_DOCUMENTS:
        documents += weight(wanted[end][1])
        end += 1
    return wanted[start:end]
