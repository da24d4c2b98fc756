"""A template's view of one source: which documents count, and the revision of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain, repeat, starmap
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError, StoreError
from prefect_builders.incremental import marks, present
from prefect_builders.incremental.encoded import digest_of, reads_of
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.moving_query import Query, query_at
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.streams import with_twins
from prefect_builders.pages import grouper
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Page, Unreadable
from prefect_builders.stores.documents.paths import column, get_path, getter
from prefect_builders.stores.documents.timestamps import remainder, to_datetime
from prefect_builders.stores.documents.values import Document, both, order_key
from prefect_builders.stores.finder import KeyFinder

SHARED_KEY = "#shared"
"""The revision of a key that several source documents have."""
T = TypeVar("T")
_NO_KEYS = {type(None), list}

Row = tuple[Any, Revision, Document]
"""A key, its revision, and the fields of its document that were asked for."""


class SourceDocument(NamedTuple):
    """A document as it was read, with the digest of its content and its size in bytes."""

    key: Any
    revision: Revision
    digest: str
    document: Document
    unreadable: str
    """Why it could not be decoded, if so. Then it must not be built."""
    size: int

    def as_shared(self) -> SourceDocument:
        return self._replace(revision=SHARED_KEY, digest=SHARED_KEY)


def _as_stored(dates: list[Any]) -> bool:
    """Whether all are naive datetimes in whole milliseconds, as MongoDB gives them."""
    if set(map(type, dates)) != {datetime} or any(map(attrgetter("tzinfo"), dates)):
        return False
    return not any(micro % 1000 for micro in set(map(attrgetter("microsecond"), dates)))


class SourceView:
    """The documents of a store that match a query, less failure records and marked orphans.

    Whatever a function is given of a document counts in the document's digest. So it is not given
    the bookkeeping of the builder that wrote the document, unless `projection` asks for that.
    `without_state` hides that builder's `state` too.
    """

    def __init__(
        self,
        store: Any,
        query: Query,
        projection: Iterable[str] | None,
        compare_content: bool | None,
        without_state: bool = False,
    ) -> None:
        self.store = self.present_store = as_store(store)
        self.moment: Any = None
        """The moment at which `store` shows the documents, or None for the present."""
        self.regrouped = 0
        """The documents that were found in another group than the one that was planned."""
        self._without_state = without_state
        self.given_query = query
        self.query = query_at(query, present.now())
        """What `given_query` selects, which may depend on the time."""
        self.compare_content = bool(compare_content)
        self.left_out = 0
        """The failure records that the last scan of the whole view passed over."""
        self.bytes_read = 0
        """The size of all that `read` has given, by which its caller can bound what it holds."""
        self._has_changed = self._has_new_failures = False
        self.key_of = getter(store.key)
        self._date_of = getter(store.last_updated_field)
        self._needed = [store.key, store.last_updated_field]
        wanted = [*(projection or ()), *self._needed, marks.TAG, marks.WRITTEN]
        self._properties = wanted if projection else None
        self.projection = list(projection or ())
        asked = {path.partition(".")[0] for path in [*self.projection, *self._needed]}
        self._hidden = marks.BOOKKEEPING - (asked - {marks.FIELD})
        self._id_is_content = "_id" in [store.key.partition(".")[0], *self.projection]
        self._not_content = marks.NOT_CONTENT - ({"_id"} if self._id_is_content else set())
        self._beside_content = sorted(self._not_content - self._hidden)

    def read_as_of(self, moment: Any) -> None:
        """From now on, read the store as it was at that moment, or as it is if that is None."""
        self.moment = moment
        self.store = self.present_store.as_of(moment) if moment else self.present_store
        vars(self).pop("finder", None)

    def outlasting_the_moment(self, read: Callable[[], T]) -> T:
        """Call `read`. If the store no longer has the moment, go on with the present instead."""
        try:
            return read()
        except StoreError:
            if not self.moment:
                raise
        self.read_as_of(None)
        return read()

    @cached_property
    def finder(self) -> KeyFinder:
        """It fetches by key, in a time that does not depend on an index."""
        return KeyFinder(self.store)

    def also_read(self, fields: Sequence[str]) -> None:
        """Have `read` give these fields too, whatever the projection."""
        self._properties = self._properties and [*self._properties, *fields]

    def rows(
        self, fields: Sequence[str] = (), by_content: bool = False, only: Document | None = None
    ) -> Iterator[Row]:
        """The row of every document, or of those that match `only`, in key order.

        With `by_content`, a row has the digest of the content in place of the revision. Rows that
        share a key have `SHARED_KEY`.
        """
        # Asking for these would bypass a covering index. If the store has them after all, the
        # revisions differ from those that are read in full, which costs time and nothing else.
        built = [marks.TAG, marks.WRITTEN] * (bool(only) or self.store.may_hold(marks.TAG))
        built += ["_bt", "state", "error"] * (bool(only) or self.store.may_hold("_bt"))
        if not only:
            self.left_out = 0
        more, criteria = [*fields, *built], both(self.query, only)
        if by_content:
            revised = self._content_pages(fields, criteria, bool(built), counting=not only)
        elif more or criteria or self.compare_content or "." in "".join(self._needed):
            found = self.store.scan(self.store.key, self._needed + more, criteria, few=bool(only))
            pages = grouper(found, limits.SOURCE_PAGE)
            revised = (self._revise(page, bool(built), counting=not only) for page in pages)
        else:
            revised = (self._dated(*page) for page in self.store.columns(self._needed))
        return with_twins(revised, lambda twins: [(key, SHARED_KEY, doc) for key, _, doc in twins])

    def _content_pages(
        self, fields: Sequence[str], criteria: Document, built: bool, counting: bool
    ) -> Iterator[Iterable[Row]]:
        """Pages of rows with digests of content, from one pass over the matching documents."""
        paths = self._properties and projectable(self._properties)
        keys = None
        if not (fields or built):  # so nothing but the key has to be decoded
            for keys, encoded in self.store.encoded_by_key(criteria, paths):
                self._check_keys(keys)
                yield zip(keys, reads_of(encoded, self._id_is_content), repeat({}))
        if keys is None:
            rows = chain.from_iterable(self._decoded_rows(fields, criteria, paths, counting))
            ordered = sort_on_disk(rows, lambda row: order_key(row[0]))
            yield from grouper(ordered, limits.SOURCE_PAGE)

    def _decoded_rows(
        self, fields: Sequence[str], criteria: Document, paths: list[str] | None, counting: bool
    ) -> Iterator[Iterable[Row]]:
        names = {path.partition(".")[0] for path in fields}
        for page, unreadable in _with_unreadable(self.store.with_bson(criteria, paths)):
            built = _has_bookkeeping(page)
            if built and counting:
                self.left_out += sum(map(marks.is_failure, page.documents))
            live = page.where(map(marks.is_live, page.documents)) if built else page
            keys = column(live.documents, self.store.key)
            self._check_keys(keys)
            outlines = [
                {name: doc[name] for name in names if name in doc} for doc in live.documents
            ]
            yield zip(keys, self._reads(live, built, bool(unreadable)), outlines, strict=True)

    def _dated(self, keys: list[Any], dates: list[Any]) -> Iterable[Row]:
        """The rows of documents of which nothing else is needed, which a store finds quicker."""
        if _as_stored(dates) and _NO_KEYS.isdisjoint(map(type, keys)):
            return zip(keys, dates, repeat({}))
        page = [dict(zip(self._needed, row, strict=True)) for row in zip(keys, dates, strict=True)]
        return self._revise(page, built=False, counting=False)

    def _revise(self, page: list[Document], built: bool, counting: bool) -> Iterable[Row]:
        keys, dates = (column(page, field) for field in self._needed)
        self._check_keys(keys)
        built = built and any(marks.FIELD in doc or "_bt" in doc for doc in page)
        if not (built or self.compare_content) and _as_stored(dates):
            return zip(keys, dates, page, strict=True)
        rows = [row for row in zip(keys, dates, page, strict=True) if marks.is_live(row[2])]
        if counting and len(rows) < len(page):
            self.left_out += sum(map(marks.is_failure, page))
        unread = [key for key, date, _ in rows if self.compare_content or date is None]
        contents = {order_key(found.key): found.revision for found in self.read(unread)}
        return [
            (key, (contents and contents.get(order_key(key))) or self.revision(fields), fields)
            for key, _, fields in rows
        ]

    def _check_keys(self, keys: list[Any]) -> None:
        if not _NO_KEYS.isdisjoint(map(type, keys)):
            self._refuse_key(next(key for key in keys if key is None or isinstance(key, list)))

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
        date, result = self._date_of(document), marks.result_of(document)
        try:
            instant = None if date is None else to_datetime(date)
        except ValueError:
            return marks.combined("unreadable", date)
        time = [instant, rest] if instant and (rest := remainder(date)) else instant
        if instant is None or self.compare_content:
            content = {k: v for k, v in document.items() if k not in self._not_content}
            content.pop(self.store.last_updated_field, None)
            return marks.combined(time, result, self.store.as_stored(content))
        return marks.combined(time, result) if result or time is not instant else instant

    def read(self, keys: Sequence[Any]) -> Iterator[SourceDocument]:
        """The documents of those keys that are there, in any order."""
        fields = self._properties
        found = (
            each for some in grouper(keys, limits.SOURCE_PAGE) for each in self._fetch(some, fields)
        )
        return chain.from_iterable(starmap(self._as_read, found))

    def _as_read(self, page: Page, unreadable: str) -> Iterator[SourceDocument]:
        """A column at a time, as that is quicker than a loop over documents."""
        built = _has_bookkeeping(page)
        documents, encoded = page.where(map(marks.is_live, page.documents)) if built else page
        keys, revisions = (column(documents, field) for field in self._needed)
        if built or self.compare_content or not _as_stored(revisions):
            revisions = list(map(self.revision, documents))
        digests = self._reads(Page(documents, encoded), built, bool(unreadable))
        for document in documents if built else ():
            self._hide_bookkeeping(document)
        sizes = list(map(len, encoded))
        self.bytes_read += sum(sizes)
        rows = zip(keys, revisions, digests, documents, repeat(unreadable), sizes)
        return map(tuple.__new__, repeat(SourceDocument), rows)

    def _reads(self, page: Page, built: bool, unreadable: bool) -> list[str]:
        """The digest of all that a function is given of each document."""
        if not (built or unreadable):
            return reads_of(page.encoded, self._id_is_content)
        reads = []
        for document, data in zip(*page, strict=True):
            if unreadable or self._id_is_content:
                read = marks.content_digest(self.store.as_stored(document), self._not_content)
            else:
                read = digest_of(data, document)
            if beside := {
                name: document[name] for name in self._beside_content if name in document
            }:
                read += marks.IDS + marks.content_digest(beside, ())
            reads.append(read)
        return reads

    def _hide_bookkeeping(self, document: Document) -> None:
        if self._without_state and "_bt" in document and document.get("state") == "successful":
            del document["state"]
        for name in self._hidden:
            document.pop(name, None)

    def _fetch(
        self, keys: Sequence[Any], properties: Sequence[str] | None
    ) -> Iterator[tuple[Page, str]]:
        return _with_unreadable(self.finder.fetch_pages(keys, self.query, properties))

    def changed(self, ids: Sequence[Any]) -> list[Any]:
        """The keys of those that count among the documents that a feed named."""
        found = list(self.store.by_id(ids, self.query, [self.store.key, *marks.STATE_FIELDS]))
        self._has_changed = True
        self._has_new_failures |= any(map(marks.is_failure, found))
        self._check_keys(list(map(self.key_of, found)))
        return [self.key_of(document) for document in found if marks.is_live(document)]

    def carry_over(self, left_out: int) -> None:
        """Set `left_out` without a scan, from what it was before the `changed` documents."""
        self.left_out = left_out
        if self._has_new_failures or (left_out and self._has_changed):
            failed = {"$or": [{marks.TAG: {"$regex": ":failed$"}}, {"state": "failed"}]}
            found = self.store.query(both(self.query, failed), list(marks.STATE_FIELDS))
            self.left_out = sum(map(marks.is_failure, found))

    def present(self, keys: Sequence[Any]) -> set[Any]:
        """The `order_key` of each of these keys that is there."""
        found = self._fetch(keys, [self.store.key, *marks.STATE_FIELDS])
        documents = (document for page, _ in found for document in page.documents)
        return {order_key(self.key_of(doc)) for doc in documents if marks.is_live(doc)}

    def matching(self, query: Document, fields: Sequence[str] = ()) -> Iterator[Document]:
        """The documents that also match `query`, in key order."""
        return self.store.scan(self.store.key, [self.store.key, *fields], both(self.query, query))

    def is_empty(self) -> bool:
        found = self.store.query(self.query, list(marks.STATE_FIELDS))
        return not any(map(marks.is_live, found))

    def problem(self, found: SourceDocument) -> str:
        """Why nothing can be built from this document, if that is so."""
        if found.unreadable or not isinstance(found.revision, str):
            return found.unreadable
        if found.revision == SHARED_KEY:
            return f"several documents in {self.store.name} have the key {show_key(found.key)}"
        if (date := self._date_of(found.document)) is not None:
            try:
                to_datetime(date)
            except ValueError as error:
                field = self.store.last_updated_field
                return f"{self.store.name}: {field} of {show_key(found.key)} is unreadable: {error}"
        return ""


def _has_bookkeeping(page: Page) -> bool:
    return not marks.BOOKKEEPING.isdisjoint(chain.from_iterable(page.documents))


def _with_unreadable(pages: Iterator[Page]) -> Iterator[tuple[Page, str]]:
    """Each page with the reason why its documents could not be decoded, if so."""
    try:
        yield from zip(pages, repeat(""))
    except Unreadable as error:
        yield from ((Page([document], [b""]), reason) for document, reason in error.documents)


def fields_instead_of(store: Store, path: str) -> str:
    """If the store has documents and none has this path, the fields of one, for a message."""
    if store.query_one({path: {"$exists": True}}, [store.key]):
        return ""
    return ", ".join(
        [name for name in store.query_one() or () if name not in marks.BOOKKEEPING][:20]
    )


def date_of(store: Any, document: Document) -> datetime | None:
    """The document's `last_updated`, if it has one that can be read."""
    date = get_path(document, store.last_updated_field)
    try:
        return None if date is None else to_datetime(date)
    except ValueError:
        return None
