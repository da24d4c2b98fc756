"""The results of a builder's `@cached` helpers, which lie in its cache beside those of `cache_on`.

Format 1 has one document for each result: `format`, `owner`, `run`, `at`, the `helper`'s name, its
`version`, a digest of the `input`, and the `result` as `values.py` encodes it. `inner` lists the
calls of other helpers that the result was made from. The key is a digest of all that identifies it.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from prefect_builders.calls.cache import FORMAT, KEY
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.formats import checked
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Refused
from prefect_builders.stores.documents.values import Document

DIGEST_LENGTH = 32


class HelperCall(NamedTuple):
    """A helper's name, and a digest of the arguments and the files that one call of it had."""

    helper: str
    input: str


class HelperResult(NamedTuple):
    """An encoded result, and the calls of other helpers that it was made from."""

    data: bytes
    inner: frozenset[HelperCall]


class HelperEntries:
    """The stored results of one builder's helpers."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = owner

    def key_of(self, call: HelperCall, version: str) -> str:
        return hashed([self._owner, call.helper, version, call.input], DIGEST_LENGTH)

    def find(self, call: HelperCall, version: str, only_of_run: str = "") -> HelperResult | None:
        """Return a call's stored result, if any. With `only_of_run`, only that run's counts."""
        for document, _ in self._store.fetch([self.key_of(call, version)]):
            checked(document, "the cache", FORMAT)
            if only_of_run in ("", document["run"]):
                inner = frozenset(HelperCall(*each) for each in document["inner"])
                return HelperResult(bytes(document["result"]), inner)
        return None

    def save(self, call: HelperCall, version: str, result: HelperResult, run: str) -> None:
        """Store a result. One that is too large for a document is simply not cached."""
        document = {
            KEY: self.key_of(call, version),
            "format": FORMAT,
            "owner": self._owner,
            "run": run,
            "at": datetime.now(UTC),
            "helper": call.helper,
            "version": version,
            "input": call.input,
            "inner": [list(each) for each in sorted(result.inner)],
            "result": result.data,
        }
        with suppress(InvalidDocument, Refused):
            self._store.put([self._store.encode(document)])

    def count(self, helper: str, version: str) -> int:
        return self._store.count(self._of_version(helper, version))

    def keys_to_carry(self, helper: str, old: str, new: str) -> Iterable[tuple[str, str]]:
        """Yield the key of each result of the old version, with its key under the new version."""
        for document in self._store.scan(KEY, ["input"], self._of_version(helper, old)):
            yield document[KEY], self.key_of(HelperCall(helper, document["input"]), new)

    def _of_version(self, helper: str, version: str) -> Document:
        return {"owner": self._owner, "helper": helper, "version": version}
