"""A note in the run ledger that a full rebuild is under way, so that a later run can finish it.

The documents that it has not reached look up to date, so nothing in the target would tell.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.incremental import ledger
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document


class FullRun:
    """The ledger's note of a full rebuild, for one builder and the query that narrows its run."""

    def __init__(self, target: Target, query: Document | None, logger: logging.Logger) -> None:
        self._target = target.store
        self._logger = logger
        self._entry = {ledger.KEY: f"full/{target.owner}/{digest(query)}"}

    def unfinished(self) -> str:
        """Return the id of the run that left a full rebuild unfinished, or an empty string."""
        with self._ledger() as store:
            if found := store.query_one(self._entry):
                return str(ledger.checked(found)["run"])
        return ""

    def begin(self, run: str) -> None:
        """Note that this run has begun a full rebuild."""
        with self._ledger() as store:
            store.update([self._entry | ledger.stamp(run)])

    def end(self) -> None:
        """Remove the note, because the rebuild has reached every document."""
        with self._ledger() as store:
            store.remove_docs(self._entry)

    @contextmanager
    def _ledger(self) -> Iterator[Store]:
        try:
            with closing(self._target.sibling(ledger.SUFFIX, ledger.KEY)) as store:
                yield store
        except StoreConfigurationError as error:  # a login may be limited to the target
            self._logger.warning("A full rebuild cannot be resumed. No ledger: %s", error)
