"""Taking a long stream a page at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
KEYS_PER_PAGE = 5_000


def grouper(iterable: Iterable[T], n: int) -> Iterator[list[T]]:
    """Lists of `n` elements at a time. The last may be shorter."""
    elements = iter(iterable)
    while group := list(islice(elements, n)):
        yield group


def pages(iterable: Iterable[T]) -> Iterator[list[T]]:
    """Lists that are short enough to be named in one query."""
    return grouper(iterable, KEYS_PER_PAGE)
