"""The items of a builder that joins several sources by key."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import source_role
from prefect_builders.incremental.changes.links import linker
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem, in_bundles
from prefect_builders.incremental.lineages.source import SourceDocument, SourceView
from prefect_builders.incremental.lineages.source_scan import SourceScan
from prefect_builders.stores.documents.values import Document, among, order_key

Numbered = tuple[int, SourceDocument, int]
"""The number of a source, one of its documents, and that document's size."""


class Join(Lineage):
    """An item has one document or None for each source."""

    outlives_documents = True

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        def numbered(number: int, source: SourceView) -> Iterator[tuple[Any, ...]]:
            only = among(source.store.key, near) if near else None
            rows = SourceScan(source, (), only).rows(by_content)
            return ((order_key(key), key, number, revision) for key, revision, _ in rows)

        streams = [numbered(*pair) for pair in enumerate(self.sources)]
        for _, group in groupby(heapq.merge(*streams, key=itemgetter(0)), itemgetter(0)):
            rows = list(group)
            pairs = [row[2:] for row in rows]
            yield rows[0][1], _read_of(pairs) if by_content else marks.combined(pairs), None

    def selected(self, query: Document) -> Iterator[Any]:
        streams = [map(source.key_of, source.matching(query)) for source in self.sources]
        return heapq.merge(*streams, key=order_key)

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        present = set[Any]().union(*(source.present(keys) for source in self.sources))
        return [key for key in keys if order_key(key) not in present]

    def weight(self, hint: Any) -> int:
        return len(self.sources)

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[ReadItem]:
        def read_all(bundle: Sequence[tuple[Any, Any]]) -> Iterator[Numbered]:
            keys = [key for key, _ in bundle]
            for number, source in enumerate(self.sources):
                yield from ((number, found, found.size) for found in source.read(keys))

        for _, rows in in_bundles(wanted, self.weight, read_all):
            by_key: dict[Any, list[Numbered]] = {}
            for row in rows:
                by_key.setdefault(order_key(row[1].key), []).append(row)
            yield from map(self._item, by_key.values())

    def _item(self, rows: list[Numbered]) -> ReadItem:
        documents: list[Document | None] = [None] * len(self.sources)
        numbers, revisions, digests, problem = [row[0] for row in rows], [], [], ""
        for number, found, _ in rows:
            found = found.as_shared() if numbers.count(number) > 1 else found
            problem = problem or self.sources[number].problem(found)
            documents[number] = found.document
            revisions.append((number, found.revision))
            digests.append((number, found.digest))
        links = [
            linker(source_role(number))(found.document["_id"])
            for number, found, _ in rows
            if "_id" in found.document
        ]
        stamp = {"rev": marks.combined(revisions), "read": _read_of(digests), "from": links}
        return rows[0][1].key, stamp, documents, problem


def _read_of(pairs: Sequence[tuple[Any, ...]]) -> str:
    """The `read` of an item, from the number of each source and the `read` of its document."""
    numbers, reads = zip(*pairs, strict=True)
    return marks.combined_read(
        reads, lambda digests: marks.combined(list(zip(numbers, digests, strict=True)))
    )
