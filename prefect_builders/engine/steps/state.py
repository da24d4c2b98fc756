"""Carrying a template's `RunPlan` from the process that made it to the one that finalizes it.

The plan is stored field by field. Two kinds of value in it are not stored as they are:

- The builder's records, its stores and their feeds are stored by name, and opened again.
- A spool's entries are stored page by page, since they may not fit in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from prefect_builders import limits
from prefect_builders.engine import stored
from prefect_builders.engine.steps.plan import StepLedger
from prefect_builders.engine.template.planning import RunPlan
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.reads.tracking import TemplateFingerprint
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import grouper
from prefect_builders.stores import Store
from prefect_builders.stores.feed import Feed


@dataclass(frozen=True, kw_only=True)
class RecordsAsPlanned:
    """The state of a builder's `Records` just after planning.

    `finalize` opens the records again, and would find what the stores hold by then. `apply_to` puts
    the planned state back.
    """

    fingerprint: TemplateFingerprint
    before: Manifest
    manifest: Manifest
    is_shared: bool
    left_out: list[int]
    moment: Any

    @classmethod
    def of(cls, records: Records) -> RecordsAsPlanned:
        return cls(
            fingerprint=records.fingerprint,
            before=records.before,
            manifest=records.manifest,
            is_shared=records.target.shared,
            left_out=[source.left_out for source in records.lineage.sources],
            moment=records.lineage.sources[0].moment,
        )

    def apply_to(self, records: Records) -> None:
        records.fingerprint = self.fingerprint
        records.before = self.before
        records.manifest = self.manifest
        records.target.shared |= self.is_shared
        for source, left_out in zip(records.lineage.sources, self.left_out, strict=True):
            source.left_out = left_out
        records.lineage.sources[0].read_as_of(self.moment)


def save_run_plan(plan: RunPlan, ledger: StepLedger) -> None:
    """Store the plan in the run's ledger."""
    stores_by_feed = {id(start.feed): start.store for start in plan.reading.feed_starts}
    spools: list[Spool[Any]] = []

    def reference(value: object) -> list[Any] | None:
        if isinstance(value, Records):
            return ["records"]
        if isinstance(value, Store):
            return ["store", value.identity]
        if isinstance(value, Feed):
            return ["feed", stores_by_feed[id(value)].identity]
        if isinstance(value, Spool):
            spools.append(value)
            name = f"spool/{len(spools)}"
            return ["spool", name, _save_spool(value, name, ledger)]
        return None

    data = stored.dumps((plan, RecordsAsPlanned.of(plan.records)), reference)
    ledger.entries.save_value("state", data)


def _save_spool(spool: Spool[Any], name: str, ledger: StepLedger) -> int:
    """Store a spool's entries, and return the number of pages."""
    pages = 0
    for entries in grouper(spool, limits.STORED_PAGE_ENTRIES):
        ledger.save(f"{name}/{pages}", entries)
        pages += 1
    return pages


@contextmanager
def restored_run_plan(ledger: StepLedger, records: Records) -> Iterator[RunPlan]:
    """Give the block the stored plan, tied to the records that this process has opened."""
    stores = {store.identity: store for store in _stores_of(records)}

    def resolve(kind: str, name: str = "", pages: int = 0) -> object:
        if kind == "records":
            return records
        if kind == "store":
            return stores[name]
        if kind == "feed":
            return stores[name].feed()
        spool = spools.enter_context(closing(Spool[Any]()))
        for page in range(pages):
            for entry in ledger.read(f"{name}/{page}"):
                spool.add(entry)
        return spool

    with ExitStack() as spools:
        plan, as_planned = stored.loads(ledger.entries.value("state"), resolve)
        as_planned.apply_to(records)
        yield plan


def _stores_of(records: Records) -> list[Store]:
    """Return every store that a stored plan may refer to."""
    stores = [*records.definition.sources, *records.target.stores(), records.target.renewals.store]
    stores += [records.target.link_lists.store, records.target.skips.store]
    stores += [followed.store for followed in records.lineage.followed()]
    stores += [read.store for read in records.fingerprint.reads]
    return stores
