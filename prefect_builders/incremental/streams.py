"""Streams of rows in key order. A row is a tuple that starts with its key.

The sources and the target are both read in MongoDB's order of keys. So `side_by_side` can compare
them in one pass, without holding either in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice, repeat
from operator import eq, itemgetter
from typing import Any, TypeVar
from uuid import UUID

from bson import Int64, ObjectId

from prefect_builders.stores.documents.values import order_key

R = TypeVar("R", bound=tuple[Any, ...])
S = TypeVar("S", bound=tuple[Any, ...])
PLAIN = {int, str, Int64, ObjectId, UUID}
"""Types of key whose `==` is MongoDB's. That of floats is not, as NaN differs from itself."""


def same_key(one: Any, other: Any) -> bool:
    """Return whether MongoDB holds two keys equal: 1 is 1.0 and is not True, and NaN is NaN."""
    if type(one) is type(other) and type(one) in PLAIN:
        return bool(one == other)
    return bool(order_key(one) == order_key(other))


def with_twins(
    pages: Iterable[Iterable[R]], replace: Callable[[list[R]], Iterable[R]]
) -> Iterator[R]:
    """Return the rows of pages that are in key order, with `replace` applied to twins.

    Twins are rows that share a key. Planning passes millions of rows through here, so a page
    without twins is never looped over in Python.
    """

    def replaced(rows: list[R]) -> Iterable[R]:
        keys = list(map(itemgetter(0), rows))
        next_keys = islice(keys, 1, None)
        if PLAIN.issuperset(map(type, keys)) and not any(map(eq, keys, next_keys)):
            return rows
        result: list[R] = []
        for _, group in groupby(rows, lambda row: order_key(row[0])):
            twins = list(group)
            result += replace(twins) if len(twins) > 1 else twins
        return result

    return chain.from_iterable(map(replaced, _with_twins_together(pages)))


def _with_twins_together(pages: Iterable[Iterable[R]]) -> Iterator[list[R]]:
    """Cut the pages anew, so that the rows that share a key are in one page."""
    held: list[R] = []  # The rows of the last key, which may go on in the next page.
    for page in pages:
        rows = [*held, *page]
        end = len(rows)
        while end and same_key(rows[end - 1][0], rows[-1][0]):
            end -= 1
        held = rows[end:]
        yield rows[:end]
    yield held


def side_by_side(expected: Iterator[R], built: Iterator[S]) -> Iterator[tuple[R | None, S | None]]:
    """Pair the rows of two streams by key. A row that only one stream has is paired with None."""
    right = next(built, None)
    if right is None:
        yield from zip(expected, repeat(None))
        return
    for left in expected:
        key = left[0]
        # Nearly always the two keys are equal, and that shows without a call. Python's `==` is
        # not enough for two types (1 == True), or for dicts, whose order counts in MongoDB.
        if right and key == right[0] and type(key) is type(right[0]) and type(key) is not dict:
            yield left, right
            right = next(built, None)
            continue
        position = order_key(key) if right else None
        while right and order_key(right[0]) < position:
            yield None, right
            right = next(built, None)
        if right and order_key(right[0]) == position:
            yield left, right
            right = next(built, None)
        else:
            yield left, None
    while right:
        yield None, right
        right = next(built, None)
