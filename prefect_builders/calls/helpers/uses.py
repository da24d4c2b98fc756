"""Which items have used which results of `@cached` helpers, so that `prune` can tell what may go.

Format 1 has one document for each item: `format`, `owner`, the item's `key`, and the id of the
`batch` in which the function last had it. A function of one item has batches of one. The document
of a batch's first item also has the batch's `size`, and the helper `calls` that it made.

With `cache_on`, one call serves every item with that input, and may outlive the item that it was
made for. So its entry in the cache has `batch`, `size` and `calls` too.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from prefect_builders.calls.helpers.entries import HelperCall
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.group_key import group_key
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_uses"
KEY = "entry"
_FIELDS = ["format", "batch", "size", "calls"]
_as_text = group_key(["owner", "key"], "")


def uses_store(target: Store) -> Store:
    return target.sibling(SUFFIX, KEY)


@dataclass(eq=False)
class BatchUses:
    """The helper calls that one call of the builder's function made for some items of a chunk."""

    positions: Sequence[int]
    calls: set[HelperCall] = field(default_factory=set)
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def fields_for(self, position: int) -> Document:
        """Return what is stored for one member of the batch. It is empty if no helper was used."""
        if not self.calls:
            return {}
        fields: Document = {"batch": self.id}
        if position == self.positions[0]:
            fields["size"] = len(self.positions)
            fields["calls"] = [list(call) for call in sorted(self.calls)]
        return fields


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
            rows.append(self._store.encode(document | batch.fields_for(position)))
        if rows:
            self._store.put(rows)
        if unused:
            self._store.delete(unused)

    def calls_in_use(self) -> Iterator[HelperCall]:
        """Yield the calls that the builder's items have made."""
        return _calls_of_whole_batches(self._store.scan(KEY, _FIELDS, {"owner": self._owner}))


def calls_behind(results: Store, entries: Iterable[str]) -> Iterator[HelperCall]:
    """Yield the calls that went into these entries of the cache. An entry may be given twice."""
    found = (results.fetch(list(set(page)), None, _FIELDS) for page in pages(entries))
    documents = (document for document, _ in chain.from_iterable(found))
    return _calls_of_whole_batches(each for each in documents if each.get("batch"))


def _calls_of_whole_batches(documents: Iterable[Document]) -> Iterator[HelperCall]:
    """Yield the calls of each batch that still has all of its members.

    The calls of any other batch may have been for the member that has gone or changed.
    """
    by_batch = itemgetter("batch")
    for _, batch in groupby(sort_on_disk(documents, by_batch), by_batch):
        members = {each[KEY]: checked(each, "the record of uses", FORMAT) for each in batch}
        for member in members.values():
            if member.get("size") == len(members):
                yield from (HelperCall(*call) for call in member["calls"])
