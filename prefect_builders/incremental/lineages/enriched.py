"""The items of an enricher."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental.changes.followed import source_role
from prefect_builders.incremental.changes.links import linker
from prefect_builders.incremental.lineages.bundles import Wanted
from prefect_builders.incremental.lineages.lineage import Expected, ReadItem
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.revisions import SHARED_KEY
from prefect_builders.incremental.lineages.source import SourceView, with_unreadable
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.streams import with_twins
from prefect_builders.pages import grouper
from prefect_builders.stores.adapters.enriched.fields import SEEN, EnrichedFields, top_level
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.field_edits import fields_of
from prefect_builders.stores.documents.paths import column
from prefect_builders.stores.documents.values import Document, among, both, order_key

_link = linker(source_role(0))


class EnrichedItems(OneToOne):
    """An item is the inputs of one document, and its revision covers the outputs too.

    The mark has the revision that the write gave the document. So the enricher's own write makes
    nothing stale, and anyone else's change to an input or to an output does.
    """

    projection_name = "reads="

    def __init__(self, source: SourceView, reads: Sequence[str], writes: Sequence[str]) -> None:
        super().__init__(source)
        self._reads = reads
        self._writes = writes

    def _fields(self) -> EnrichedFields:
        return EnrichedFields(self.source.store, self._reads, self._writes)

    def expected_with_fields(
        self, fields: Sequence[str], by_content: bool, near: list[Any] | None
    ) -> Iterator[tuple[Expected, Document]]:
        return _in_order(self._unsorted_rows(fields, near))

    def expected_keys(self) -> Iterator[Expected]:
        keys = chain.from_iterable(keys for keys, _ in self._pages([self.source.store.key], None))
        return map(itemgetter(0), _in_order(zip(keys, repeat(""), repeat({}))))

    def _unsorted_rows(
        self, paths: Sequence[str], near: list[Any] | None
    ) -> Iterator[tuple[Any, str, Document]]:
        """Yield each document's key and revision, and the fields in which the paths lie."""
        fields = self._fields()
        wanted = sorted(top_level(paths))
        for keys, documents in self._pages(fields.names, near):
            found = [fields_of(document, wanted) for document in documents]
            yield from zip(keys, map(fields.revision_of, documents), found, strict=True)

    def _pages(
        self, names: list[str], near: list[Any] | None
    ) -> Iterator[tuple[list[Any], list[Document]]]:
        """Yield pages of keys, with these fields of their documents."""
        store = self.source.store
        criteria = both(self.source.query, among(store.key, near) if near else None)
        for page, _ in with_unreadable(store.with_bson(criteria, names)):
            keys = column(page.documents, store.key)
            self.source.check_keys(keys)
            yield keys, page.documents

    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        yield from self._items([key for key, is_shared in wanted if not is_shared])
        # A scan can meet one document twice while it is being edited, so count them afresh.
        for key in [key for key, is_shared in wanted if is_shared]:
            found = list(self._items([key]))
            if len(found) == 1:
                yield found[0]
            elif found:
                _, stamp, item, _ = found[0]
                name = self.source.store.name
                problem = f"several documents in {name} have the key {show_key(key)}"
                yield key, stamp | {"rev": SHARED_KEY, "read": SHARED_KEY}, item, problem

    def _items(self, keys: Sequence[Any]) -> Iterator[ReadItem]:
        source = self.source
        fields = self._fields()
        for some in grouper(keys, limits.SOURCE_PAGE):
            pages = source.finder.fetch_pages(some, source.query, fields.names)
            for page, unreadable in with_unreadable(pages):
                source.bytes_read += sum(map(len, page.encoded))
                for document, data in zip(*page, strict=True):
                    stamp = _stamp(document, fields.revision_of(document), len(data))
                    yield source.key_of(document), stamp, fields.inputs_of(document), unreadable


def _in_order(rows: Iterable[tuple[Any, str, Document]]) -> Iterator[tuple[Expected, Document]]:
    """Sort keys with their revisions and fields. The documents that share a key are one item."""
    ordered = sort_on_disk(rows, lambda row: order_key(row[0]))
    for key, revision, found in with_twins(grouper(ordered, limits.SOURCE_PAGE), _as_one):
        yield (key, revision, revision is SHARED_KEY), found


def _as_one(twins: list[tuple[Any, str, Document]]) -> list[tuple[Any, str, Document]]:
    key, _, found = twins[0]
    return [(key, SHARED_KEY, found)]


def _stamp(document: Document, revision: str, size: int) -> Document:
    identifier = document.get("_id")
    stamp: Document = {"rev": revision, "read": revision}
    if identifier is not None:
        stamp["from"] = _link(identifier)
    stamp[SEEN] = {"rev": revision, "id": identifier, "size": size}
    return stamp
