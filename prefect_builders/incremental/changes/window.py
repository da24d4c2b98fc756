"""The source documents that a moving query has taken in or let go, without any write to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.moving_query import query_at
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document, order_key

BOUNDS = frozenset({"$gt", "$gte", "$lt", "$lte"})
CLAUSES = frozenset({"$and", "$or", "$nor"})
PRECISION = timedelta(seconds=0.5)


class _NotOnlyBounds(Exception):
    """Two queries differ in more than the values at which ranges end."""


def packed(queries: list[Document | None]) -> bytes:
    """Return the queries on a builder's sources as a checkpoint stores them."""
    return to_bson({"": queries})


def unpacked(data: bytes) -> list[Document | None]:
    queries: list[Document | None] = from_bson(data)[""]
    return queries


def crossing(earlier: Document | None, later: Document | None) -> Document | None:
    """Return criteria that match at least the documents on which two queries disagree.

    They are None if the queries are the same. Where only bounds have moved, they are the ranges
    between the old bounds and the new, which an index on the field answers.
    """
    # Through BSON, so that both have the types and the precision of a stored query.
    earlier, later = unpacked(packed([earlier, later]))
    old = earlier or {}
    new = later or {}
    if old == new:
        return None
    try:
        return {"$or": list(_ranges_between(old, new))}
    except _NotOnlyBounds:
        return {"$or": [_but_not(old, new), _but_not(new, old)]}


def _but_not(query: Document, other: Document) -> Document:
    return {"$and": [query, {"$nor": [other]}]}


def _ranges_between(old: Document, new: Document) -> Iterator[Document]:
    """Yield the range that each bound has moved over. Raise `_NotOnlyBounds` if more differs."""
    for field, was, now in _differences(old, new):
        if field in CLAUSES and len(was) == len(now):
            for old_clause, new_clause in zip(was, now, strict=True):
                yield from _ranges_between(old_clause, new_clause)
        elif field.startswith("$"):
            raise _NotOnlyBounds
        else:
            for operator, old_bound, new_bound in _differences(was, now):
                if operator not in BOUNDS or type(old_bound) is not type(new_bound):
                    raise _NotOnlyBounds
                low, high = sorted([old_bound, new_bound], key=order_key)
                yield {field: {"$gte": low, "$lte": high}}


def _differences(old: Any, new: Any) -> list[tuple[str, Any, Any]]:
    """Return the name and the two values of each field in which two documents differ."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() == new.keys()):
        raise _NotOnlyBounds
    return [(name, old[name], new[name]) for name in old if old[name] != new[name]]


def crossed_ids(source: SourceView, earlier: Document | None) -> Iterator[Any]:
    """Yield the `_id` of each document that may have come or gone since the `earlier` query."""
    if criteria := crossing(earlier, source.query):
        yield from (document.get("_id") for document in source.store.query(criteria, ["_id"]))


def next_crossing(source: SourceView, now: datetime, horizon: timedelta) -> datetime | None:
    """Return about when a document next comes or goes, if one does within the horizon."""

    def has_crossed(at: datetime) -> bool:
        criteria = crossing(source.query, query_at(source.given_query, at))
        return bool(criteria) and source.store.query_one(criteria, ["_id"]) is not None

    before = now
    after = now + horizon
    if not has_crossed(after):
        return None
    while after - before > PRECISION:
        middle = before + (after - before) / 2
        if has_crossed(middle):
            after = middle
        else:
            before = middle
    return after
