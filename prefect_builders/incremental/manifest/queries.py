"""Comparing a builder's query with the one that its manifest recorded.

Moving a bound, as from `{"year": {"$gte": 2020}}` to `{"year": {"$gte": 2021}}`, is an ordinary
edit. `ownership.py` takes any other difference as a sign that this may be another builder.
"""

from __future__ import annotations

from typing import Any

from prefect_builders.stores.documents.encoding import from_bson, to_bson

_BOUNDS = frozenset({"$gt", "$gte", "$lt", "$lte"})


def differ_only_in_bounds(recorded: Any, query: Any) -> bool:
    """Return whether two queries are equal, apart from the values of `$gt`, `$lt` and the like."""
    as_recorded = from_bson(to_bson({"query": query}))["query"]
    return bool(_without_bounds(recorded) == _without_bounds(as_recorded))


def _without_bounds(query: Any) -> Any:
    """Return the query, with the values that its ranges end at left out."""
    if isinstance(query, list):
        return [_without_bounds(part) for part in query]
    if not isinstance(query, dict):
        return query
    return {
        name: _fields_compared(value) if name in _BOUNDS else _without_bounds(value)
        for name, value in query.items()
    }


def _fields_compared(operand: Any) -> list[Any]:
    """Return the fields and expressions in a comparison's operand, without the bound.

    Only inside `$expr` does an operand have any, as in `["$at", date]`.
    """
    parts = operand if isinstance(operand, list) else []
    return [part for part in parts if isinstance(part, dict) or str(part).startswith("$")]
