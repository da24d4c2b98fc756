"""A template's target as builders downstream see it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.enriched.store import EnrichedStore
from prefect_builders.stores.documents.arguments import Criteria, Properties
from prefect_builders.stores.documents.values import Document, both

_LIVE = {marks.TAG: {"$not": re.compile(":(failed|orphan)$")}}


class LiveView(Store):
    """A read-only view of a store, without its failure records and marked orphans.

    Attributes that the view lacks, such as `_collection`, come from the whole store.
    """

    def __init__(self, store: Store, shown: Criteria = _LIVE) -> None:
        self._whole = store
        self._shown = shown
        super().__init__(store.key, store.last_updated_field, store.last_updated_type)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_whole"), name)

    @property
    def name(self) -> str:
        return self._whole.name

    def connect(self, force_reset: bool = False) -> None:
        """The run connects the store."""

    def close(self) -> None:
        """The run closes the store."""

    def count(self, criteria: Criteria = None) -> int:
        return self._whole.count(both(criteria, self._shown))

    def distinct(self, field: str, criteria: Criteria = None, all_exist: bool = False) -> list[Any]:
        return self._whole.distinct(field, both(criteria, self._shown), all_exist)

    def query(  # type: ignore[override]
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Any = None,
        **more: Any,
    ) -> Iterator[Document]:
        live = both(criteria, self._shown)
        return self._whole.query(criteria=live, properties=properties, sort=sort, **more)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise StoreConfigurationError(f"a check may only read {self.name}.")

    update = remove_docs = ensure_index = _refuse


def view_for_checks(target: Store, query: Document | None) -> LiveView:
    """Return what a template's checks see. An enricher's see the whole documents in its query."""
    if isinstance(target, EnrichedStore):
        return LiveView(target.collection, query)
    return LiveView(target)
