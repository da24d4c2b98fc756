"""The engine's large reads on a SQLite collection, a page at a time and with little decoding."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from prefect_builders import limits
from prefect_builders.pages import grouper
from prefect_builders.stores.bson_store import BSONStore
from prefect_builders.stores.documents.arguments import Criteria, as_criteria
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Page
from prefect_builders.stores.documents.paths import column
from prefect_builders.stores.documents.raw_fields import with_fields
from prefect_builders.stores.documents.values import Document, equality_keys, order_key
from prefect_builders.stores.local.matcher import Matcher, matcher
from prefect_builders.stores.local.sqlite_collection import Collection, decoded
from prefect_builders.stores.local.sqlite_indexes import lookups


class BulkReads(BSONStore):
    """Quicker forms of the reads that need no query, for a store that gives its BSON as it is."""

    @property
    @abstractmethod
    def _documents(self) -> Collection: ...

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        if criteria:
            yield from super().columns(fields, criteria)
            return
        rows = chain.from_iterable(self._unsorted_rows(fields))
        ordered = sort_on_disk(rows, key=lambda row: order_key(row[0]))
        for page in grouper(ordered, limits.COLUMN_ROWS):
            yield list(map(list, zip(*page, strict=True)))

    def _unsorted_rows(self, fields: Sequence[str]) -> Iterator[Iterator[tuple[Any, ...]]]:
        for encoded in self._documents.encoded_pages(self.key, None):
            documents = with_fields(encoded, fields, CODEC)
            yield zip(*[column(documents, field) for field in fields], strict=True)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        if paths is None and list(criteria or ()) == [self.key]:
            criteria = as_criteria(criteria)
            match = matcher(criteria)
            keys = dict(lookups(criteria)).get(self.key)
            if keys and criteria[self.key] == {"$in": keys}:
                return self._with_keys(keys, match)
        return super().with_bson(criteria, paths)

    def _with_keys(self, keys: list[Any], match: Matcher) -> Iterator[Page]:
        """Yield the documents that match a query for these keys. Usually the keys show that."""
        wanted = set(equality_keys(keys))
        candidates = self._documents.encoded_pages(self.key, keys)
        for page in chain.from_iterable(map(decoded, candidates)):
            if wanted.issuperset(equality_keys(column(page.documents, self.key))):
                yield page
            else:
                yield page.where(map(match, page.documents))

    def may_hold(self, field: str) -> bool:
        top = field.partition(".")[0]
        indexed = chain.from_iterable(self._documents.indexes())
        if any(path.partition(".")[0] == top for path in indexed):
            return True
        return any(top in document for document in self._documents.first_and_last())
