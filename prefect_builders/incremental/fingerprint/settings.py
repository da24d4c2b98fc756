"""The attributes that our own builder classes have, grouped by when they count.

`attributes.py` applies these groups to a builder.
"""

from __future__ import annotations

import logging
from typing import Any

from prefect_builders.stores import is_store

OPERATIONAL = frozenset(
    {
        "archive",
        "batch_size",
        "build_mode",
        "checks",
        "chunk_size",
        "compare_content",
        "concurrency",
        "delete_orphans",
        "error_details",
        "idempotent",
        "ignore_last_updated",
        "indexes",
        "kwargs",
        "logger",
        "max_delete",
        "name",
        "query",
        "query_by_key",
        "rate_limit",
        "retry_failed",
        "shares_target",
        "source",
        "sources",
        "staged",
        "store_process_time",
        "target",
        "targets",
        "timeout",
        "track",
        "untracked",
        "version",
    }
)
"""The settings for where and how a build runs. One counts only if the user's own code reads it."""

DECISIVE = frozenset({"cache_on", "lookups"})
"""The settings that count whenever they are set, however they were given."""

BOOKKEEPING = frozenset({"_arguments", "_identity", "_was_given_a_name", "total", "whole"})
"""The engine's notes, beside those that start with `build_`. They count only as the user's own."""

_FOR_READING = frozenset({"chunk_size", "query", "source", "sources", "target", "targets"})
EXPECTED_READS = {
    **dict.fromkeys(("__init__", "ensure_indexes", "finalize", "prechunk"), OPERATIONAL),
    **dict.fromkeys(("get_items", "update_targets"), _FOR_READING),
}
"""The settings that each of these methods reads for the purpose that they have anyway."""

LOGIN = frozenset({"credentials", "password", "username"})
"""The keywords by which a store takes its login."""


def is_connection(value: Any) -> bool:
    """Say whether the value is a logger, a store or a list of stores."""
    several = value if isinstance(value, list | tuple) and value else [value]
    return isinstance(value, logging.Logger) or all(map(is_store, several))


def is_builder_class(kind: Any) -> bool:
    """Say whether the value is a builder's class, ours or maggma's, going by its methods."""
    return isinstance(kind, type) and hasattr(kind, "update_targets")
