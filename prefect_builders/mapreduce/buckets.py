"""Combining a common key's values in buckets, so that an edit needs only a few combined again.

The key's pairs, in the order of their sources, are cut into *leaves*. Neighbouring leaves make a
*branch*, and all the branches make the *root*. A source begins a leaf, or a branch, if the hash of
its key says so. The buckets therefore depend only on which pairs there are, and never on the order
of the edits. That is why a total equals a clean build's, down to the rounding of floats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from xxhash import xxh3_64_intdigest

from prefect_builders import limits
from prefect_builders.mapreduce.exact_values import pack, unpack
from prefect_builders.mapreduce.pairs import Codecs, PairRun, newest_of
from prefect_builders.mapreduce.revisions import Checksum
from prefect_builders.stores.documents.values import order_key

LEAF = 0
BRANCH = 1
ROOT = 2

Combine = Callable[[list[Any]], Any]
"""The user's combiner, for one key."""


@dataclass(slots=True)
class Partial:
    """The result of a leaf or a branch: one value that stands in for all of its pairs.

    Attributes
    ----------
    first
        The source key of its first pair.
    count, total
        The `Checksum` of its pairs.
    packed : bytes, optional
        The value, or None if it is not stored.
    unpackable
        The value itself, if it was just combined and cannot be packed.
    """

    level: int
    first: Any
    count: int
    total: int
    newest: datetime | None
    packed: bytes | None
    unpackable: Any = None


@dataclass(slots=True)
class Bucket:
    """What a bucket is made of. A leaf has `ids` and `results`, and the others have `children`."""

    level: int
    first: Any = None
    ids: list[Any] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    children: list[Partial] = field(default_factory=list)

    def checksum(self) -> Checksum:
        checksum = Checksum()
        checksum.add(self.results)
        for child in self.children:
            checksum.include(child.count, child.total)
        return checksum


def hold(held: list[Any], values: Iterable[Any], combine: Combine | None) -> None:
    """Add values to those that are held. With a combiner, fewer than the limit remain."""
    held += values
    most = max(2, limits.COMBINE_EVERY)
    while combine and len(held) >= most:
        held[:most] = [combine(held[:most])]


def beginnings(sources: Sequence[Any]) -> list[tuple[int, int]]:
    """Return the position of each source that begins a bucket, with the highest such level."""
    size = max(2, limits.BUCKET_SIZE)
    texts = map(str.encode, map(ascii, map(order_key, sources)))
    return [
        (position, LEAF if number % size**2 else BRANCH)
        for position, number in enumerate(map(xxh3_64_intdigest, texts))
        if not number % size
    ]


class BucketCombiner:
    """Combines one key's values. `keep` is given each bucket as it is finished, the root last."""

    def __init__(self, combine: Combine, codecs: Codecs, keep: Callable[[Bucket], None]) -> None:
        self._combine = combine
        self._codecs = codecs
        self._codec = codecs.as_read
        self._keep = keep
        self._open = [Bucket(LEAF), Bucket(BRANCH), Bucket(ROOT)]
        self._leaf_values: list[Any] = []
        self._leaf_dates: list[Any] = []

    def values_for_reducer(self, pieces: Iterable[PairRun | Partial]) -> list[Any]:
        """Combine the pieces, which are in order. A `Partial` stands for an unchanged bucket."""
        for piece in pieces:
            if isinstance(piece, Partial):
                begun = [level for _, level in beginnings([piece.first])]
                self._finish_up_to(max([piece.level, *begun]))
                self._add_partial(piece)
            else:
                self._add_run(piece)
        self._finish_up_to(BRANCH)
        root = self._open[ROOT]
        self._keep(root)
        return self._values_in(root)

    def _add_run(self, run: PairRun) -> None:
        start = 0
        for position, level in beginnings(run.sources):
            self._add_to_leaf(run.part(start, position))
            self._finish_up_to(level)
            start = position
        self._add_to_leaf(run.part(start, len(run.ids)))

    def _add_to_leaf(self, run: PairRun) -> None:
        leaf = self._open[LEAF]
        if run.ids and not leaf.ids:
            leaf.first = run.sources[0]
        leaf.ids += run.ids
        leaf.results += run.results
        self._leaf_dates += run.dates
        hold(self._leaf_values, self._codecs.values_of(run), self._combine)

    def _add_partial(self, partial: Partial) -> None:
        parent = self._open[partial.level + 1]
        if not parent.children:
            parent.first = partial.first
        parent.children.append(partial)

    def _finish_up_to(self, level: int) -> None:
        for bucket in self._open[: level + 1]:
            if bucket.ids or bucket.children:
                self._add_partial(self._result_of(bucket))
                self._keep(bucket)
                self._open[bucket.level] = Bucket(bucket.level)

    def _result_of(self, bucket: Bucket) -> Partial:
        if bucket.level == LEAF:
            values = self._leaf_values
            newest = newest_of(self._leaf_dates)
            self._leaf_values = []
            self._leaf_dates = []
        else:
            values = self._values_in(bucket)
            newest = newest_of([child.newest for child in bucket.children])
        value = self._combine(values) if len(values) > 1 else values[0]
        packed = pack(value, self._codec)
        checksum = bucket.checksum()
        partial = Partial(
            bucket.level, bucket.first, checksum.count, checksum.total, newest, packed
        )
        if packed is None:
            partial.unpackable = value
        return partial

    def _values_in(self, bucket: Bucket) -> list[Any]:
        """Return the children's values. New ones are unpacked too, so that they are just alike."""
        held: list[Any] = []
        for child in bucket.children:
            value = child.unpackable if child.packed is None else unpack(child.packed, self._codec)
            hold(held, [value], self._combine)
        return held
