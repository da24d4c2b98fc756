"""The failure log: the items whose last attempt failed, in a store beside the target.

A failure never replaces a good document, so this is the only place that knows of every one.
Format 1 has one document for each item: `format`, `owner`, `key`, `error`, `traceback`, `at`,
and the `fingerprint` and the stamp (`rev`, `read`) with which it failed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from prefect_builders import withholding
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.group_key import group_key
from prefect_builders.incremental.marks import Tag
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_failures"
KEY = "entry"
_as_text = group_key(["owner", "key"], "")


@dataclass(frozen=True)
class Failure:
    """An item that could not be built. In a run's report, `chunk` says which chunk had it."""

    key: Any
    error: str
    traceback: str = ""
    chunk: str = field(default="", compare=False)

    def as_reported(self) -> Failure:
        """Return the failure as a report may hold it. That is less under `error_details=False`."""
        if not withholding.is_withholding():
            return self
        error, traceback = withholding.without_details(self.error, self.traceback)
        return Failure(withholding.WITHHELD, error, traceback, self.chunk)


class FailureLog:
    """One builder's entries in a target's failure log."""

    def __init__(self, store: Store, owner: str) -> None:
        self.store = store
        self.owner = owner

    def _entry_key(self, key: Any) -> Any:
        """Return the key of an item's entry. It names the owner, as builders may share the log."""
        return _as_text([self.owner, key])

    def entries(self) -> Iterator[Document]:
        """Yield the entries in the order of their items' keys."""
        fields = ["format", "error", "traceback", "fingerprint", "rev", "read"]
        for entry in self.store.scan("key", fields, {"owner": self.owner}):
            yield checked(entry, "the failure log", FORMAT)

    def count(self) -> int:
        return self.store.count({"owner": self.owner})

    def entries_for(self, keys: Sequence[Any]) -> Iterator[Document]:
        """Return the entries of the items with these keys, in any order."""
        found = self.store.fetch([self._entry_key(key) for key in keys])
        return (entry for entry, _ in found)

    def keys_with(self, error: str) -> Iterator[Any]:
        """Yield the keys of the items that have this error. The log may be written meanwhile."""
        criteria = {"owner": self.owner, "error": error}
        yield from [entry["key"] for entry in self.store.query(criteria, ["key"])]

    def add(self, failures: Sequence[tuple[Failure, Document]], tag: Tag) -> None:
        """Record each failure, with the stamp of the source documents that it failed on."""
        if not failures:
            return
        now = datetime.now(UTC)
        entries = [
            {
                KEY: self._entry_key(failure.key),
                "format": FORMAT,
                "owner": self.owner,
                "fingerprint": tag.fingerprint,
                "at": now,
                "key": failure.key,
                "error": failure.error,
                "traceback": failure.traceback,
                "chunk": failure.chunk,
                "rev": stamp.get("rev"),
                "read": stamp.get("read"),
            }
            for failure, stamp in failures
        ]
        self.store.prepare([KEY])
        self.store.update(entries)

    def reopen(self, keys: Sequence[Any]) -> None:
        """Make the next plan build these failed items, whatever `retry_failed` says.

        Their recorded revisions are dropped, so each item looks as if it had changed since it
        failed.
        """
        entries = [entry | {"rev": None, "read": None} for entry in self.entries_for(keys)]
        self.store.update(entries)

    def remove(self, keys: Sequence[Any]) -> None:
        if keys:
            self.store.delete([self._entry_key(key) for key in keys])

    def clear(self) -> None:
        self.store.remove_docs({"owner": self.owner})


def as_failure(entry: Document) -> Failure:
    """Return the failure that an entry of the log records."""
    return Failure(entry["key"], entry["error"], entry.get("traceback") or "")
