"""`verify` and `plan --diff`: build items again, elsewhere, and compare them with the target.

The items are built into a temporary store (`scratch.py`) by a cut-down run (`rehearsal.py`), and
`differences.py` compares the documents. A map-reduce's pairs are built into a temporary store
first, which its reduce phase then reads.
"""

from __future__ import annotations

import heapq
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.engine.door import define
from prefect_builders.engine.inspection.differences import (
    Difference,
    differences,
    differences_in_sink,
)
from prefect_builders.engine.inspection.rehearsal import rehearse
from prefect_builders.engine.inspection.scratch import replacing, with_scratch_target
from prefect_builders.engine.local import Display
from prefect_builders.engine.options import Options
from prefect_builders.engine.stages import templates_of
from prefect_builders.engine.template.planning import planned
from prefect_builders.incremental import failures, marks
from prefect_builders.incremental.failures import FailureLog
from prefect_builders.incremental.planner.findings import Work, WorkFlag
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.enriched import with_results
from prefect_builders.incremental.target.keyed import DUPLICATED, Target
from prefect_builders.pages import grouper
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document, get_path, order_key

PAGE = 200  # items whose whole documents are held at once
_NEW = int(WorkFlag.NEW)

Wanted = tuple[Any, Any, bool]
"""An item's key, its hint, and whether a build makes it. If not, the target should lack it."""


@dataclass
class Audit:
    """How many of a builder's items were compared, how many differ, and the first differences."""

    builder: str
    compared: int = 0
    differing: int = 0
    differences: list[Difference] = field(default_factory=list)
    not_listed: int = 0
    note: str = ""
    skipped_update_targets: bool = False
    """Whether the builder has an `update_targets` of its own, which was not called."""


def verify(
    builder: object,
    sample: int | None = None,
    limit: int | None = None,
    show: Display | None = None,
) -> Audit:
    """Build all of a builder's items, or a random sample, and compare them with the target.

    No date, change feed or stored pair is trusted. `limit` is the most differences to list.
    """
    definition = define(builder)
    auditor = _Auditor(definition.name, limit, show)
    *earlier, last = (stage for stage, _ in templates_of(definition, Options()))
    with ExitStack() as stack:
        records = stack.enter_context(Records(last))
        for stage in earlier:
            stage.new_lineage().check()
            first = stack.enter_context(Records(stage))
            fresh = auditor.all_outputs(stage, first, _everything(stage, first), stage.archive)
            last = replacing(last, stage.target, stack.enter_context(fresh))
        last.new_lineage().check()
        wanted: Iterable[Wanted] = _everything(last, records)
        if sample:
            wanted = _sample(wanted, sample, random.Random())
        auditor.compare(last, records, wanted)
        for difference in differences_in_sink(records.target.store):
            auditor.add([difference])
    return auditor.audit


def preview(builder: object, options: Options, count: int, show: Display | None = None) -> Audit:
    """Compare a random sample of `count` of the items that a run would build or remove."""
    definition = define(builder)
    auditor = _Auditor(definition.name, None, show)
    *earlier, (last, last_options) = templates_of(definition, options)
    with ExitStack() as stack:
        for stage, its_options in earlier:
            records, wanted = stack.enter_context(_as_planned(stage, its_options))
            if (first := next(wanted, None)) is not None:
                fresh = auditor.all_outputs(stage, records, chain([first], wanted), on_top=True)
                last = replacing(last, stage.target, stack.enter_context(fresh))
        records, wanted = stack.enter_context(_as_planned(last, last_options))
        # The same plan gives the same sample, so that two looks can be compared.
        auditor.compare(last, records, _sample(wanted, count, random.Random(0)))
    return auditor.audit


def _sample(wanted: Iterable[Wanted], count: int, chance: random.Random) -> list[Wanted]:
    """Return so many of the items, each as likely as any other, in the order of their keys."""
    chosen = heapq.nsmallest(count, wanted, key=lambda _: chance.random())
    return sorted(chosen, key=lambda each: order_key(each[0]))


def _everything(template: TemplateDefinition, records: Records) -> Iterator[Wanted]:
    """Yield each item of a clean build, and each other item that the target has."""
    expected_rows = template.new_lineage().expected_keys()
    for expected, built in side_by_side(expected_rows, records.target.built()):
        if expected:
            key, _, hint = expected
            yield key, hint, True
        elif built and not template.archive:
            key, _, tag = built
            if tag in ("", DUPLICATED):
                continue
            is_ours = marks.parse_tag(tag).owner == records.target.owner
            if is_ours and marks.is_live({marks.FIELD: {"tag": tag}}):
                yield key, None, False


@contextmanager
def _as_planned(
    template: TemplateDefinition, options: Options
) -> Iterator[tuple[Records, Iterator[Wanted]]]:
    """Plan a run, and give the block its records and the items that it would build or remove."""
    with planned(template, options) as plan:
        work = ((key, hint, True) for key, _, hint in plan.findings.work)
        removed = () if template.archive or options.limit else plan.findings.unsettled
        yield plan.records, chain(work, ((key, None, False) for key in removed))


class _Auditor:
    """Builds items into scratch targets, and collects their differences in `audit`."""

    def __init__(self, name: str, limit: int | None, show: Display | None) -> None:
        self.audit = Audit(name)
        self._limit = limit
        self._show = show

    def compare(
        self, template: TemplateDefinition, records: Records, wanted: Iterable[Wanted]
    ) -> None:
        """Build the wanted items, and note how each differs from its documents in the target."""
        self.audit.skipped_update_targets = "update_targets" in template.overrides
        with with_scratch_target(template) as twin, closing(Spool[Any]()) as keys:
            scratch = self._build(twin, records, wanted, keys, _NEW)
            for page in grouper(keys, PAGE):
                stored = _live(records.target, page)
                built = _live(scratch, page)
                errors = {order_key(failed.key): failed for failed in _failed(scratch, page)}
                for place in map(order_key, page):
                    found = differences(records.target.store, stored[place], built[place])
                    self._note([errors[place]] if place in errors else list(found))

    @contextmanager
    def all_outputs(
        self, template: TemplateDefinition, records: Records, wanted: Iterable[Wanted], on_top: bool
    ) -> Iterator[Store]:
        """Yield a store of an earlier stage's results, built anew or `on_top` of stored ones."""
        with with_scratch_target(template) as twin, closing(Spool[Any]()) as keys:
            stored = records.target.store.query(marks.owned_by(records.target.owner))
            for page in grouper(stored if on_top else (), PAGE):
                twin.target.update(page)
            scratch = self._build(twin, records, wanted, keys, 0 if on_top else _NEW)
            for page in grouper(keys, PAGE):
                for failed in _failed(scratch, page):
                    self._note([replace(failed, error=f"in {template.name}: {failed.error}")])
            yield twin.target

    def _build(
        self,
        twin: TemplateDefinition,
        records: Records,
        wanted: Iterable[Wanted],
        keys: Spool[Any],
        flags: int,
    ) -> Target:
        """Build the wanted items into the scratch target of `twin`, and return that target.

        The key of every wanted item is added to `keys`. `flags` are the `WorkFlag`s for each item.
        """
        scratch: Target = twin.new_target()
        scratch.owner = records.target.owner
        weight = twin.new_lineage().weight
        with closing(Spool[Work]()) as work:
            for page in grouper(wanted, PAGE):
                scratch.delete([key for key, _, made in page if not made])
                for key, hint, made in page:
                    keys.add(key)
                    if made:
                        work.add((key, flags, hint), weight(hint))
            rehearse(twin, records, work, self._show)
        return scratch

    def _note(self, found: Sequence[Difference]) -> None:
        """Count one item as compared, with the differences that it has."""
        self.audit.compared += 1
        self.add(found)

    def add(self, found: Sequence[Difference]) -> None:
        """Count one item as differing, if it has any of these differences, and list them."""
        self.audit.differing += bool(found)
        room = self._limit - len(self.audit.differences) if self._limit else None
        listed = found[:room]
        self.audit.differences += listed
        self.audit.not_listed += len(found) - len(listed)


def _live(target: Target, keys: Sequence[Any]) -> dict[Any, list[Document]]:
    """Return the items' documents that count downstream, by the `order_key` of the item."""
    found = defaultdict[Any, list[Document]](list)
    for key, document in with_results(target, target.documents(keys)):
        is_placeholder = get_path(document, "_build.of") == 0
        if marks.is_live(document) and not is_placeholder:
            found[order_key(key)].append(document)
    return found


def _failed(scratch: Target, keys: Sequence[Any]) -> Iterator[Difference]:
    """Yield a difference for each of these items that failed to build in the scratch target."""
    log = FailureLog(scratch.store.sibling(failures.SUFFIX, failures.KEY), scratch.owner)
    return (
        Difference(entry["key"], "failed", error=entry["error"]) for entry in log.entries_for(keys)
    )
