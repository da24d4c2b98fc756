"""The wrapper for maggma's `GridFSStore`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_criteria,
    as_order,
    as_projection,
)
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.local.matcher import matcher
from prefect_builders.stores.local.projection import projector, sort_key
from prefect_builders.stores.maggma.wrappers import MethodWrapper
from prefect_builders.stores.mongo.store import MongoStore


class GridFSWrapper(MethodWrapper):
    """maggma's `GridFSStore`, which can search only the fields that it copies to its metadata."""

    @property
    def identity(self) -> str:
        return f"{super().identity}.files"

    def exists(self) -> bool:
        return self.sibling("files", "_id").exists()

    def check_as_target(self) -> None:
        if self.key == "_id":
            raise StoreConfigurationError(
                f"{self.name}: with the key '_id', each write to a GridFSStore removes all its "
                "other files. Set key= on the store."
            )

    def _index_on_server(self, server: MongoStore, field: str) -> None:
        server.sibling("files", "_id").ensure_index(f"metadata.{field}")

    def count(self, criteria: Criteria = None) -> int:
        searchable, rest = self._split(criteria)
        return sum(1 for _ in self.query(criteria)) if rest else super().count(searchable)

    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        searchable, rest = self._split(criteria)
        docs: Any = filter(matcher(rest), map(self._with_time, super().query(searchable)))
        if order := as_order(sort):
            docs = sorted(docs, key=lambda doc: sort_key(doc, order))
        project = projector(as_projection(properties))
        stop = skip + limit if limit else None
        yield from map(project, islice(docs, skip, stop))

    def remove_docs(self, criteria: Document) -> None:
        searchable, rest = self._split(criteria)
        if not rest:
            return super().remove_docs(searchable)
        keys = [get_path(doc, self.key) for doc in self.query(criteria, [self.key])]
        for key in keys:
            super().remove_docs({self.key: {"$eq": key}})
        return None

    def _split(self, criteria: Criteria) -> tuple[Document, Document]:
        """Return the conditions that the server can test, and those left to test here."""
        known = {self.key, self.last_updated_field, *self.wrapped.searchable_fields}
        searchable = {}
        rest = {}
        for field, condition in as_criteria(criteria).items():
            if field in known or field.startswith("metadata."):
                searchable[field] = condition
            else:
                rest[field] = condition
        return searchable, rest
