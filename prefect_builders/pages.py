"""Taking a long stream a page at a time."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from typing import TypeVar

from prefect_builders import limits

T = TypeVar("T")


def grouper(iterable: Iterable[T], n: int) -> Iterator[list[T]]:
    """Lists of `n` elements at a time. The last may be shorter."""
    elements = iter(iterable)
    while group := list(islice(elements, n)):
        yield group


def pages(iterable: Iterable[T]) -> Iterator[list[T]]:
    """Lists that are short enough to be named in one query."""
    return grouper(iterable, limits.KEYS_PER_PAGE)


def by_size(encoded: list[bytes], size: int) -> Iterator[list[bytes]]:
    """Lists that each end with the element that brings them to `size` bytes."""
    totals = list(accumulate(map(len, encoded), initial=0))
    start = 0
    while start < len(encoded):
        end = bisect_left(totals, totals[start] + size)
        yield encoded[start:end]
        start = end
