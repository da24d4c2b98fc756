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
from prefect_builders.pages import grouper
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import Document

FORMAT = 1
SUFFIX, KEY = "_runs", "entry"
KEEP_RUNS = 20
KEEP_FOR = timedelta(days=30)


class Ledger:
    def __init__(self, store: Store, builder: str, run: str) -> None:
        self.store, self.builder, self.run = store, builder, f"{builder}/{run}"

    @property
    def run_id(self) -> str:
        return self.run.removeprefix(f"{self.builder}/")

    @classmethod
    def of_run(cls, store: Store, entry: str) -> Ledger:
        """The ledger of a run that is under way, by its `run`."""
        builder, _, run = entry.rpartition("/")
        return cls(store, builder, run)

    def _runs(self) -> list[Document]:
        return [
            checked(run) for run in self.store.query({"builder": self.builder}, sort={"at": -1})
        ]

    def _read(self, entry: str) -> Document:
        return checked(self.store.query_one({KEY: entry}) or {"format": FORMAT})

    def _save(self, entry: str, **fields: Any) -> None:
        self.store.update([{KEY: entry, **stamp(self.run), **fields}])

    def is_complete(self) -> bool:
        return bool(self._read(self.run).get("complete"))

    def open(self, resume_last: bool, may_repeat: bool = True) -> None:
        """Start the run, or go on with it, or with the builder's last one. Old runs are pruned.

        A last run that is complete gives way to a new one, if the builder `may_repeat` its writes.
        """
        runs = self._runs()
        resumable = runs and not (may_repeat and runs[0]["complete"])
        if resume_last and resumable and all(run["run"] != self.run for run in runs):
            self.run = runs[0]["run"]
        header = self._read(self.run)
        self.is_new, self.complete = KEY not in header, header.get("complete", False)
        self._parts: int | None = header.get("parts")
        self.store.prepare(["run"])
        self._save_header()
        oldest = datetime.now(UTC) - KEEP_FOR
        old = [run["run"] for run in runs[KEEP_RUNS - 1 :]]
        old += self.store.distinct("run", {"builder": {"$exists": True}, "at": {"$lt": oldest}})
        for page in grouper((run for run in old if run != self.run), 1_000):
            self.store.remove_docs({"run": {"$in": page}})

    def _save_header(self) -> None:
        self._save(self.run, builder=self.builder, complete=self.complete, parts=self._parts)

    def save_plan(self, chunks: Sequence[Document]) -> None:
        data = b"".join(map(to_bson, chunks))
        starts = range(0, len(data), limits.LEDGER_PART_BYTES)
        for number, start in enumerate(starts):
            self._save(
                f"{self.run}/plan/{number}", data=data[start : start + limits.LEDGER_PART_BYTES]
            )
        self._parts = len(starts)
        self._save_header()  # last, so that half a plan is never taken for the whole

    def saved_plan(self) -> list[Document] | None:
        if self._parts is None:
            return None
        data = b"".join(self._read(f"{self.run}/plan/{n}")["data"] for n in range(self._parts))
        chunks, start = [], 0
        while start < len(data):
            end = start + int.from_bytes(data[start : start + 4], "little")
            chunks.append(from_bson(data[start:end]))
            start = end
        return chunks

    def state_of(self, chunk: str) -> tuple[str, str]:
        """The chunk's state and digest. Both are empty if it has not written anything."""
        entry = self._read(f"{self.run}/{chunk}")
        return entry.get("state", ""), entry.get("digest", "")

    def built_by(self, chunk: str) -> int | None:
        """How many items the chunk built, or None if it is not done."""
        entry = self._read(f"{self.run}/{chunk}")
        return entry.get("built", 0) if entry.get("state") == "done" else None

    def mark(self, chunk: str, state: str, digest: str = "", built: int = 0) -> None:
        self._save(f"{self.run}/{chunk}", state=state, digest=digest, built=built)

    def save_value(self, name: str, data: bytes, lasting: bool = False) -> None:
        """Store bytes of any length under a name. A lasting value outlives `close`."""
        entry, version = f"{self.run}/value/{name}", secrets.token_hex(4)
        first, *rest = (
            data[at : at + limits.LEDGER_PART_BYTES]
            for at in range(0, len(data), limits.LEDGER_PART_BYTES)
        )
        for number, part in enumerate(rest):
            self._save(f"{entry}/{version}/{number}", data=part, lasting=lasting)
        # Last, so that a reader gets all of the old value or all of the new.
        self._save(entry, data=first, version=version, more=len(rest), lasting=lasting)

    def value(self, name: str) -> bytes:
        """Empty if there is none."""
        first = self._read(entry := f"{self.run}/value/{name}")
        rest = (f"{entry}/{first['version']}/{n}" for n in range(first.get("more", 0)))
        return b"".join([first.get("data", b""), *(self._read(part)["data"] for part in rest)])

    def close(self) -> None:
        """Note that the run is complete. Nothing else about it is needed any more."""
        self.complete, self._parts = True, None
        self._save_header()
        self.store.remove_docs({"run": self.run, KEY: {"$ne": self.run}, "lasting": {"$ne": True}})


def stamp(run: str) -> Document:
    """The fields that every entry has."""
    return {"format": FORMAT, "run": run, "at": datetime.now(UTC)}


def checked(entry: Document) -> Document:
    """The entry, if this release knows its format."""
    return formats.checked(entry, "the run ledger", FORMAT)
