"""Criteria for the documents that have one of some combinations of values in several fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect_builders.stores.documents.values import Document, among, both, order_key

Combination = Sequence[Any]
"""One value for each field."""


def any_mixture_of(fields: Sequence[str], combinations: Sequence[Combination]) -> Document:
    """Return criteria that test each field alone, and so also match mixtures of the combinations.

    Any store can test a document against them quickly.
    """
    criteria = []
    for field, column in zip(fields, zip(*combinations, strict=True), strict=True):
        distinct = {order_key(value): value for value in column}
        criteria.append(among(field, list(distinct.values())))
    return both(*criteria)


def exactly_one_of(fields: Sequence[str], combinations: Sequence[Combination]) -> Document:
    """Return criteria that match only these combinations. They are slow without an index."""
    groupings = [_equal_but_for(number, combinations) for number in range(len(fields))]
    return {"$or": [any_mixture_of(fields, group) for group in min(groupings, key=len)]}


def _equal_but_for(number: int, combinations: Sequence[Combination]) -> list[list[Combination]]:
    """Group the combinations that differ only in the field of this number."""
    groups: dict[Any, list[Combination]] = {}
    for combination in combinations:
        others = [*combination[:number], *combination[number + 1 :]]
        groups.setdefault(order_key(others), []).append(combination)
    return list(groups.values())
