"""The buckets of a map-reduce's common keys, stored in `<target>._partials_<id>`.

Format 1 has one document for each bucket. `buckets.py` says what those are.

    _id         text that names the owner, the key, the level and, below the root, the first source
    format      1
    of          text that names the owner and the key
    key         the key
    code        the fingerprint of the reduce phase that combined it
    ids         in a leaf: the `_id`s of its pairs
    results     in a leaf: the digests of those pairs
    children    in a branch or the root: for each child, its first source, its number of pairs, the
                sum of their digests, their newest date, and its packed value or null

A bucket is used only if it has the checksum that its parent expects, and the root only if it has
the revision in the target's mark. So a bucket that is lost, or left by a killed or a slower run,
costs one reading of all the key's pairs, and nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.group_key import group_key
from prefect_builders.incremental.reads.active_guard import under
from prefect_builders.mapreduce.buckets import LEAF, ROOT, Bucket, Partial
from prefect_builders.mapreduce.pairs import PAIRS_PREFIX
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document, among, order_key

FORMAT = 1
KEY = "_id"
_key_text = group_key(["owner", "key"], "")
_bucket_id = group_key(["owner", "key", "level", "first"], "")


def suffix_beside(pairs_suffix: str) -> str:
    """Return the suffix of the store of buckets that goes with a store of pairs."""
    return pairs_suffix.replace(PAIRS_PREFIX, "_partials_")


class OutdatedBuckets(Exception):
    """A key's stored buckets are missing, or are not those of its result in the target."""


class ChangedPair(NamedTuple):
    """A pair that the feed has named. `place` is the `order_key` of its source."""

    place: Any
    id: str


class ChangedLeaf(NamedTuple):
    """A leaf that has to be combined again, with the `_id`s of the changed pairs in its range."""

    leaf: Bucket
    changed_ids: list[str]


class PartialsStore:
    """One builder's buckets. To a login that may not use their store, there are none."""

    def __init__(self, store: Store, owner: str) -> None:
        self.store = store
        self._owner = owner

    def id_of(self, key: Any, level: int, first: Any = None) -> str:
        text: str = _bucket_id([self._owner, key, level, None if level == ROOT else first])
        return text

    def roots(self, keys: Sequence[Any], code: str) -> list[tuple[Any, Bucket]]:
        """Return those of the keys that have a root made by this code, each with its root."""
        found = self._documents([self.id_of(key, ROOT) for key in keys], code)
        return [(document["key"], _as_bucket(document, ROOT)) for document in found]

    def child(self, key: Any, partial: Partial, code: str) -> Bucket:
        """Return the bucket that a partial result stands for, or raise `OutdatedBuckets`."""
        for document in self._documents([self.id_of(key, partial.level, partial.first)], code):
            bucket = _as_bucket(document, partial.level)
            bucket.first = partial.first
            if bucket.checksum().total == partial.total:
                return bucket
        raise OutdatedBuckets

    def _documents(self, ids: list[str], code: str) -> Iterator[Document]:
        with suppress(StoreConfigurationError):
            for document, _ in self.store.fetch(ids):
                if checked(document, self.store.name, FORMAT)["code"] == code:
                    yield document

    def encode(self, key: Any, bucket: Bucket, code: str) -> Encoded:
        document = {
            KEY: self.id_of(key, bucket.level, bucket.first),
            "format": FORMAT,
            "of": _key_text([self._owner, key]),
            "key": key,
            "code": code,
            "ids": bucket.ids,
            "results": bucket.results,
            "children": _stored_children(bucket.children),
        }
        return self.store.encode(document)

    def with_buckets(self, keys: Sequence[Any]) -> list[Any]:
        """Return those of the keys that have any stored bucket."""
        found = []
        with suppress(StoreConfigurationError):
            if keys and self.store.exists():
                by_text = {_key_text([self._owner, key]): key for key in keys}
                for texts in key_lists(list(by_text)):
                    stored = self.store.distinct("of", among("of", texts))
                    found += [by_text[text] for text in stored]
        return found

    def forget(self, keys: Sequence[Any]) -> None:
        """Remove all the buckets of these keys."""
        with suppress(StoreConfigurationError):
            if keys and self.store.exists():
                for texts in key_lists([_key_text([self._owner, key]) for key in keys]):
                    self.store.remove_docs(among("of", texts))


def _stored_children(children: list[Partial]) -> list[list[Any]]:
    """Values that would make the document too large are left out, and combined anew each time."""
    stored = []
    room = limits.BUCKET_BYTES
    for child in children:
        packed = child.packed
        if packed and len(packed) > room:
            packed = None
        room -= len(packed or b"")
        stored.append([child.first, child.count, str(child.total), child.newest, packed])
    return stored


def _as_bucket(document: Document, level: int) -> Bucket:
    children = [
        Partial(level - 1, first, count, int(total), newest, packed)
        for first, count, total, newest, packed in document["children"]
    ]
    return Bucket(level, None, document["ids"], document["results"], children)


class StoredBuckets:
    """The stored buckets of one key, for the time that the key is planned or reduced."""

    def __init__(self, partials: PartialsStore, key: Any, code: str) -> None:
        self._partials = partials
        self._key = key
        self._code = code
        self._outdated: set[str] = set()
        """The buckets that were opened, and have not been made anew."""
        self._was_opened = False
        self._unwritten: list[Encoded] = []
        self._unwritten_bytes = 0

    def opened(self, root: Bucket, changed: list[ChangedPair]) -> Iterator[Partial | ChangedLeaf]:
        """Yield the results that the changes leave alone, and the leaves that they do not."""
        self._was_opened = True
        return self._opened(root, sorted(changed), end=None)

    def _opened(
        self, bucket: Bucket, changed: list[ChangedPair], end: Any
    ) -> Iterator[Partial | ChangedLeaf]:
        """`changed` is in order, and `end` is the place at which the next bucket begins, if any.

        A change at `end` opens the bucket too: if that pair has gone, the two buckets merge.
        """
        if bucket.level == LEAF:
            yield ChangedLeaf(bucket, [pair.id for pair in changed if pair.place != end])
            return
        ends = [order_key(child.first) for child in bucket.children[1:]]
        start = 0
        for child, child_end in zip(bucket.children, [*ends, end], strict=True):
            stop = start
            while stop < len(changed) and (child_end is None or changed[stop].place <= child_end):
                stop += 1
            if start == stop and child.packed is not None:
                yield child
                continue
            self._outdated.add(self._partials.id_of(self._key, child.level, child.first))
            inner = self._partials.child(self._key, child, self._code)
            yield from self._opened(inner, changed[start:stop], child_end)
            while start < stop and changed[start].place != child_end:
                start += 1

    def keep(self, bucket: Bucket) -> None:
        """Store a bucket that has just been combined. The root comes last, and ends the writing."""
        with suppress(InvalidDocument):  # Without a bucket that is too large, edits only cost more.
            row = self._partials.encode(self._key, bucket, self._code)
            self._outdated.discard(row.key)
            self._unwritten.append(row)
            self._unwritten_bytes += len(row.data)
        if bucket.level == ROOT or self._unwritten_bytes >= limits.BATCH_BYTES:
            self._write(is_last=bucket.level == ROOT)

    def _write(self, is_last: bool) -> None:
        store = self._partials.store
        # This runs within the user's function, whose use of stores and files is being observed.
        with under(None), suppress(StoreConfigurationError):
            if is_last and self._outdated:
                store.delete(list(self._outdated))
            if not self._was_opened:
                store.prepare(["of"])
            store.put(self._unwritten)
        self._unwritten = []
        self._unwritten_bytes = 0
