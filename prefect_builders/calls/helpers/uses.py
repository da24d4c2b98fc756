"""Which items have used which results of `@cached` helpers, so that `prune` can tell what may go.

Format 1 has one document for each item: `format`, `owner`, the item's `key`, and the id of the
`batch` in which the function last had it. A function of one item has batches of one. The document
of a batch's first item also has the batch's `size`, and the helper `calls` that it made.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from prefect_builders.calls.helpers.entries import HelperCall
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.group_key import group_key
from prefect_builders.stores import Store
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_uses"
KEY = "entry"
_as_text = group_key(["owner", "key"], "")


def uses_store(target: Store) -> Store:
    return target.sibling(SUFFIX, KEY)


@dataclass(eq=False)
class BatchUses:
    """The helper calls that one call of the builder's function made for some items of a chunk."""

    positions: Sequence[int]
    calls: set[HelperCall] = field(default_factory=set)
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class UseLog:
    """One builder's documents in the store of uses."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = owner

    def record(self, keys: Mapping[int, Any], batches: Mapping[int, BatchUses]) -> None:
        """Replace the uses of the items with these keys. Both mappings are by position."""
        rows = []
        unused = []
        for position, key in keys.items():
            entry = _as_text([self._owner, key])
            batch = batches.get(position)
            if not (batch and batch.calls):
                unused.append(entry)
                continue
            document = {KEY: entry, "format": FORMAT, "owner": self._owner, "key": key}
            document["batch"] = batch.id
            if position == batch.positions[0]:
                document["size"] = len(batch.positions)
                document["calls"] = [list(call) for call in sorted(batch.calls)]
            rows.append(self._store.encode(document))
        if rows:
            self._store.put(rows)
        if unused:
            self._store.delete(unused)

    def calls_in_use(self) -> Iterator[HelperCall]:
        """Yield the calls of each batch that still has all of its items.

        The calls of any other batch may have been for the item that has gone or changed.
        """
        documents = self._store.scan(
            KEY, ["format", "batch", "size", "calls"], {"owner": self._owner}
        )
        by_batch = itemgetter("batch")
        for _, members in groupby(sort_on_disk(documents, by_batch), by_batch):
            yield from _calls_if_whole(members)


def _calls_if_whole(members: Iterable[Document]) -> list[HelperCall]:
    documents = [checked(member, "the record of uses", FORMAT) for member in members]
    for document in documents:
        if document.get("size") == len(documents):
            return [HelperCall(*call) for call in document["calls"]]
    return []
