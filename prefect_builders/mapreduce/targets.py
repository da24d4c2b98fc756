"""The targets of a map-reduce's two phases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from prefect_builders.incremental.encoded import with_common_mark
from prefect_builders.incremental.failures import FailureLog
from prefect_builders.incremental.manifest.record import is_first_owner
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.older_formats import marks as older_marks
from prefect_builders.incremental.target.flat import FlatTarget
from prefect_builders.incremental.target.keyed import Built, Output, StoredReads, Target
from prefect_builders.mapreduce.pairs import BY_KEY, may_have_lost_decimals
from prefect_builders.mapreduce.partials import PartialsStore
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document, order_key

_OLDER_TAGS = tuple(f"{number}:" for number in older_marks.FORMATS)
_MATCHES_NO_SOURCE = "#decimals"


class PairsTarget(FlatTarget):
    """The store of pairs, as the map phase's target."""

    def prepare(self, by_content: bool = False) -> None:
        super().prepare(by_content)
        self.store.prepare(BY_KEY, unique=False)

    def rows_for(self, key: Any, processed: Any, mark: Document) -> list[Encoded]:
        if not (isinstance(processed, list) and is_first_owner(self.owner)):
            return super().rows_for(key, processed, mark)
        return with_common_mark(
            self.store, processed, {**mark, "source": key, "of": len(processed)}
        )

    def in_the_way(
        self, outputs: Sequence[Output], take_over: bool, log: FailureLog, tag: Tag
    ) -> dict[int, str]:
        # A pair's `_id` has the key of its source, so only another builder's pair can have it too.
        return super().in_the_way(outputs, take_over, log, tag) if self.shared else {}

    def may_collide(self, keys: Iterator[Any]) -> bool:
        return False  # A pair's `_id` has the key of its source.

    def built(self, by_content: bool = False) -> Iterator[Built]:
        for page in pages(super().built(by_content)):
            yield from self._stale_if_decimals_were_lost(page)

    def built_for(self, keys: Sequence[Any], reads: StoredReads | None = None) -> Iterator[Built]:
        return iter(self._stale_if_decimals_were_lost(list(super().built_for(keys))))

    def _stale_if_decimals_were_lost(self, rows: list[Built]) -> list[Built]:
        """Have a source mapped again if only that can tell which kind of decimal it emits."""
        older = [key for key, _, tag in rows if tag.startswith(_OLDER_TAGS)]
        if not older:
            return rows
        found = self.documents(older)
        stale = {order_key(key) for key, pair in found if may_have_lost_decimals(pair)}
        return [
            (key, _MATCHES_NO_SOURCE if order_key(key) in stale else revision, tag)
            for key, revision, tag in rows
        ]


class TotalsTarget(Target):
    """The user's target, as the reduce phase's. A key's buckets go when its document does."""

    def __init__(self, store: Store, partials: PartialsStore) -> None:
        super().__init__(store)
        self._partials = partials

    def close(self) -> None:
        super().close()
        self._partials.store.close()

    def delete(self, keys: Sequence[Any]) -> None:
        self._partials.forget(keys)  # first, so that a kill cannot leave them behind
        super().delete(keys)
