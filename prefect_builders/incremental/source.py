"""A template's view of one source: which documents count, and the revision of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from operator import attrgetter, methodcaller
from typing import Any

from prefect_builders.builders.base import grouper
from prefect_builders.engine.report import show_key
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.streams import with_twins
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, both, column, get_path, order_key
from prefect_builders.stores.maggma.adapter import as_store

PAGE = 20_000
SHARED_KEY = "#shared"
"""The revision of a key that several source documents have."""

Row = tuple[Any, Revision, Document]
"""A key, its revision, and the fields of its document that were asked for."""


def getter(path: str) -> Callable[[Document], Any]:
    """`get_path` for one path, at the speed of `dict.get` where it can be."""
    return (lambda document: get_path(document, path)) if "." in path else methodcaller("get", path)


def _as_stored(dates: list[Any]) -> bool:
    """Whether all are naive datetimes in whole milliseconds, as MongoDB gives them."""
    if set(map(type, dates)) != {datetime} or any(map(attrgetter("tzinfo"), dates)):
        return False
    return not any(micro % 1000 for micro in set(map(attrgetter("microsecond"), dates)))


class Source:
    """The documents of a store that match a query, less other builders' failure records."""

    def __init__(
        self,
        store: Any,
        query: Document | None,
        projection: Iterable[str] | None,
        compare_content: bool,
    ) -> None:
        self.store = as_store(store)
        self.query = query or None
        self.compare_content = compare_content
        self.left_out = 0
        self.key_of = getter(store.key)
        self._date_of = getter(store.last_updated_field)
        self._needed = [store.key, store.last_updated_field]
        self._properties = [*projection, *self._needed, marks.TAG] if projection else None
        # An `_id` that nobody asked for is no content: it changes whenever a file is loaded again.
        asked_for_id = "_id" in [store.key.partition(".")[0], *(projection or ())]
        self._not_content = {*marks.BOOKKEEPING, *(() if asked_for_id else ("_id",))}

    def rows(self, fields: Sequence[str] = ()) -> Iterator[Row]:
        """Every document's row, in key order. Rows that share a key have `SHARED_KEY`."""
        fields = [*self._needed, *fields]
        if self.store.may_hold(marks.TAG):  # asking for it would bypass a covering index
            fields.append(marks.TAG)
        if self.store.may_hold("_bt") and not self._only_ours():
            fields += ["_bt", "state", "error"]
        self.left_out = 0
        pages = grouper(self.store.scan(self.store.key, fields, self.query), PAGE)
        built = marks.TAG in fields or "_bt" in fields
        revised = (self._revise(page, built) for page in pages)
        return with_twins(revised, lambda twins: [(key, SHARED_KEY, doc) for key, _, doc in twins])

    def _only_ours(self) -> bool:
        """Whether we built the store, in which case maggma's failure records carry a tag too."""
        first = self.store.query_one(properties=[marks.TAG])
        return first is None or bool(marks.tag_of(first))

    def _revise(self, page: list[Document], built: bool) -> Iterable[Row]:
        keys, dates = (column(page, field) for field in self._needed)
        if set(map(type, keys)) & {type(None), list}:
            self._refuse_key(next(key for key in keys if key is None or isinstance(key, list)))
        built = built and any(marks.FIELD in doc or "_bt" in doc for doc in page)
        if not (built or self.compare_content) and _as_stored(dates):
            return zip(keys, dates, page, strict=True)
        rows = [row for row in zip(keys, dates, page, strict=True) if not marks.is_failure(row[2])]
        self.left_out += len(page) - len(rows)
        unread = [key for key, date, _ in rows if self.compare_content or date is None]
        contents = {order_key(key): revision for key, revision, _, _ in self.read(unread)}
        return [
            (key, (contents and contents.get(order_key(key))) or self.revision(fields), fields)
            for key, _, fields in rows
        ]

    def _refuse_key(self, key: Any) -> None:
        field = self.store.key
        found = self.store.query_one(both(self.query, {field: key})) or {}
        which = f"document with _id {found['_id']}" if "_id" in found else "a document"
        fault = f"has a list in its key field {field!r}" if key else f"has no key field {field!r}"
        fields = ", ".join([name for name in found if name != "_id"][:20])
        raise ConfigurationError(
            f"source {self.store.name}: {which} {fault} (its fields: {fields}). "
            "Set key= on the store."
        )

    def revision(self, document: Document) -> Revision:
        date, tag = self._date_of(document), marks.tag_of(document)
        try:
            instant = None if date is None else to_datetime(date)
        except ValueError:
            return marks.combined("unreadable", date)
        if instant is None or self.compare_content:
            content = {k: v for k, v in document.items() if k not in self._not_content}
            content.pop(self.store.last_updated_field, None)
            return marks.combined(instant, tag, content)
        return marks.combined(instant, tag) if tag else instant

    def read(self, keys: Sequence[Any]) -> Iterator[tuple[Any, Revision, Document, int]]:
        """Key, revision, document and size for those of the keys that are there, in any order."""
        for page in grouper(keys, PAGE):
            for document, size in self.store.fetch(page, self.query, self._properties):
                if marks.is_failure(document):
                    continue
                revision = self.revision(document)
                document.pop(marks.FIELD, None)
                yield self.key_of(document), revision, document, size

    def present(self, keys: Sequence[Any]) -> set[Any]:
        """The `order_key` of each of these keys that is there."""
        fields = [self.store.key, marks.TAG, "_bt", "state", "error"]
        found = (document for document, _ in self.store.fetch(keys, self.query, fields))
        return {order_key(self.key_of(doc)) for doc in found if not marks.is_failure(doc)}

    def matching(self, query: Document, fields: Sequence[str] = ()) -> Iterator[Document]:
        """The documents that also match `query`, in key order."""
        return self.store.scan(self.store.key, [self.store.key, *fields], both(self.query, query))

    def problem(self, key: Any, revision: Revision, document: Document) -> str:
        """Why nothing can be built from this document, if that is so."""
        if revision == SHARED_KEY:
            return f"several documents in {self.store.name} have the key {show_key(key)}"
        if isinstance(revision, str) and (date := self._date_of(document)) is not None:
            try:
                to_datetime(date)
            except ValueError as error:
                field = self.store.last_updated_field
                return f"{self.store.name}: {field} of {show_key(key)} is unreadable: {error}"
        return ""


def date_of(store: Any, document: Document) -> datetime | None:
    """The document's `last_updated`, if it has one that can be read."""
    date = get_path(document, store.last_updated_field)
    try:
        return None if date is None else to_datetime(date)
    except ValueError:
        return None
