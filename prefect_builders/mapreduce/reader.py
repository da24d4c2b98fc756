"""Reading a key's pairs for the reduce phase: all of them, or those of its changed buckets."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, compress, groupby, islice, repeat
from operator import itemgetter
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.mapreduce.buckets import Bucket, Partial
from prefect_builders.mapreduce.pairs import Codecs, PairRun, newest_of
from prefect_builders.mapreduce.partials import ChangedLeaf, ChangedPair, StoredBuckets
from prefect_builders.mapreduce.revisions import Checksum
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import Page
from prefect_builders.stores.documents.paths import column
from prefect_builders.stores.documents.values import (
    Document,
    among,
    both,
    equality_key,
    equality_keys,
    order_key,
)

_COMPARED = ["key", marks.TAG, marks.WRITTEN]
_COUNTING = (marks.State.OK, marks.State.ARCHIVED)


@dataclass
class Emitted:
    """All that was emitted for one key, which is the reduce phase's item.

    Attributes
    ----------
    stored_key
        The key as the target has it.
    sample : dict
        One of the key's pairs, which has the key as it was emitted.
    pieces : iterator
        The pairs in order, with a `Partial` in place of those of an unchanged bucket. They may be
        read from a temporary file, and only until the next item is read.
    buckets : StoredBuckets, optional
        Where to keep the key's buckets.
    has_old_buckets : bool
        Whether there are stored buckets of the key that were not used, and have to go.
    key
        The key as the user's functions see it, once it has been reduced.
    came_in_order : bool
        Whether the store gave the pairs in the order of their sources, as MongoDB's index does.
    """

    stored_key: Any
    sample: Document = field(default_factory=dict)
    checksum: Checksum = field(default_factory=Checksum)
    newest: datetime | None = None
    pieces: Iterable[PairRun | Partial] = ()
    buckets: StoredBuckets | None = None
    has_old_buckets: bool = False
    key: Any = None
    came_in_order: bool = True
    _last_place: Any = ()

    def as_shown(self) -> Document:
        """Return what `explain` shows: the key, and the first of the values that were read."""
        as_stored = Codecs(CODEC, CODEC)
        first_run = next((piece for piece in self.pieces if isinstance(piece, PairRun)), None)
        return {
            "key": as_stored.key_of(self.sample),
            "documents": self.checksum.count,
            "values": as_stored.values_of(first_run) if first_run else [],
        }

    def take_in(self, pairs: list[Document]) -> PairRun:
        """Count some of the key's pairs, and return them as a run."""
        run = PairRun.of(pairs)
        if not self.sample:  # Its values are left out, as thousands of samples may be held at once.
            no_values: Any = [] if type(run.values[0]) is list else {}
            self.sample = pairs[0] | {"values": no_values}
        self.checksum.add(run.results)
        self.newest = newest_of([self.newest, newest_of(run.dates)])
        places = [self._last_place, *map(order_key, run.sources)]
        self.came_in_order &= places == sorted(places)
        self._last_place = places[-1]
        return run


class PairsReader:
    """Reads those of one owner's pairs that count."""

    def __init__(self, store: Store, owner: str) -> None:
        self.store = store
        self.query = marks.owned_by(owner, "(ok|archived)")
        self._owner = owner

    def counts(self, tag_text: str) -> bool:
        """Return whether a pair with this tag counts. It is quicker than the server's `query`."""
        tag = marks.parse_tag(tag_text)
        return tag.owner == self._owner and tag.state in _COUNTING

    def sample(self, key: Any) -> Document | None:
        """Return any one pair of the key."""
        return self.store.query_one(both(self.query, among("key", [key])))

    def checksums(self, keys: list[Any] | None) -> Iterator[tuple[Any, Checksum]]:
        """Yield each of these keys, or of all, with its pairs' checksum. It reads an index."""
        # The sums are made here, as MongoDB's `$group` takes six times as long as the reading.
        for _, runs in groupby(self._runs(keys), itemgetter(0)):
            checksum = Checksum()
            for _, key, results in runs:  # noqa: B007
                checksum.add(results)
            yield key, checksum

    def _runs(self, wanted: list[Any] | None) -> Iterator[tuple[Any, Any, list[str]]]:
        """Yield the place, the key and the results of each run of index entries with one key."""
        criteria = among("key", wanted) if wanted else None
        for keys, tags, digests in self.store.columns(_COMPARED, criteria):
            counting = set(filter(self.counts, set(tags)))
            # Python holds True equal to 1, and MongoDB does not.
            rows = zip(map(type, keys), keys, tags, digests, strict=True)
            for (_, key), run in groupby(rows, itemgetter(0, 1)):
                if results := [digest or tag for _, _, tag, digest in run if tag in counting]:
                    yield order_key(key), key, results

    def results_of(self, ids: list[Any]) -> list[str]:
        """Return the results of those of these pairs that exist."""
        found = self.store.by_id(ids, None, [marks.TAG, marks.WRITTEN])
        return [marks.result_of(pair) for pair in found if self.counts(marks.tag_of(pair))]

    def whole(self, keys: list[Any]) -> Iterator[Emitted]:
        """Yield the item of each of these keys that has pairs."""
        items = {equality_key(key): Emitted(key) for key in keys}
        numbers = {comparable: number for number, comparable in enumerate(items)}
        # Pairs are read whole, as MongoDB takes longer to cut fields out than we to decode them.
        pages = map(self._counting, self.store.sweep(among("key", keys)))

        def pickled_runs() -> Iterator[tuple[int, bytes]]:
            for pairs in pages:
                for comparable, same_key in _by_key(pairs).items():
                    run = items[comparable].take_in(same_key)
                    yield numbers[comparable], pickle.dumps(run)

        by_number = list(items.values())
        for number, rows in groupby(_set_aside(pickled_runs()), itemgetter(0)):
            item = by_number[number]
            runs = (pickle.loads(data) for _, data in rows)
            item.pieces = runs if item.came_in_order else _sorted(runs)
            yield item

    def changed(
        self, key: Any, buckets: StoredBuckets, root: Bucket, changed: list[ChangedPair]
    ) -> Emitted:
        """Return the key's item, from its stored buckets and the pairs of the changed ones.

        Raises `OutdatedBuckets` if a bucket is not as its parent says.
        """
        item = Emitted(key, buckets=buckets)

        def pieces() -> Iterator[PairRun | Partial]:
            for part in buckets.opened(root, changed):
                if isinstance(part, ChangedLeaf):
                    yield from _sorted(map(item.take_in, self._pairs_of_leaf(part)))
                else:
                    item.checksum.include(part.count, part.total)
                    item.newest = newest_of([item.newest, newest_of([part.newest])])
                    yield part

        rows = _set_aside((0, pickle.dumps(piece)) for piece in pieces())
        item.pieces = (pickle.loads(data) for _, data in rows)
        item.sample = item.sample or self.sample(key) or {}
        return item

    def _pairs_of_leaf(self, part: ChangedLeaf) -> Iterator[list[Document]]:
        ids = list(dict.fromkeys([*part.leaf.ids, *part.changed_ids]))
        for some in key_lists(ids):
            pages = self.store.with_bson(among("_id", some), None)
            yield from filter(None, map(self._counting, pages))

    def _counting(self, page: Page) -> list[Document]:
        """Return the pairs of a page that count."""
        tags = column(page.documents, marks.TAG)
        counting = set(filter(self.counts, set(tags)))
        return list(compress(page.documents, map(counting.__contains__, tags)))


def _by_key(pairs: list[Document]) -> dict[Any, list[Document]]:
    """Return the pairs by the `equality_key` of their key. Most pages have only one key."""
    keys = equality_keys(column(pairs, "key"))
    if len(set(keys)) == 1:
        return {keys[0]: pairs}
    by_key = defaultdict[Any, list[Document]](list)
    for comparable, pair in zip(keys, pairs, strict=True):
        by_key[comparable].append(pair)
    return by_key


def _set_aside(rows: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Read all the rows now, in bounded memory. They come back in the order of their numbers.

    An item's revision has to be known before it is reduced, and its values may not fit in memory.
    """
    ordered = sort_on_disk(rows, key=itemgetter(0), size=lambda row: len(row[1]))
    first = list(islice(ordered, 1))
    return chain(first, ordered)


def _sorted(runs: Iterator[PairRun]) -> Iterator[PairRun]:
    """Yield the same pairs in the order of their sources."""

    def rows() -> Iterator[tuple[Any, int, tuple[Any, ...]]]:
        for run in runs:
            size = len(pickle.dumps(run.values)) // len(run.ids)
            yield from zip(map(order_key, run.sources), repeat(size), zip(*run, strict=True))

    ordered = sort_on_disk(rows(), key=itemgetter(0), size=itemgetter(1))
    pairs = []
    total_size = 0
    for _, size, pair in ordered:
        pairs.append(pair)
        total_size += size
        if total_size >= limits.DECODED_PAGE_BYTES:
            yield PairRun(*zip(*pairs, strict=True))
            pairs = []
            total_size = 0
    if pairs:
        yield PairRun(*zip(*pairs, strict=True))
