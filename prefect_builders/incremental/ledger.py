"""The record, beside the target, of the runs that need one: the plan, and what is done.

Format 1 has one document for each of these, with `format`, `run` and `at` in all:

    <builder>/<run>           the run: `builder`, `complete`, and `parts` once the plan is saved
    <builder>/<run>/plan/<n>  a part of the plan: `data`, the chunks' BSON one after another
    <builder>/<run>/<chunk>   a chunk: `state` ("writing" or "done"), its items' `digest`, `built`
    <builder>/<run>/value/<name>  a value of a run in steps: `data`, and `more` parts of `version`
    full/<owner>/<query>      a template's full rebuild, for as long as it is unfinished
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import formats
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents import raw_fields
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX = "_runs"
KEY = "entry"
KEEP_RUNS = 20
KEEP_FOR = timedelta(days=30)


class Ledger:
    """The entries of one run.

    Attributes
    ----------
    run : str
        The key of the run's own entry, `<builder>/<run>`, with which its other keys start.
    is_new, complete : bool
        Whether `open` found no entry for the run, and whether the run has finished.
    """

    def __init__(self, store: Store, builder: str, run: str) -> None:
        self.store = store
        self.builder = builder
        self.run = f"{builder}/{run}"
        self.is_new = False
        self.complete = False
        self._parts: int | None = None  # How many entries the plan takes, once it is saved.

    @property
    def run_id(self) -> str:
        return self.run.removeprefix(f"{self.builder}/")

    @classmethod
    def of_run(cls, store: Store, entry: str) -> Ledger:
        """Return the ledger of a run that is under way, given the key of its entry."""
        builder, _, run = entry.rpartition("/")
        return cls(store, builder, run)

    def _runs(self) -> list[Document]:
        """Return the entries of the builder's runs, the latest first."""
        runs = self.store.query({"builder": self.builder}, sort={"at": -1})
        return [checked(run) for run in runs]

    def _read(self, entry: str) -> Document:
        """Return the entry with this key. A missing one comes back with only its `format`."""
        return checked(self.store.query_one({KEY: entry}) or {"format": FORMAT})

    def _save(self, entry: str, **fields: Any) -> None:
        self.store.update([{KEY: entry, **stamp(self.run), **fields}])

    def is_complete(self) -> bool:
        """Ask the store whether the run has finished. `complete` is only as of `open`."""
        return bool(self._read(self.run).get("complete"))

    def open(self, resume_last: bool, may_repeat: bool = True) -> None:
        """Start the run or continue it. With `resume_last`, continue the builder's last run.

        A last run that is complete gives way to a new one, if the builder `may_repeat` its writes.
        """
        runs = self._runs()
        is_known = any(run["run"] == self.run for run in runs)
        if resume_last and runs and not is_known:
            last = runs[0]
            if not (last["complete"] and may_repeat):
                self.run = last["run"]
        header = self._read(self.run)
        self.is_new = KEY not in header
        self.complete = header.get("complete", False)
        self._parts = header.get("parts")
        self.store.prepare(["run"])
        self._save_header()
        self._prune(runs)

    def _prune(self, earlier_runs: list[Document]) -> None:
        """Remove this builder's runs beyond the latest few, and any builder's old ones."""
        oldest = datetime.now(UTC) - KEEP_FOR
        old = [run["run"] for run in earlier_runs[KEEP_RUNS - 1 :]]
        old += self.store.distinct("run", {"builder": {"$exists": True}, "at": {"$lt": oldest}})
        for page in pages(run for run in old if run != self.run):
            self.store.remove_docs({"run": {"$in": page}})

    def _save_header(self) -> None:
        """Save the run's own entry, `<builder>/<run>`."""
        self._save(self.run, builder=self.builder, complete=self.complete, parts=self._parts)

    def save_plan(self, chunks: Sequence[Document]) -> None:
        """Store the run's chunks, so that a retry can work through the same ones."""
        parts = _in_parts(b"".join(map(to_bson, chunks)))
        for number, part in enumerate(parts):
            self._save(f"{self.run}/plan/{number}", data=part)
        self._parts = len(parts)
        self._save_header()  # last, so that half a plan is never taken for the whole

    def saved_plan(self) -> list[Document] | None:
        """Return the chunks that `save_plan` stored, or None if it has not finished."""
        if self._parts is None:
            return None
        parts = [self._read(f"{self.run}/plan/{number}") for number in range(self._parts)]
        data = b"".join(part["data"] for part in parts)
        return [from_bson(chunk) for chunk in raw_fields.split(data)]

    def state_of(self, chunk: str) -> tuple[str, str]:
        """Return the chunk's state and digest. Both are empty if it has not written anything."""
        entry = self._read(f"{self.run}/{chunk}")
        return entry.get("state", ""), entry.get("digest", "")

    def built_by(self, chunk: str) -> int | None:
        """Return how many items the chunk built, or None if it is not done."""
        entry = self._read(f"{self.run}/{chunk}")
        return entry.get("built", 0) if entry.get("state") == "done" else None

    def mark(self, chunk: str, state: str, digest: str = "", built: int = 0) -> None:
        """Record that a chunk is "writing" or "done", with the digest of its items."""
        self._save(f"{self.run}/{chunk}", state=state, digest=digest, built=built)

    def save_value(self, name: str, data: bytes, lasting: bool = False) -> None:
        """Store bytes of any length under a name. A lasting value outlives `close`."""
        entry = f"{self.run}/value/{name}"
        version = secrets.token_hex(4)
        first, *rest = _in_parts(data)
        for number, part in enumerate(rest):
            self._save(f"{entry}/{version}/{number}", data=part, lasting=lasting)
        # Last, so that a reader gets all of the old value or all of the new.
        self._save(entry, data=first, version=version, more=len(rest), lasting=lasting)

    def value(self, name: str) -> bytes:
        """Return the bytes that are stored under a name. They are empty if there are none."""
        entry = f"{self.run}/value/{name}"
        first = self._read(entry)
        parts = [first.get("data", b"")]
        for number in range(first.get("more", 0)):
            parts.append(self._read(f"{entry}/{first['version']}/{number}")["data"])
        return b"".join(parts)

    def close(self) -> None:
        """Note that the run is complete, and remove its entries except the lasting values."""
        self.complete = True
        self._parts = None
        self._save_header()
        self.store.remove_docs({"run": self.run, KEY: {"$ne": self.run}, "lasting": {"$ne": True}})


def _in_parts(data: bytes) -> list[bytes]:
    """Cut bytes into parts that each fit into an entry."""
    size = limits.LEDGER_PART_BYTES
    return [data[start : start + size] for start in range(0, len(data), size)]


def stamp(run: str) -> Document:
    """Return the fields that every entry has."""
    return {"format": FORMAT, "run": run, "at": datetime.now(UTC)}


def checked(entry: Document) -> Document:
    """Return the entry. Raise `ConfigurationError` if this release does not know its format."""
    return formats.checked(entry, "the run ledger", FORMAT)
