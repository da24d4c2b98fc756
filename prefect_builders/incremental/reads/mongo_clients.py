"""Seeing the user's code read MongoDB through a client of its own, which nothing could track.

pymongo's command listeners would miss a client that was made before this package was imported,
so the methods that read are wrapped instead. Libraries on top of pymongo call them too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from prefect_builders.incremental.fingerprint.declarations import OWN_CLIENTS
from prefect_builders.incremental.reads.active_guard import Guard, current_guard
from prefect_builders.incremental.reads.callers import users_call

COLLECTION_READS = (
    "aggregate",
    "aggregate_raw_batches",
    "count_documents",
    "distinct",
    "estimated_document_count",
    "find",
    "find_one_and_delete",
    "find_one_and_replace",
    "find_one_and_update",
    "find_raw_batches",
)
READING_COMMANDS = frozenset({"aggregate", "count", "distinct", "find", "findAndModify"})
_CLASSES = [
    ("pymongo.collection", "Collection", COLLECTION_READS),
    ("pymongo.database", "Database", ("command", "cursor_command")),
    ("pymongo.asynchronous.collection", "AsyncCollection", COLLECTION_READS),
    ("pymongo.asynchronous.database", "AsyncDatabase", ("command", "cursor_command")),
]


@functools.cache
def watch_mongo_clients() -> None:
    """Wrap the methods of pymongo that read, once in each process."""
    for module, class_name, methods in _CLASSES:
        kind = getattr(sys.modules.get(module), class_name, None)  # older releases have no async
        for name in methods:
            if method := getattr(kind, name, None):
                setattr(kind, name, _reporting(method, is_command=name not in COLLECTION_READS))


def _reporting(method: Callable[..., Any], is_command: bool) -> Callable[..., Any]:
    """Return the method, wrapped to refuse an untracked read by a guarded builder's code."""

    @functools.wraps(method)
    def read(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        guard = current_guard()
        call = users_call(guard, sys._getframe(1)) if guard else None
        if guard and call and OWN_CLIENTS not in guard.untracked:
            collection = _read_by_command(self, *args, **kwargs) if is_command else self
            if collection is not None and not _is_tracked(guard, collection):
                guard.refuse(
                    f"{guard.builder.name} reads {collection.full_name} through a MongoDB client "
                    f"of its own {call.line}, so its results could go stale. Declare a Lookup, or "
                    "read a MongoStore that you make beforehand. If what it reads decides no "
                    f'result, give untracked=["{OWN_CLIENTS}"].'
                )
        return method(self, *args, **kwargs)

    return read


def _read_by_command(database: Any, /, command: Any, value: Any = 1, *_: Any, **__: Any) -> Any:
    """Return the collection that a command reads, or None for one such as `ping`."""
    if isinstance(command, Mapping):
        command, value = next(iter(command.items()), ("", ""))
    return database[value] if command in READING_COMMANDS and isinstance(value, str) else None


def _is_tracked(guard: Guard, collection: Any) -> bool:
    """Say whether a collection is that of a store that the code may read.

    One example is maggma's `store._collection`.
    """
    ending = f"/{collection.database.name}/{collection.name}"
    return any(identity.endswith(ending) for identity in guard.permit.stores)
