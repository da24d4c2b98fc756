"""A template's view of one source: which documents count, and reading them by key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, repeat, starmap
from typing import Any, NamedTuple, NoReturn, TypeVar

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError, StoreError
from prefect_builders.incremental import marks, present
from prefect_builders.incremental.lineages.revisions import SHARED_KEY, Revisions, has_bookkeeping
from prefect_builders.incremental.lineages.spelling import listed_fields
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.moving_query import Query, query_at
from prefect_builders.incremental.plan import show_key
from prefect_builders.pages import grouper
from prefect_builders.stores import Source, as_store
from prefect_builders.stores.documents.encoding import Page, Unreadable, to_bson
from prefect_builders.stores.documents.paths import column, get_path, getter, remove_path
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, both, order_key
from prefect_builders.stores.finder import KeyFinder

T = TypeVar("T")
NEVER_KEYS = {type(None), list}
"""The types of value that cannot be a source document's key."""


class SourceDocument(NamedTuple):
    """A document as it was read, with the digest of its content and its size in bytes."""

    key: Any
    revision: Revision
    digest: str
    document: Document
    unreadable: str
    """Why the document could not be decoded, or else empty. Such a document must not be built."""
    size: int

    def as_shared(self) -> SourceDocument:
        """Return the document as one of several that have its key."""
        return self._replace(revision=SHARED_KEY, digest=SHARED_KEY)


class SourcePage(NamedTuple):
    """Documents that were read together: the fields of `SourceDocument`, with a list for each.

    Every document of a build is in one. Working a column at a time keeps the loops in C.
    """

    keys: list[Any]
    revisions: list[Revision]
    digests: list[str]
    documents: list[Document]
    unreadable: list[str]
    sizes: list[int]

    @classmethod
    def of(cls, found: SourceDocument) -> SourcePage:
        """Return a page that has just this document."""
        key, revision, digest, document, unreadable, size = found
        return cls([key], [revision], [digest], [document], [unreadable], [size])

    def rows(self) -> Iterator[SourceDocument]:
        """Return the documents one by one."""
        # This is twice as quick as the named tuple's own constructor.
        return map(tuple.__new__, repeat(SourceDocument), zip(*self, strict=True))


class SourceView:
    """The documents of a source that match a query, less failure records and marked orphans.

    Parameters
    ----------
    without_state : bool
        Hide the `state` that a builder upstream has written, like the rest of its bookkeeping.
    ignores_date : bool
        Show the documents without their `last_updated`. Their content is then their revision.

    Attributes
    ----------
    store, present_store : Store
        The source as it was at `moment`, and as it is now.
    moment
        The moment at which `store` shows the documents, or None for the present.
    given_query, query
        The builder's query, which may be a function of the time, and its value for this run.
    properties : list of str or None
        The fields that `read` fetches, or None for all.
    regrouped : int
        How many documents were found in another group than the one that was planned.
    left_out : int
        How many failure records the last scan of the whole view passed over.
    bytes_read : int
        The size of all that `read` has given, by which a caller can bound its memory.
    """

    def __init__(
        self,
        store: Source,
        query: Query,
        projection: Iterable[str] | None,
        compare_content: bool | None,
        without_state: bool = False,
        ignores_date: bool = False,
    ) -> None:
        self.present_store = as_store(store)
        self.store = self.present_store
        self.moment: Any = None
        self.given_query = query
        self.query = query_at(query, present.now())
        self.projection = list(projection or ())
        self.compare_content = bool(compare_content) or ignores_date
        self.ignores_date = ignores_date
        self.key_of = getter(store.key)
        self.finder = KeyFinder(self.store)
        self.revisions = Revisions(self.store, self.projection, self.compare_content, ignores_date)
        self.properties: list[str] | None = None
        if self.projection:
            needed = [store.key, store.last_updated_field, marks.TAG, marks.WRITTEN]
            self.properties = [*self.projection, *needed]
        self.regrouped = 0
        self.left_out = 0
        self.bytes_read = 0
        self._without_state = without_state
        self._has_changed = False
        self._has_new_failures = False
        self.require(self.projection)

    def read_as_of(self, moment: Any) -> None:
        """From now on, read the store as it was at that moment, or as it is if that is None."""
        self.moment = moment
        self.store = self.present_store.as_of(moment) if moment else self.present_store
        self.finder = KeyFinder(self.store)

    def at_moment_or_now(self, read: Callable[[], T]) -> T:
        """Call `read`. If the store has lost its history of the moment, read the present."""
        try:
            return read()
        except StoreError:
            if not self.moment:
                raise
        self.read_as_of(None)
        return read()

    def also_read(self, fields: Sequence[str]) -> None:
        """Have `read` give these fields too, whatever the projection."""
        self.require(fields)
        if self.properties:
            self.properties = [*self.properties, *fields]

    def require(self, fields: Sequence[str]) -> None:
        """Raise `ConfigurationError` if the builder needs a field that it has asked to ignore."""
        date_field = self.store.last_updated_field
        if self.ignores_date and date_field in fields:
            raise ConfigurationError(
                f"ignore_last_updated=True hides the field {date_field!r} of {self.store.name}, "
                "but the projection, a grouping property or a look-up names it. Leave one out."
            )

    def as_given(self, page: Page) -> Page:
        """Return a page that was just read, without the dates if those are ignored."""
        if not self.ignores_date:
            return page
        for document in page.documents:
            remove_path(document, self.store.last_updated_field)
        encoded = [to_bson(document, repr, self.store.codec) for document in page.documents]
        return Page(page.documents, encoded)

    def check_keys(self, keys: list[Any]) -> None:
        """Raise `ConfigurationError` if a key is missing or is a list."""
        if not NEVER_KEYS.isdisjoint(map(type, keys)):
            self._refuse_key(next(key for key in keys if type(key) in NEVER_KEYS))

    def _refuse_key(self, key: Any) -> NoReturn:
        field = self.store.key
        found = self.store.query_one(both(self.query, {field: key})) or {}
        which = f"document with _id {found['_id']}" if "_id" in found else "a document"
        fault = f"has a list in its key field {field!r}" if key else f"has no key field {field!r}"
        fields = listed_fields(name for name in found if name != "_id")
        raise ConfigurationError(
            f"source {self.store.name}: {which} {fault} (its fields: {fields}). "
            "Set key= on the store."
        )

    def read(self, keys: Sequence[Any]) -> Iterator[SourceDocument]:
        """Return the documents that have these keys, in any order."""
        return chain.from_iterable(map(SourcePage.rows, self.read_pages(keys)))

    def read_pages(self, keys: Sequence[Any]) -> Iterator[SourcePage]:
        """Return the documents of `read`, a page at a time."""
        key_pages = grouper(keys, limits.SOURCE_PAGE)
        pages = chain.from_iterable(self._fetch(some, self.properties) for some in key_pages)
        return starmap(self._source_page, pages)

    def _source_page(self, page: Page, unreadable: str) -> SourcePage:
        page = self.as_given(page)
        has_marks = has_bookkeeping(page)
        if has_marks:
            page = page.where(map(marks.is_live, page.documents))
        keys = column(page.documents, self.store.key)
        revisions = self.revisions.of_documents(page.documents, has_marks)
        digests = self.revisions.digests(page, has_marks, bool(unreadable))
        if has_marks:
            for document in page.documents:
                self._hide_bookkeeping(document)
        sizes = list(map(len, page.encoded))
        self.bytes_read += sum(sizes)
        reasons = [unreadable] * len(keys)
        return SourcePage(keys, revisions, digests, page.documents, reasons, sizes)

    def _hide_bookkeeping(self, document: Document) -> None:
        if self._without_state and "_bt" in document and document.get("state") == "successful":
            del document["state"]
        for name in self.revisions.hidden_fields:
            document.pop(name, None)

    def _fetch(
        self, keys: Sequence[Any], properties: Sequence[str] | None
    ) -> Iterator[tuple[Page, str]]:
        return with_unreadable(self.finder.fetch_pages(keys, self.query, properties))

    def changed(self, ids: Sequence[Any]) -> list[Any]:
        """Return the keys of the documents that a feed has named, if they are in the view."""
        found = list(self.store.by_id(ids, self.query, [self.store.key, *marks.STATE_FIELDS]))
        self._has_changed = True
        self._has_new_failures |= any(map(marks.is_failure, found))
        self.check_keys(list(map(self.key_of, found)))
        return [self.key_of(document) for document in found if marks.is_live(document)]

    def carry_over(self, left_out: int) -> None:
        """Set `left_out` without a scan, given its value before the changes that a feed named."""
        self.left_out = left_out
        if self._has_new_failures or (left_out and self._has_changed):
            failed = {"$or": [{marks.TAG: {"$regex": ":failed$"}}, {"state": "failed"}]}
            found = self.store.query(both(self.query, failed), list(marks.STATE_FIELDS))
            self.left_out = sum(map(marks.is_failure, found))

    def present(self, keys: Sequence[Any]) -> set[Any]:
        """Return the `order_key` of each of these keys that is in the view."""
        pages = self._fetch(keys, [self.store.key, *marks.STATE_FIELDS])
        documents = (document for page, _ in pages for document in page.documents)
        return {order_key(self.key_of(doc)) for doc in documents if marks.is_live(doc)}

    def matching(self, query: Document, fields: Sequence[str] = ()) -> Iterator[Document]:
        """Return the key and these fields of the documents that also match `query`, by key."""
        return self.store.scan(self.store.key, [self.store.key, *fields], both(self.query, query))

    def is_empty(self) -> bool:
        found = self.store.query(self.query, list(marks.STATE_FIELDS))
        return not any(map(marks.is_live, found))

    def problem(self, found: SourceDocument) -> str:
        """Return why nothing can be built from this document, or empty text if it is sound."""
        if found.unreadable:
            return found.unreadable
        if not isinstance(found.revision, str):  # Its date was read, and is its revision.
            return ""
        if found.revision == SHARED_KEY:
            return f"several documents in {self.store.name} have the key {show_key(found.key)}"
        field = self.store.last_updated_field
        date = get_path(found.document, field)
        if date is not None:
            try:
                to_datetime(date)
            except ValueError as error:
                return f"{self.store.name}: {field} of {show_key(found.key)} is unreadable: {error}"
        return ""


def with_unreadable(pages: Iterator[Page]) -> Iterator[tuple[Page, str]]:
    """Yield each page with empty text, and then each undecodable document with the reason."""
    try:
        for page in pages:
            yield page, ""
    except Unreadable as error:
        for document, reason in error.documents:
            yield Page([document], [b""]), reason


def date_of(store: Source, document: Document) -> datetime | None:
    """Return the document's `last_updated`, if it has one that can be read."""
    date = get_path(document, store.last_updated_field)
    if date is None:
        return None
    try:
        return to_datetime(date)
    except ValueError:
        return None
