"""How a template's items derive from its source documents.

The planner and the workers know only this interface, so a new kind of template is a new
`Lineage`. The other modules of this package have the kinds.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.followed import Followed, Touched, source_role
from prefect_builders.incremental.changes.links import linker
from prefect_builders.incremental.lineages.bundles import Wanted
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.moving_query import query_at
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.values import Document, order_key

# Plain tuples, because millions of them are made and pickled.
Expected = tuple[Any, Revision, Any]
"""A key that the target should have, its revision, and a hint that lets `read` find its item."""
ReadItem = tuple[Any, Document, Any, str]
"""A key, its stamp, what `process_item` takes, and why it cannot be built, if so.

The stamp is the part of the mark that says what was read: `rev`, `read` and the links, `from`.
"""
StoredRevisions = Callable[[list[Any]], dict[Any, Any]]
"""Given keys, it returns the revisions of those that have a good result, by their `order_key`."""


class Lineage(ABC):
    """The relation between a builder's keys and its sources."""

    revision_is_content = False
    """Whether no edit can hide behind a revision, so that reading an item would tell no more."""

    projection_name = "the projection"
    """What a message calls the list of the fields that are read."""
    outlives_documents = False
    """Whether an item can lose some of its source documents, and still be built."""
    forms_groups = False
    """Whether a document can pass from one item to another, so that two must be read together."""

    def __init__(self, sources: Sequence[SourceView]) -> None:
        self.sources = sources

    def with_queries(self, queries: Sequence[Document | None]) -> Lineage:
        """Return the lineage of a builder that differs only in its query on each source."""
        other = copy.copy(self)
        other.sources = list(map(copy.copy, self.sources))
        for source, query in zip(other.sources, queries, strict=True):
            source.query = query
        return other

    def set_time(self, now: datetime) -> None:
        """Evaluate the queries for this time, so that all parts of a run agree on the present."""
        for source in self.sources:
            source.query = query_at(source.given_query, now)

    @abstractmethod
    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        """Yield the key, revision and hint of each item that a clean build would make, by key.

        With `by_content`, each has its digest of content (`read`) in place of its revision.
        With `near`, only those keys are needed, and any others that come may be wrong.
        """

    @abstractmethod
    def selected(self, query: Document) -> Iterator[Any]:
        """Yield the keys of the items whose source documents match `query`, in order."""

    @abstractmethod
    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        """Yield the items for these keys and hints, in any order, without any that are gone."""

    def read_to_build(self, wanted: Wanted) -> Iterator[ReadItem]:
        """Yield the items as `read` does, with the answers of any look-ups in their stamps."""
        return self.read(wanted)

    def look_up(self, item: Any) -> Document:
        """Return the look-ups' answers, by name, for an item that no run has read."""
        return {}

    def differing_lookups(self, expected: Revision, stored: Any) -> list[str]:
        """Name the look-ups whose answers differ between two revisions, if nothing else does."""
        return []

    def expected_keys(self) -> Iterator[Expected]:
        """Yield the rows of `expected` for a caller that ignores the revisions in them."""
        return self.expected()

    def current(self, keys: Sequence[Any], by_content: bool = False) -> Iterator[Expected]:
        """Yield the rows of `expected` for these keys only, in any order."""
        for page in pages(keys):
            for some in key_lists(page):
                wanted = set(map(order_key, some))
                for key, revision, hint in self.expected(by_content, some):
                    if order_key(key) in wanted:
                        yield key, revision, hint

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        """Return the keys, among these, that a clean build would not make now."""
        present = {order_key(key) for key, _, _ in self.current(keys)}
        return [key for key in keys if order_key(key) not in present]

    def superseded(self, keys: Sequence[Any], target: Store) -> list[Any]:
        """Return the absent keys whose source documents now belong to other items.

        The documents of such a key are not orphans, since nothing has been lost.
        """
        return []

    def followed(self) -> list[Followed]:
        """Return the stores whose changes can make items stale."""
        return [
            Followed(source_role(at), source.present_store, partial(self.touched, at), source.query)
            for at, source in enumerate(self.sources)
        ]

    def touched(self, number: int, ids: list[Any]) -> Touched | None:
        """Return the items that a change to these documents of source `number` can make stale.

        The result is None if the changes cannot be traced. Here an item has its source's key.
        """
        keys = self.sources[number].changed(ids)
        return Touched(keys, list(map(linker(source_role(number)), ids)))

    def take_baseline(self, code: str, stored_revisions: StoredRevisions) -> None:  # noqa: B027
        """Note what the `touched` items were built from, so as to read only what has changed since.

        `code` is the builder's fingerprint. The target's feed is read afterwards, and
        `drop_baseline` follows unless the checkpoint vouches for what was noted.
        """

    def drop_baseline(self) -> None:  # noqa: B027
        """Forget the revisions that `take_baseline` has noted."""

    def leftover_stamp(self, document: Document) -> Document:
        """Return the fields to change in the mark of a document that becomes an orphan."""
        return {}

    def source_keys(self, key: Any, hint: Any) -> list[Any]:
        """Return the keys of the item's source documents."""
        return [key]

    def weight(self, hint: Any) -> int:
        """Return how many source documents the item has."""
        return 1

    def check(self) -> None:
        """Refuse sources that can only be a mistake."""
        for source in self.sources:
            if not source.store.exists():
                raise ConfigurationError(
                    f"source {source.store.name} does not exist. Check its name."
                )

    def advice(self) -> Iterator[str]:
        """Yield warnings about settings that look like mistakes. Finding them may cost a scan."""
        for source in self.sources:
            if advice := source.store.index_advice([source.store.key]):
                yield advice
            for path in source.projection:
                if fields := fields_instead_of(source.store, path):
                    yield (
                        f"no document in {source.store.name} has {path!r}, which "
                        f"{self.projection_name} names (the fields of one: {fields}). Check its "
                        "spelling."
                    )

    def look_again(self) -> None:
        """Have later reads find the documents that the sources have gained since earlier ones."""
        for source in self.sources:
            source.finder.forget()

    def source_dates(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None]]:
        """Yield keys, each with the `last_updated` that maggma's result has if it is current."""
        return iter(())

    def prepare_to_follow(self) -> None:  # noqa: B027
        """Make the indexes that `expected` needs for a few keys, beyond those of `prepare`."""

    def prepare(self) -> None:
        """Make the indexes that `read` needs, where that hinders nobody."""
        for source in self.sources:
            source.store.prepare_as_source([source.store.key])
