"""The items of a builder that joins several sources by key."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import source_role
from prefect_builders.incremental.changes.links import linker
from prefect_builders.incremental.lineages.bundles import Wanted, in_bundles
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem
from prefect_builders.incremental.lineages.source import SourceDocument, SourceView
from prefect_builders.incremental.lineages.source_scan import SourceScan
from prefect_builders.stores.documents.values import Document, among, order_key


class _NumberedDocument(NamedTuple):
    """One document of an item, with the number of its source."""

    number: int
    found: SourceDocument
    size: int


class Join(Lineage):
    """An item is a list with one document, or None, for each source."""

    outlives_documents = True

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        def rows_of(number: int, source: SourceView) -> Iterator[tuple[Any, Any, int, Any]]:
            only = among(source.store.key, near) if near else None
            rows = SourceScan(source, (), only).rows(by_content)
            return ((order_key(key), key, number, revision) for key, revision, _ in rows)

        by_key = itemgetter(0)
        streams = [rows_of(number, source) for number, source in enumerate(self.sources)]
        for _, group in groupby(heapq.merge(*streams, key=by_key), by_key):
            rows = list(group)
            _, key, _, _ = rows[0]
            revisions = [(number, revision) for _, _, number, revision in rows]
            yield key, _read_of(revisions) if by_content else marks.combined(revisions), None

    def selected(self, query: Document) -> Iterator[Any]:
        streams = [map(source.key_of, source.matching(query)) for source in self.sources]
        return heapq.merge(*streams, key=order_key)

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        present: set[Any] = set()
        for source in self.sources:
            present |= source.present(keys)
        return [key for key in keys if order_key(key) not in present]

    def weight(self, hint: Any) -> int:
        return len(self.sources)

    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        for _, parts in in_bundles(wanted, self.weight, self._read_parts):
            by_key: dict[Any, list[_NumberedDocument]] = {}
            for part in parts:
                by_key.setdefault(order_key(part.found.key), []).append(part)
            yield from map(self._item, by_key.values())

    def _read_parts(self, bundle: Wanted) -> Iterator[_NumberedDocument]:
        keys = [key for key, _ in bundle]
        for number, source in enumerate(self.sources):
            for found in source.read(keys):
                yield _NumberedDocument(number, found, found.size)

    def _item(self, parts: list[_NumberedDocument]) -> ReadItem:
        documents: list[Document | None] = [None] * len(self.sources)
        numbers = [part.number for part in parts]
        revisions = []
        digests = []
        links = []
        problem = ""
        for number, found, _ in parts:
            if numbers.count(number) > 1:
                found = found.as_shared()
            problem = problem or self.sources[number].problem(found)
            documents[number] = found.document
            revisions.append((number, found.revision))
            digests.append((number, found.digest))
            if "_id" in found.document:
                links.append(linker(source_role(number))(found.document["_id"]))
        stamp = {"rev": marks.combined(revisions), "read": _read_of(digests), "from": links}
        return parts[0].found.key, stamp, documents, problem


def _read_of(numbered_reads: Sequence[tuple[int, Any]]) -> str:
    """Return an item's `read`, given each source's number with the `read` of its document."""
    numbers, reads = zip(*numbered_reads, strict=True)

    def combine(digests: list[str]) -> str:
        return marks.combined(list(zip(numbers, digests, strict=True)))

    return marks.combined_read(reads, combine)
