"""The document through which a builder's workers share their limits. It lies beside the target.

`limits.py` decides what goes into it. Format 1 has `format`, `owner`, a `revision` that each write
raises, and the fields of `Usage`. Times are seconds since 1970, by each machine's own clock.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from prefect_builders.calls.batch_sizes import BatchSizes
from prefect_builders.incremental.formats import checked
from prefect_builders.stores import Store

FORMAT = 1
SUFFIX = "_calls"
KEY = "owner"


class Share(NamedTuple):
    """One chunk's part of a run's `concurrency`. It lapses at `until`, in case its worker died."""

    run: str
    chunk: str
    held: int
    wanted: int
    until: float


class Usage(NamedTuple):
    """The state of the limits.

    Attributes
    ----------
    next_call : float
        The first moment that `rate_limit` allows and that no worker has reserved.
    paused_until : float
        The end of the pause that `RetryLater` asked for.
    failing_run, failing
        How many items of that run have failed alone, out of their batches, since a call succeeded.
    batch_sizes : BatchSizes
        What this run and earlier ones have learned about the size of a batch. It may be absent.
    """

    next_call: float = 0.0
    paused_until: float = 0.0
    shares: tuple[Share, ...] = ()
    failing_run: str = ""
    failing: int = 0
    batch_sizes: BatchSizes = BatchSizes()


class SharedUsage:
    """One builder's document, which any worker on any machine may change."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = owner

    def read(self) -> Usage:
        _, usage = self._read()
        return usage

    def change(self, changed: Callable[[Usage], Usage]) -> Usage:
        """Store and return `changed(usage)`. Start again if another worker wrote meanwhile."""
        while True:
            revision, before = self._read()
            after = changed(before)
            if after == before:
                return after
            document = {KEY: self._owner, "format": FORMAT, "revision": revision + 1}
            document |= after._asdict()
            document["shares"] = [list(share) for share in after.shares]
            document["batch_sizes"] = list(after.batch_sizes)
            expected = {"revision": revision} if revision else None
            if self._store.replace_if(document, expected):
                return after

    def _read(self) -> tuple[int, Usage]:
        """Return the document's revision, which is 0 if there is none yet, and its content."""
        found = self._store.query_one({KEY: self._owner})
        if not found:
            return 0, Usage()
        checked(found, "the record of calls", FORMAT)
        found["shares"] = tuple(Share(*share) for share in found["shares"])
        found["batch_sizes"] = BatchSizes(*found.get("batch_sizes", ()))
        return found["revision"], Usage(*(found[name] for name in Usage._fields))
