"""What a template's run knows once it has planned, carried to the process that finalizes it.

Every attribute that planning gives the run is stored, whatever it is called. Three kinds of value
are not stored as they are:

- The builder, its records, its stores and their feeds are stored by name, and found again.
- A spool's entries are stored page by page, since they may not fit in memory.
- What means something only to one process, such as a pool or a generator, is left out. Code that
  needs such a value in `finalize` therefore fails at once, and never works with a wrong one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

from prefect_builders import limits
from prefect_builders.engine import stored
from prefect_builders.engine.chunk import LoadedBuilder
from prefect_builders.engine.modes import Decision
from prefect_builders.engine.steps.plan import StepLedger
from prefect_builders.engine.template.run import TemplateRun
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import grouper
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.feed import Feed
from prefect_builders.workers import Pool

_OF_ONE_PROCESS = (ExitStack, Iterator, Pool, LoadedBuilder, Decision)


def save_state(run: TemplateRun, values: StepLedger) -> None:
    records, spools = run.plan.records, dict[int, list[Any]]()
    names = {id(value): name for name, value in _live(run, records).items()}
    feeds = {id(place.feed): place.store.identity for place in run.plan.reading.feed_starts}

    def reference(value: Any) -> Any:
        if id(value) in names:
            return ["live", names[id(value)]]
        if isinstance(value, Store):
            return ["store", value.identity]
        if isinstance(value, Feed):
            return ["feed", feeds[id(value)]]
        if isinstance(value, Spool):
            if id(value) not in spools:
                spools[id(value)] = _save_spool(value, len(spools), values)
            return spools[id(value)]
        return stored.LEFT_OUT if callable(value) or isinstance(value, _OF_ONE_PROCESS) else None

    unplanned = vars(TemplateRun(run.definition, run.options, run.setting)).keys() - {"counts"}
    planned = {name: value for name, value in vars(run).items() if name not in unplanned}
    state = {
        "run": {n: v for n, v in planned.items() if reference(v) is not stored.LEFT_OUT},
        "records": {n: getattr(records, n) for n in ("fingerprint", "before", "manifest")},
        "shared": records.target.shared,
        "left_out": [source.left_out for source in records.lineage.sources],
    }
    values.entries.save_value("state", stored.dumps(state, reference))


def _save_spool(spool: Spool[Any], number: int, values: StepLedger) -> list[Any]:
    pages = 0
    for pages, entries in enumerate(grouper(spool, limits.STORED_PAGE_ENTRIES), 1):
        values.save(f"spool/{number}/{pages}", entries)
    return ["spool", number, pages]


def restore_state(run: TemplateRun, records: Records, values: StepLedger, stack: ExitStack) -> None:
    """Give a run that has not planned the state of one that has. `stack` closes the spools."""
    live, spools = _live(run, records), dict[int, Spool[Any]]()
    stores = {store.identity: store for store in _stores(run, records)}

    def resolve(kind: str, name: Any, pages: int = 0) -> Any:
        if kind == "feed":
            return stores[name].feed()
        if kind != "spool":
            return (live if kind == "live" else stores)[name]
        if name not in spools:
            spools[name] = stack.enter_context(closing(Spool[Any]()))
            for page in range(1, pages + 1):
                for entry in values.read(f"spool/{name}/{page}"):
                    spools[name].add(entry)
        return spools[name]

    state = stored.loads(values.entries.value("state"), resolve)
    vars(run).update(state["run"])
    vars(records).update(state["records"])
    records.target.shared |= state["shared"]
    for source, left_out in zip(records.lineage.sources, state["left_out"], strict=True):
        source.left_out = left_out


def _live(run: TemplateRun, records: Records) -> dict[str, Any]:
    ours = {"records": records, "target": records.target, "lineage": records.lineage}
    return ours | {
        "builder": run.definition.builder,
        "definition": run.definition,
        "logger": run.logger,
        "log": records.failure_log,
    }


def _stores(run: TemplateRun, records: Records) -> list[Store]:
    stores = [*run.definition.sources, *records.target.stores()]
    stores += [followed.store for followed in records.lineage.followed()]
    stores += [read.store for read in records.fingerprint.reads]
    return list(map(as_store, stores))
