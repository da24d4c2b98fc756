"""The revision of a key's pairs. It is made from a sum, so the pairs may come in any order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import repeat

from xxhash import xxh3_64_intdigest

from prefect_builders import limits
from prefect_builders.incremental import marks

_IN_EVERY_TAG = ":"


class Checksum:
    """The number of some pairs, and the sum of their digests.

    A pair's *result* is what `marks.result_of` gives for it. That is its digest or, for a pair of
    format 1, its tag.
    """

    def __init__(self, count: int = 0, total: int = 0) -> None:
        self.count = count
        self._digests = total
        self._tags = Counter[str]()

    @property
    def total(self) -> int:
        tags = self._tags.items()
        return self._digests + sum(xxh3_64_intdigest(tag.encode()) * count for tag, count in tags)

    def add(self, results: Sequence[str]) -> None:
        """Take in the results of some pairs."""
        self.count += len(results)
        if _IN_EVERY_TAG in "".join(results):
            self._tags.update(result for result in results if _IN_EVERY_TAG in result)
            results = [result for result in results if _IN_EVERY_TAG not in result]
        self._digests += sum(map(int, results, repeat(16)))

    def include(self, count: int, total: int) -> None:
        """Take in another checksum. Negative numbers take one out again."""
        self.count += count
        self._digests += total

    def revision(self, has_combiner: bool) -> str:
        """Return the revision of a key that has just these pairs."""
        if is_bucketed(self.count, has_combiner):
            # The size of the buckets decides how floats are rounded.
            return marks.combined("buckets", limits.BUCKET_SIZE, str(self.total))
        digests = [str(self._digests)] if self._digests else []
        return marks.combined(sorted(self._tags.items()), *digests)


def is_bucketed(pairs: int, has_combiner: bool) -> bool:
    """Return whether a key with this many pairs is combined in buckets."""
    return has_combiner and pairs >= limits.COMBINE_EVERY
