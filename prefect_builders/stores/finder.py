"""Finding documents by value in a collection that has no index for it.

A run may not index a collection that it does not own, and without an index every query reads the
whole collection. A build asks for its documents a page at a time, so its cost would grow with the
square of their number. A `Finder` reads the collection once, keeps the `_id` that goes with each
value in a temporary file, and from then on has the server fetch by `_id`.

The same pass helps where an index has only one of several fields, so that queries give many
documents that nobody wants.
"""

from __future__ import annotations

import json
import pickle
import sqlite3
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from prefect_builders import limits
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import key_lists, projectable
from prefect_builders.stores.documents.encoding import Page, Unreadable
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both, order_key


class Finder:
    """Narrows the queries that look for values of `fields` in one store.

    A document that gains a value after the finder's pass is not found. That is an edit during the
    run, which the next run builds, so a finder must not outlast its run.

    Parameters
    ----------
    values_in
        Gives the values by which a document is found, in the form that `narrowings` is asked for.
    """

    def __init__(
        self,
        store: Store,
        fields: Sequence[str],
        values_in: Callable[[Document], Iterable[Hashable]],
    ) -> None:
        self._store = store
        self._fields = fields
        self._values_in = values_in
        self._queries = 0
        self._needless = 0
        self._needless_allowed = limits.NEEDLESS_DOCUMENTS
        self._ids: _IdsByValue | None = None

    def forget(self) -> None:
        """Drop the table of `_id`s, so that later queries see the collection as it is then."""
        self._queries = 0
        self._needless = 0
        self._ids = None

    def note_needless(self) -> None:
        """Count a document that a query gave, although it has none of the wanted values."""
        self._needless += 1

    def narrowings(self, values: Iterable[Hashable], criteria: Document) -> list[Document]:
        """Return conditions to add to a query for these values, one for each query to make.

        `criteria` must match every document that has one of the values. The result is `[{}]` if
        the query is best made as it is.
        """
        self._queries += 1
        if self._ids is None and self._is_time_for_the_pass():
            self._ids = self._read_ids()
        if self._ids is None:
            return [{}]
        narrowings = []
        for ids in key_lists(self._ids.of(values)):
            narrowing = among("_id", ids)
            # A document that has gone or changed may have been replaced, under an unknown `_id`.
            if self._store.count(both(narrowing, criteria)) != len(ids):
                return [{}]
            narrowings.append(narrowing)
        return narrowings

    def _is_time_for_the_pass(self) -> bool:
        """Say whether to stop querying, and read the whole store once instead.

        A few slow queries cost less than the pass, so the pass waits until there are more.
        """
        if self._queries == limits.UNINDEXED_QUERIES + 1 and self._store.lacks_index(self._fields):
            return True
        if self._needless < self._needless_allowed:
            return False
        # The pass is due once the needless documents are half of the collection. Counting that
        # could cost more than they did, so this only looks whether there are further ones.
        self._needless_allowed = 2 * self._needless
        further = self._store.query(properties=["_id"], skip=self._needless_allowed, limit=1)
        return not list(further)

    def _read_ids(self) -> _IdsByValue | None:
        """Read the whole collection once. Return None if a subclass hides the `_id`s."""
        table = _IdsByValue()
        for documents in self._all_documents():
            if not all("_id" in document for document in documents):
                return None
            table.add((value, doc["_id"]) for doc in documents for value in self._values_in(doc))
        table.finish()
        return table

    def _all_documents(self) -> Iterator[list[Document]]:
        try:
            for page in self._store.with_bson({}, projectable(["_id", *self._fields])):
                yield page.documents
        except Unreadable as error:
            yield [document for document, _ in error.documents]


class KeyFinder(Finder):
    """A finder for a store's keys."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, [store.key], lambda doc: [order_key(get_path(doc, store.key))])

    def fetch_pages(
        self, keys: Sequence[object], criteria: Document | None, properties: Sequence[str] | None
    ) -> Iterator[Page]:
        """Yield the pages that the store's `fetch_pages` would, and raise the same errors."""
        unreadable = []
        for some in key_lists(keys):
            for narrowing in self.narrowings(map(order_key, some), among(self._store.key, some)):
                try:
                    yield from self._store.fetch_pages(some, both(criteria, narrowing), properties)
                except Unreadable as error:
                    unreadable += error.documents
        if unreadable:
            raise Unreadable(unreadable)


class _IdsByValue:
    """A table from values to `_id`s, in a temporary file that is deleted with this object.

    The table holds the hashes of the values. Two values with one hash only cost a needless query.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE ids (value INTEGER, id BLOB)")

    def add(self, pairs: Iterable[tuple[Hashable, object]]) -> None:
        rows = [(hash(value), pickle.dumps(id)) for value, id in pairs]
        self._database.executemany("INSERT INTO ids VALUES (?, ?)", rows)

    def finish(self) -> None:
        self._database.execute("CREATE INDEX by_value ON ids (value, id)")
        self._database.commit()

    def of(self, values: Iterable[Hashable]) -> list[object]:
        hashes = json.dumps([hash(value) for value in values])
        query = "SELECT id FROM ids WHERE value IN (SELECT value FROM json_each(?))"
        return [pickle.loads(data) for (data,) in self._database.execute(query, [hashes])]
