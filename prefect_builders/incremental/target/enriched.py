"""An enricher's target."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from prefect_builders.incremental.target.keyed import Target
from prefect_builders.skip import SKIP
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.documents.paths import set_path
from prefect_builders.stores.documents.values import Document, order_key


class EnrichedTarget(Target):
    """A target whose documents are the application's, so that `SKIP` can only mean no fields."""

    def documents_for(self, key: Any, processed: Any, mark: Document) -> list[Document]:
        if processed is SKIP:
            processed = {}
            set_path(processed, self.store.key, key)
            processed["_bt"] = datetime.now(UTC)
        return super().documents_for(key, processed, mark)


def with_results(
    target: Target, found: Iterable[tuple[Any, Document]]
) -> Iterable[tuple[Any, Document]]:
    """Return a page of any target's items and documents, each document with the item's result.

    An enricher's documents are only marks, so they are given the values that the collection has.
    """
    if not isinstance(target.store, EnrichedStore):
        return found
    marked = list(found)
    outputs = target.store.outputs_by_key([key for key, _ in marked])
    return [(key, document | outputs.get(order_key(key), {})) for key, document in marked]
