"""Items that other code, or a full rebuild, built from the same input with the same result.

Only the tag of such an item is out of date. A refactoring leaves millions of them, so they are
recorded a batch at a time, in `<target>._confirmations`:

    format              1
    owner, fingerprint  those of `tag`
    tag                 the tag that the items would have been written with
    first, last         the least and the greatest of their keys
    items               a list of `{"over": <the tag that they have>, "keys": [...]}`

A confirmation counts only while the item has the tag in `over`, so it never covers a document that
was written later, or restored from a backup. Losing one costs only the work of computing again.
"""

from __future__ import annotations

import heapq
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.marks import Tag
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.values import Document, equality_keys, order_key

FORMAT = 1
SUFFIX = "_confirmations"
KEY = "_id"

Row = tuple[Any, Any, str]
"""An item's key, its revision and its tag."""


class Confirmations:
    """The confirmations of one target. To a login that may not read them, there are none."""

    def __init__(self, target: Store) -> None:
        self.store = target.sibling(SUFFIX, KEY)

    def add(self, tag: str, keys_by_old_tag: Mapping[str, list[Any]]) -> None:
        """Record that these items, which have the old tags, count as having `tag`."""
        old_tags: dict[Any, str] = {}
        for old_tag, keys in keys_by_old_tag.items():
            old_tags.update(dict.fromkeys(equality_keys(keys), old_tag))
        for keys in key_lists(list(chain.from_iterable(keys_by_old_tag.values()))):
            record = _record(tag, keys, old_tags)
            self.store.put([self.store.encode(record)], new=True)

    def applied(self, rows: Iterator[Row], tag: Tag) -> Iterator[Row]:
        """Return the rows, which are in key order, with the tags that are confirmed for this code.

        `tag` is that of the run which asks.
        """
        criteria = {"owner": tag.owner, "fingerprint": tag.fingerprint}
        with suppress(StoreConfigurationError):
            if self.store.query_one(criteria, [KEY]):
                outlines = self.store.scan("first", [KEY, "last"], criteria)
                window = _Window(self.store, outlines, tag.run)
                return chain.from_iterable(map(window.applied, pages(rows)))
        return rows

    def drop_outdated(self, tag: Tag, was_full: bool) -> None:
        """Remove what a run that has left nothing stale, and wrote `tag`, has made needless."""
        outdated: Document = {"fingerprint": {"$ne": tag.fingerprint}}
        if was_full:
            of_this_run = f"^{marks.FORMAT}:{tag.owner}:{tag.fingerprint}:{tag.run}:"
            outdated = {"tag": {"$not": {"$regex": of_this_run}}}
        with suppress(StoreConfigurationError):
            self.store.remove_docs({"owner": tag.owner, **outdated})

    def clear(self, owner: str) -> None:
        """Remove all of one builder's confirmations."""
        with suppress(StoreConfigurationError):
            self.store.remove_docs({"owner": owner})


def _record(tag: str, keys: list[Any], old_tags: Mapping[Any, str]) -> Document:
    by_old_tag = defaultdict[str, list[Any]](list)
    for key, comparable in zip(keys, equality_keys(keys), strict=True):
        by_old_tag[old_tags[comparable]].append(key)
    ordered = sorted(keys, key=order_key)
    parts = marks.parse_tag(tag)
    return {
        KEY: secrets.token_hex(12),
        "format": FORMAT,
        "owner": parts.owner,
        "fingerprint": parts.fingerprint,
        "tag": tag,
        "first": ordered[0],
        "last": ordered[-1],
        "items": [{"over": old_tag, "keys": some} for old_tag, some in by_old_tag.items()],
    }


class _Window:
    """Holds in memory only the confirmations whose range of keys a scan is passing through.

    `outlines` has the id, `first` and `last` of each confirmation, in the order of `first`.
    """

    def __init__(self, store: Store, outlines: Iterator[Document], run: str) -> None:
        self._store = store
        self._outlines = outlines
        self._next = next(outlines, None)
        self._run = run
        self._new_tags: dict[tuple[Any, str], str] = {}
        """The confirmed tag, by the `equality_key` of an item and the tag that it has."""
        self._held: list[tuple[Any, str, list[tuple[Any, str]]]] = []
        """A heap of each confirmation's last key, its id, and its entries in `_new_tags`."""

    def applied(self, page: list[Row]) -> Iterator[Row]:
        keys, revisions, tags = zip(*page, strict=True)
        self._move_to(order_key(keys[0]), order_key(keys[-1]))
        entries = zip(equality_keys(keys), tags, strict=True)
        return zip(keys, revisions, list(map(self._new_tags.get, entries, tags)), strict=True)

    def _move_to(self, first: Any, last: Any) -> None:
        while self._held and self._held[0][0] < first:
            _, _, entries = heapq.heappop(self._held)
            for entry in entries:
                self._new_tags.pop(entry, None)
        ids = []
        while self._next and order_key(self._next["first"]) <= last:
            if order_key(self._next["last"]) >= first:
                ids.append(self._next[KEY])
            self._next = next(self._outlines, None)
        for record, _ in self._store.fetch(ids):
            self._hold(checked(record, self._store.name, FORMAT))

    def _hold(self, record: Document) -> None:
        entries: list[tuple[Any, str]] = []
        for group in record["items"]:
            entries += zip(equality_keys(group["keys"]), repeat(group["over"]))
        # A full rebuild that is resumed skips what has its own run's tag, so that one must win.
        if marks.parse_tag(record["tag"]).run != self._run:
            entries = [entry for entry in entries if entry not in self._new_tags]
        self._new_tags.update(dict.fromkeys(entries, record["tag"]))
        heapq.heappush(self._held, (order_key(record["last"]), record[KEY], entries))
