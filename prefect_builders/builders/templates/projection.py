"""One target document for each key, joined from several sources."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from prefect_builders.builders.templates.template import Template, enclose
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineage import Expected, Item, Lineage, in_bundles
from prefect_builders.incremental.source import SHARED_KEY, Source, date_of
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, get_path, order_key


class Join(Lineage):
    """An item has one document or None for each source."""

    def expected(self) -> Iterator[Expected]:
        def numbered(number: int, source: Source) -> Iterator[tuple[Any, ...]]:
            return ((order_key(key), key, number, revision) for key, revision, _ in source.rows())

        streams = [numbered(*pair) for pair in enumerate(self.sources)]
        for _, group in groupby(heapq.merge(*streams, key=itemgetter(0)), itemgetter(0)):
            rows = list(group)
            yield rows[0][1], marks.combined([row[2:] for row in rows]), None

    def selected(self, query: Document) -> Iterator[Any]:
        streams = [map(source.key_of, source.matching(query)) for source in self.sources]
        return heapq.merge(*streams, key=order_key)

    def weight(self, hint: Any) -> int:
        return len(self.sources)

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[Item]:
        def read_all(bundle: Sequence[tuple[Any, Any]]) -> Iterator[tuple[Any, ...]]:
            keys = [key for key, _ in bundle]
            return ((n, *row) for n, source in enumerate(self.sources) for row in source.read(keys))

        for _, found in in_bundles(wanted, self.weight, read_all):
            by_key: dict[Any, list[tuple[Any, ...]]] = {}
            for row in found:
                by_key.setdefault(order_key(row[1]), []).append(row)
            yield from map(self._item, by_key.values())

    def _item(self, rows: list[tuple[Any, ...]]) -> Item:
        documents: list[Document | None] = [None] * len(self.sources)
        numbers, revisions, problem = [row[0] for row in rows], [], ""
        for number, key, revision, document, _ in rows:
            revision = SHARED_KEY if numbers.count(number) > 1 else revision
            problem = problem or self.sources[number].problem(key, revision, document)
            documents[number] = document
            revisions.append((number, revision))
        return rows[0][1], marks.combined(revisions), documents, problem

    def leftovers(self, keys: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        present = set().union(*(source.present(keys) for source in self.sources))
        return [key for key in keys if order_key(key) not in present], []


class ProjectionBuilder(Template):
    """Joins several sources by key. Where two give the same field, the later source wins.

    Parameters
    ----------
    source_stores : list of Store
        A key that any of them has gets a target document.
    target_store : Store
        Its documents get the newest `last_updated` of their sources.
    fields_to_project : list, optional
        For each source, a list of fields or a dict from target field to source field.
        An empty one takes every field.
    query_by_key : list, optional
        Build only these keys.
    **kwargs
        As for every `Template`, but for `query` and `projection`.
    """

    def __init__(
        self,
        source_stores: Sequence[Store],
        target_store: Store,
        fields_to_project: Sequence[Sequence[str] | Mapping[str, str]] | None = None,
        query_by_key: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(source_stores, Sequence) or not source_stores:
            raise ConfigurationError("source_stores must be a list of stores.")
        fields = [{}] * len(source_stores) if fields_to_project is None else fields_to_project
        if len(fields) != len(source_stores) or any(isinstance(each, str) for each in fields):
            raise ConfigurationError(
                f"fields_to_project needs a list or a dict for each of the {len(source_stores)} "
                f"sources, and is {fields_to_project!r}."
            )
        self.mappings = [dict(f) if isinstance(f, Mapping) else {n: n for n in f} for f in fields]
        self.query_by_key = query_by_key
        super().__init__(source_stores, target_store, None, None, **kwargs)

    def build_lineage(self) -> Lineage:
        def view(store: Store, mapping: dict[str, str]) -> Source:
            query = {store.key: {"$in": list(self.query_by_key)}} if self.query_by_key else None
            return Source(store, query, list(mapping.values()), self.compare_content)

        return Join(list(map(view, self.sources, self.mappings)), self.target)

    def build_envelope(self, item: list[Document | None]) -> Document:
        found = [(store, doc) for store, doc in zip(self.sources, item, strict=True) if doc]
        envelope = {self.target.key: get_path(found[0][1], found[0][0].key)}
        if dates := [date for store, document in found if (date := date_of(store, document))]:
            envelope[self.target.last_updated_field] = max(dates)
        return envelope

    def unary_function(self, item: list[Document | None]) -> Document:
        joined: Document = {}
        for store, mapping, document in zip(self.sources, self.mappings, item, strict=True):
            if document and mapping:
                joined = enclose(joined, {n: get_path(document, p) for n, p in mapping.items()})
            elif document:
                if "_bt" in document and document.get("state") == "successful":
                    del document["state"]  # a builder's, which must not hide another source's own
                document.pop(store.last_updated_field, None)
                joined |= document
        return joined
