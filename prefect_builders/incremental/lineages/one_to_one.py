"""The items of a map or a flat map."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from prefect_builders.incremental.changes.followed import source_role
from prefect_builders.incremental.changes.links import linker
from prefect_builders.incremental.lineages.bundles import Wanted
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem
from prefect_builders.incremental.lineages.revisions import SHARED_KEY
from prefect_builders.incremental.lineages.source import SourcePage, SourceView, date_of
from prefect_builders.incremental.lineages.source_scan import SourceRow, SourceScan
from prefect_builders.incremental.streams import same_key
from prefect_builders.stores.documents.values import Document, among, order_key

_link = linker(source_role(0))


class OneToOne(Lineage):
    """An item is one source document. Its hint says whether its key is shared."""

    def __init__(self, source: SourceView) -> None:
        super().__init__([source])

    @property
    def source(self) -> SourceView:
        return self.sources[0]

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        return map(itemgetter(0), self.expected_with_fields((), by_content, near))

    def expected_with_fields(
        self, fields: Sequence[str], by_content: bool, near: list[Any] | None
    ) -> Iterator[tuple[Expected, Document]]:
        """Yield each row of `expected`, with these fields of its item."""
        only = among(self.source.store.key, near) if near else None
        return _one_for_each_key(SourceScan(self.source, fields, only).rows(by_content))

    def expected_keys(self) -> Iterator[Expected]:
        rows = SourceScan(self.source, (), None).rows_without_revisions()
        return map(itemgetter(0), _one_for_each_key(rows))

    def selected(self, query: Document) -> Iterator[Any]:
        return map(self.source.key_of, self.source.matching(query))

    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        own_keys = [key for key, is_shared in wanted if not is_shared]
        shared_keys = [key for key, is_shared in wanted if is_shared]
        pages = chain(self.source.read_pages(own_keys), self._read_shared(shared_keys))
        return chain.from_iterable(map(self._items, pages))

    def _read_shared(self, keys: list[Any]) -> Iterator[SourcePage]:
        """Yield a page with one document for each key that the scan met more than once."""
        # A scan can meet one document twice while it is being edited, so count them afresh.
        for key in keys:
            found = list(islice(self.source.read([key]), 2))
            if len(found) == 1:
                yield SourcePage.of(found[0])
            elif found:
                yield SourcePage.of(found[0].as_shared())

    def _items(self, page: SourcePage) -> Iterator[ReadItem]:
        stamps: list[Document] = [
            {"rev": revision, "read": digest}
            for revision, digest in zip(page.revisions, page.digests, strict=True)
        ]
        for stamp, document in zip(stamps, page.documents, strict=True):
            if "_id" in document:
                stamp["from"] = _link(document["_id"])
        problems = page.unreadable
        # With a date for its revision, a document has no other problem.
        if str in map(type, page.revisions):
            problems = list(map(self.source.problem, page.rows()))
        return zip(page.keys, stamps, page.documents, problems, strict=True)

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        present = self.source.present(keys)
        return [key for key in keys if order_key(key) not in present]

    def source_dates(self, keys: Sequence[Any]) -> Iterator[tuple[Any, datetime | None]]:
        store = self.source.store
        if not self.source.compare_content:
            for page in self.source.finder.fetch_pages(keys, None, [store.last_updated_field]):
                for document in page.documents:
                    yield self.source.key_of(document), date_of(store, document)


def _one_for_each_key(rows: Iterator[SourceRow]) -> Iterator[tuple[Expected, Document]]:
    last_shared_key = None
    for key, revision, found in rows:
        if revision is not SHARED_KEY:
            yield (key, revision, False), found
        elif not same_key(key, last_shared_key):  # The documents that share it are one item.
            last_shared_key = key
            yield (key, revision, True), found
