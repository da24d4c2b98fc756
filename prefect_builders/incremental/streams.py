"""Streams of rows in key order. A row is a tuple that starts with its key."""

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
    """Equality as MongoDB sees it: 1 is 1.0, and is not True, and NaN is NaN."""
    if type(one) is type(other) and type(one) in PLAIN:
        return bool(one == other)
    return bool(order_key(one) == order_key(other))


def with_twins(
    pages: Iterable[Iterable[R]], replace: Callable[[list[R]], Iterable[R]]
) -> Iterator[R]:
    """The rows of pages in key order, with each run of rows that share a key replaced.

    Planning passes millions of rows through here, so a page without twins is never looped over.
    """

    def replaced(rows: list[R]) -> Iterable[R]:
        keys = list(map(itemgetter(0), rows))
        if PLAIN.issuperset(map(type, keys)) and not any(map(eq, keys, islice(keys, 1, None))):
            return rows
        runs = (list(run) for _, run in groupby(rows, lambda row: order_key(row[0])))
        return chain.from_iterable(replace(run) if len(run) > 1 else run for run in runs)

    def whole_runs() -> Iterator[list[R]]:
        held: list[R] = []  # the last key's rows, whose twins may be on the next page
        for page in pages:
            rows = [*held, *page]
            end = len(rows)
            while end and same_key(rows[end - 1][0], rows[-1][0]):
                end -= 1
            held = rows[end:]
            yield rows[:end]
        yield held

    return chain.from_iterable(map(replaced, whole_runs()))


def side_by_side(expected: Iterator[R], built: Iterator[S]) -> Iterator[tuple[R | None, S | None]]:
    """Pair two streams in key order. A key that only one has is paired with None."""
    has = next(built, None)
    if has is None:
        yield from zip(expected, repeat(None))
    for wants in expected:
        key = wants[0]
        if has and key == has[0] and type(key) is type(has[0]) is not dict:  # nearly always
            yield wants, has
            has = next(built, None)
            continue
        place = order_key(key) if has else None
        while has and order_key(has[0]) < place:
            yield None, has
            has = next(built, None)
        if has and order_key(has[0]) == place:
            yield wants, has
            has = next(built, None)
        else:
            yield wants, None
    while has:
        yield None, has
        has = next(built, None)
