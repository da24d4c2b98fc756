"""The common part of the targets whose marks are not in their documents."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from prefect_builders.stores.base import Store
from prefect_builders.stores.bson_store import BSONStore
from prefect_builders.stores.documents.arguments import Criteria, Order, Properties
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import Page
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Feed, NoFeed


class MarksApart(BSONStore):
    """A target that answers the planner's reads from a store of marks, and writes elsewhere too."""

    @property
    @abstractmethod
    def _marks(self) -> Store:
        """The store that has a document with a mark for each of the target's keys."""

    @property
    def codec(self) -> Codec:
        return self._marks.codec

    def count(self, criteria: Criteria = None) -> int:
        return self._marks.count(criteria)

    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        return self._marks.query(criteria, properties, sort, skip=skip, limit=limit)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        return self._marks.with_bson(criteria, paths)

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        return self._marks.columns(fields, criteria)

    def exists(self) -> bool:
        return self._marks.exists()

    def feed(self) -> Feed | NoFeed:
        return self._marks.feed()

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        return self._marks.ensure_index(key, unique)
