"""Listing a source's keys with their revisions, which is all that planning needs of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.encoded import reads_of
from prefect_builders.incremental.lineages.revisions import (
    SHARED_KEY,
    declared_revision,
    has_bookkeeping,
)
from prefect_builders.incremental.lineages.source import NEVER_KEYS, SourceView, with_unreadable
from prefect_builders.incremental.marks import Revision
from prefect_builders.incremental.streams import with_twins
from prefect_builders.pages import grouper
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.paths import column
from prefect_builders.stores.documents.raw_fields import with_fields
from prefect_builders.stores.documents.values import Document, both, order_key

SourceRow = tuple[Any, Revision, Document]
"""A key, its revision, and the fields of its document that were asked for."""


class SourceScan:
    """One pass over a source, in key order.

    Millions of rows pass through here, so they are plain tuples, made a page at a time.

    Parameters
    ----------
    fields : list of str
        The fields that the caller needs of each document, beside its key and revision.
    only : dict, optional
        Criteria that narrow the scan to a few documents.
    """

    def __init__(self, source: SourceView, fields: Sequence[str], only: Document | None) -> None:
        self._source = source
        self._store = source.store
        self._revisions = source.revisions
        self._fields = fields
        self._is_whole = not only
        self._criteria = both(source.query, only)
        self._key_and_date = [source.store.key, source.store.last_updated_field]

    def rows(self, by_content: bool) -> Iterator[SourceRow]:
        """Return each document's row. Rows that share a key have the revision `SHARED_KEY`.

        With `by_content`, a row has the digest of the content in place of the revision.
        """
        if self._is_whole:
            self._source.left_out = 0
        if self._revisions.declared:
            pages = self._declared_pages()
        elif by_content:
            pages = self._content_pages()
        else:
            pages = self._dated_pages()
        return with_twins(pages, _as_shared)

    def rows_without_revisions(self) -> Iterator[SourceRow]:
        """Return the rows of `rows`, in which only a revision of `SHARED_KEY` means anything."""
        if self._revisions.declared and not (self._fields or self._criteria):
            return with_twins(self._key_pages(), _as_shared)
        return self.rows(by_content=False)

    def _scan(self, fields: Sequence[str]) -> Iterator[list[Document]]:
        found = self._store.scan(self._store.key, fields, self._criteria, few=not self._is_whole)
        return grouper(found, limits.SOURCE_PAGE)

    def _keys_of(self, documents: list[Document]) -> list[Any]:
        keys = column(documents, self._store.key)
        self._source.check_keys(keys)
        return keys

    def _count_failures(self, documents: list[Document]) -> None:
        if self._is_whole:
            self._source.left_out += sum(map(marks.is_failure, documents))

    def _bookkeeping_fields(self) -> list[str]:
        """Return the fields by which to tell what a builder upstream has written.

        Asking for them bypasses a covering index, so a whole scan does so only if the store seems
        to have them. If that is wrong, the revisions differ from those of the documents when they
        are read in full, which costs time and nothing else.
        """
        fields = []
        if not self._is_whole or self._store.may_hold(marks.TAG):
            fields += [marks.TAG, marks.WRITTEN]
        if not self._is_whole or self._store.may_hold("_bt"):
            fields += ["_bt", "state", "error"]
        return fields

    # A source that declares its revisions

    def _declared_pages(self) -> Iterator[Iterable[SourceRow]]:
        if not (self._fields or self._criteria):  # A store finds two bare columns quicker.
            for keys, results in self._store.columns([self._store.key, marks.WRITTEN]):
                self._source.check_keys(keys)
                yield zip(keys, map(declared_revision, results), repeat({}))
            return
        for page in self._scan([marks.WRITTEN, *self._fields]):
            revisions = map(self._revisions.of_document, page)
            yield zip(self._keys_of(page), revisions, page, strict=True)

    def _key_pages(self) -> Iterator[Iterable[SourceRow]]:
        for (keys,) in self._store.columns([self._store.key]):
            self._source.check_keys(keys)
            yield zip(keys, repeat(""), repeat({}))

    # By content

    def _content_pages(self) -> Iterator[Iterable[SourceRow]]:
        properties = self._source.properties
        paths = projectable(properties) if properties else None
        if not (self._bookkeeping_fields() or self._source.ignores_date):
            # Only the key and the caller's fields are decoded. A store that cannot gives no page.
            has_given_pages = False
            for keys, encoded in self._store.encoded_by_key(self._criteria, paths):
                has_given_pages = True
                self._source.check_keys(keys)
                reads = reads_of(encoded, self._revisions.id_is_content)
                yield zip(keys, reads, self._fields_in(encoded), strict=False)
            if has_given_pages:
                return
        rows = chain.from_iterable(self._unsorted_content_pages(paths))
        ordered = sort_on_disk(rows, lambda row: order_key(row[0]))
        yield from grouper(ordered, limits.SOURCE_PAGE)

    def _fields_in(self, encoded: list[bytes]) -> Iterable[Document]:
        if not self._fields:
            return repeat({})
        codec = self._store.codec
        if codec.unicode_decode_error_handler == "strict":  # Bad text fails only its own item.
            codec = codec.with_options(unicode_decode_error_handler="replace")
        return with_fields(encoded, self._fields, codec)

    def _unsorted_content_pages(self, paths: list[str] | None) -> Iterator[Iterable[SourceRow]]:
        names = {path.partition(".")[0] for path in self._fields}
        for stored, unreadable in with_unreadable(self._store.with_bson(self._criteria, paths)):
            page = self._source.as_given(stored)
            has_marks = has_bookkeeping(page)
            if has_marks:
                self._count_failures(page.documents)
                page = page.where(map(marks.is_live, page.documents))
            keys = self._keys_of(page.documents)
            digests = self._revisions.digests(page, has_marks, bool(unreadable))
            fields = [{name: doc[name] for name in names if name in doc} for doc in page.documents]
            yield zip(keys, digests, fields, strict=True)

    # By date

    def _dated_pages(self) -> Iterator[Iterable[SourceRow]]:
        bookkeeping = self._bookkeeping_fields()
        more_fields = [*self._fields, *bookkeeping]
        is_dotted = any("." in path for path in self._key_and_date)
        if more_fields or self._criteria or self._source.compare_content or is_dotted:
            for page in self._scan([*self._key_and_date, *more_fields]):
                yield self._rows_of_documents(page, may_have_marks=bool(bookkeeping))
        else:  # A store finds two bare columns quicker.
            for keys, dates in self._store.columns(self._key_and_date):
                yield self._rows_of_columns(keys, dates)

    def _rows_of_columns(self, keys: list[Any], dates: list[Any]) -> Iterable[SourceRow]:
        if self._revisions.are_revisions(dates) and NEVER_KEYS.isdisjoint(map(type, keys)):
            return zip(keys, dates, repeat({}))
        key_field, date_field = self._key_and_date
        page = [{key_field: key, date_field: date} for key, date in zip(keys, dates, strict=True)]
        return self._rows_of_documents(page, may_have_marks=False)

    def _rows_of_documents(self, page: list[Document], may_have_marks: bool) -> Iterable[SourceRow]:
        keys = self._keys_of(page)
        dates = column(page, self._store.last_updated_field)
        has_marks = may_have_marks and any(marks.FIELD in doc or "_bt" in doc for doc in page)
        if not has_marks and self._revisions.are_revisions(dates):
            return zip(keys, dates, page, strict=True)

        everything = zip(keys, dates, page, strict=True)
        live = [(key, date, doc) for key, date, doc in everything if marks.is_live(doc)]
        if len(live) < len(page):
            self._count_failures(page)
        # Where the content is part of the revision, the whole document has to be read.
        to_read = [key for key, date, _ in live if self._source.compare_content or date is None]
        read = {order_key(found.key): found.revision for found in self._source.read(to_read)}
        rows = []
        for key, _, document in live:
            revision = read.get(order_key(key)) if read else None
            rows.append((key, revision or self._revisions.of_document(document), document))
        return rows


def _as_shared(twins: list[SourceRow]) -> list[SourceRow]:
    return [(key, SHARED_KEY, fields) for key, _, fields in twins]
