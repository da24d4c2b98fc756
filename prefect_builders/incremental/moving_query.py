"""A `query` that is a function of the present time.

An example is `query=lambda now: {"at": {"$gte": now - timedelta(days=30)}}`. A run selects its
documents by `query_at`. The manifest records `declared_query`, so that the passing of time is not
taken for an edit of the builder.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.values import Document

Query = Document | Callable[[datetime], Document | None] | None

REFERENCE_TIME = datetime(2025, 1, 15, 12, tzinfo=UTC)
"""A builder is known by what its query gives for this time. It is part of the manifest's format."""


def query_at(query: Query, now: datetime) -> Document | None:
    """Return what the query selects at a time. An empty one is None."""
    if not callable(query):
        return query or None
    try:
        found = query(now)
    except Exception as error:
        raise ConfigurationError(
            f"the query function raised {error!r}. It is given one argument: the present time, in "
            "UTC and with its zone."
        ) from error
    if not isinstance(found, Mapping | None):
        raise ConfigurationError(f"the query function must return a dict, not {found!r}.")
    return found or None


def declared_query(query: Query) -> Document | None:
    """Return the query in a form that only an edit changes, and not the passing of time."""
    found = query_at(query, REFERENCE_TIME)
    if callable(query) and query_at(query, REFERENCE_TIME) != found:
        raise ConfigurationError(
            "the query function gives two queries for one time. Have it use its argument, as in "
            'query=lambda now: {"at": {"$lt": now}}, and not read the clock itself.'
        )
    return found
