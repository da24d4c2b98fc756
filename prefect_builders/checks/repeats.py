"""`unique`, the check that no two documents have the same values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from prefect_builders.checks.documents import (
    distinct,
    fail_for,
    live_documents,
    live_matches,
    require_fields,
)
from prefect_builders.engine.ready_checks import CheckHistory, ReadyCheck
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both, order_key


def unique(*fields: str) -> ReadyCheck:
    """Return a check that no two documents agree in all of these fields.

    A document in which one of them is missing or null is not compared. A list counts as one value.
    The check indexes the fields, so as to find a changed document's twins.
    """
    require_fields("unique", fields)
    return _Unique(fields)


class _Unique(ReadyCheck):
    def __init__(self, fields: Sequence[str]) -> None:
        super().__init__(f"unique({', '.join(fields)})", [])
        self._fields = fields

    def examine(self, target: Store, history: CheckHistory) -> None:
        ids = history.changed_ids(target)
        if ids is None:
            history.index(target, self._fields)
        repeated = self._repeated_keys(self._to_compare(target, ids), target)
        fail_for(repeated, target, f"the same {' and '.join(self._fields)} as another")

    def _values(self, document: Document) -> list[Any] | None:
        """Return the document's values, or None if it is not compared."""
        values = [get_path(document, field) for field in self._fields]
        return None if None in values else values

    def _to_compare(self, target: Store, ids: list[Any] | None) -> Iterable[Document]:
        """Return the documents that may have the same values as one that has changed."""
        if ids is None:
            return live_documents(target, self._fields, None)
        changed = list(filter(None, map(self._values, live_documents(target, self._fields, ids))))
        if any(isinstance(value, list) for values in changed for value in values):
            return live_documents(target, self._fields, None)  # No query is sure to find those.
        alike: dict[Any, Document] = {}
        for some in key_lists(changed):
            columns = zip(self._fields, zip(*some, strict=True), strict=True)
            criteria = [among(field, [*distinct(values).values()]) for field, values in columns]
            for document in live_matches(target, self._fields, both(*criteria)):
                alike[order_key(document["_id"])] = document
        return alike.values()

    def _repeated_keys(self, documents: Iterable[Document], target: Store) -> Iterator[Any]:
        """Yield the keys of the documents that have a twin among these, with twins side by side."""
        rows = (
            (order_key(values), get_path(document, target.key))
            for document in documents
            if (values := self._values(document))
        )
        for _, same_values in groupby(sort_on_disk(rows, itemgetter(0)), itemgetter(0)):
            first_two = list(islice(same_values, 2))
            if len(first_two) == 2:
                yield from (key for _, key in chain(first_two, same_values))
