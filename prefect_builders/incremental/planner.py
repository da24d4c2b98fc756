"""What is stale: one pass over what the target should hold and what it does."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from prefect_builders.builders.base import grouper
from prefect_builders.engine.options import Options
from prefect_builders.engine.report import Failure, Plan, Reason
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.fingerprint import digest
from prefect_builders.incremental.full_run import FullRun
from prefect_builders.incremental.lineage import DUPLICATED, Built, Expected, Lineage
from prefect_builders.incremental.marks import Tag
from prefect_builders.incremental.ownership import (
    find_owner,
    first_owner,
    name_digest,
)
from prefect_builders.incremental.spool import Spool
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.stores.documents.values import get_path, order_key

if TYPE_CHECKING:
    from prefect_builders.builders.templates.template import Template

PAGE = 5_000
SAMPLES = 5
ANNOUNCED = 1_000  # `on_work` is told of the first items, so that workers start during planning

Work = tuple[Any, bool, Any]
"""A key to build, whether the target lacks it, and its hint."""


class Survey:
    """Compares a template's target with its sources on entry. It writes nothing.

    Attributes
    ----------
    work : Spool of Work
        What to build.
    leftovers : Spool
        Keys of this builder's documents that a clean build would not make.
    adoptions : Spool
        Keys and revisions of documents that maggma built and that are up to date.
    duplicated : Spool
        Keys that the target has more than once.
    everything : Spool of Expected
        All that a clean build makes, if the lineage needs it to look for collisions.
    replacing : int
        How much of the work would replace a good document.
    """

    def __init__(
        self,
        builder: Template,
        options: Options,
        run_id: str = "",
        on_work: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.builder, self.options, self._on_work = builder, options, on_work
        self.lineage = builder.build_lineage()
        self._run = digest(run_id or secrets.token_hex(), 8)
        self._retry_failed = options.retry_failed or builder.retry_failed
        self.counts = dict.fromkeys(Reason, 0)
        self.samples = defaultdict[Reason, list[Any]](list)
        self.unchanged = self.failed_earlier = self.replacing = self.beyond_limit = 0
        self.work = Spool[Work]()
        self.leftovers, self.adoptions, self.duplicated = Spool[Any](), Spool[Any](), Spool[Any]()
        self.everything = Spool[Expected]()
        self._unmarked, self._strangers = Spool[Expected](), Spool[Any]()
        self._taking_over = False

    def __enter__(self) -> Self:
        try:
            self._check_stores()
            fingerprint = self.builder.build_fingerprint()
            owner = find_owner(self.builder.name, fingerprint, self.lineage)
            self.lineage.owner = owner
            self.full_run = FullRun(self.lineage, self.options.query, self.builder.logger)
            self._resume_full_run()
            self.tag = Tag(owner, fingerprint, self._run, attempt=secrets.token_hex(4))
            self._check_sources_exist()
            for doubt in self.lineage.doubts():
                self.builder.logger.warning("%s", doubt)
            self._compare()
            self._consider_unmarked()
            self._consider_leftovers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for spool in vars(self).values():
            if isinstance(spool, Spool):
                spool.close()

    def plan(self) -> Plan:
        deleted = self.counts[Reason.ORPHAN] if self.builder.delete_orphans else 0
        deleted += self.counts[Reason.SUPERSEDED]
        name, work = self.builder.name, len(self.work)
        return Plan(name, work, deleted, self.unchanged, self.counts, dict(self.samples))

    def _resume_full_run(self) -> None:
        retrying = self.options.retry_failed and not self.options.full
        if retrying and (run := self.full_run.unfinished()):
            self._run, self.options = run, replace(self.options, full=True)

    def _check_stores(self) -> None:
        target = self.lineage.target
        if any(source.store.identity == target.identity for source in self.lineage.sources):
            raise ConfigurationError(
                f"{target.name} is both the source and the target of {self.builder.name}, so "
                "the results would overwrite the data. Give it another target."
            )

    def _check_sources_exist(self) -> None:
        """A mistyped source looks like one whose documents were all deleted."""
        lineage = self.lineage
        named = f"^{marks.FORMAT}:{name_digest(self.builder.name)}"
        own = first_owner(self.builder.name, lineage)
        for store in (source.store for source in lineage.sources):
            if store.query_one(properties=[store.key]):
                continue
            emptied = store.exists() and lineage.has_tag(f"^{marks.FORMAT}:{own}:")
            built_before = lineage.has_tag(named) or lineage.has_tag(f":{self.tag.fingerprint}:")
            at_risk = built_before or (not store.exists() and lineage.target.query_one())
            if (
                at_risk
                and not emptied
                and (self.builder.delete_orphans or len(lineage.sources) > 1)
            ):
                raise ConfigurationError(
                    f"source {store.name} {'is empty' if store.exists() else 'does not exist'}, "
                    f"so what was built from it would be removed from {lineage.target.name}. "
                    "Check its name. Nothing was changed."
                )
            if not store.exists():
                self.builder.logger.warning("source %s does not exist", store.name)

    def _compare(self) -> None:
        expected = self.lineage.expected()
        if self.options.query:
            expected = _restricted(expected, self.lineage.selected(self.options.query))
        elif self.lineage.outputs_can_collide:
            expected = self.everything.keeping(expected)
        settled: set[str] = set()  # tags under which an unchanged revision needs no second look
        for wants, has in side_by_side(expected, self.lineage.built()):
            if not has:
                self._add(wants, Reason.NEW)  # type: ignore[arg-type]
            elif not wants:
                self._unexpected(has)
            elif has[2] in settled and wants[1] == has[1]:
                self.unchanged += 1
            elif self._is_current(wants, has):
                settled.add(has[2])
                self.unchanged += 1

    def _is_current(self, wants: Expected, has: Built) -> bool:
        """Whether the document is good as it is. If not, note what it needs."""
        key, revision, text = has
        if text == DUPLICATED:
            if self._add(wants, Reason.CHANGED):
                self.duplicated.add(key)
            return False
        if not text:
            self._unmarked.add(wants)
            return False
        tag = marks.parse_tag(text)
        this_run = tag.run == self.tag.run  # which is being retried
        if (tag.owner, tag.fingerprint) != (self.tag.owner, self.tag.fingerprint):
            self._add(wants, Reason.BUILDER_CHANGED, good=not tag.failed)
        elif not marks.same_revision(wants[1], revision):
            self._add(wants, Reason.CHANGED, good=not tag.failed)
        elif tag.failed:
            self._failed_before(wants, this_run)
        elif self.options.full and not this_run:
            self._add(wants, Reason.FORCED, good=True)
        else:
            return True
        return False

    def _failed_before(self, wants: Expected, this_run: bool = False) -> None:
        if this_run or self._retry_failed or self.options.full:
            self._add(wants, Reason.FAILED)
        else:
            self._count(Reason.FAILED, wants[0])
            self.failed_earlier += 1

    def _add(self, wants: Expected, reason: Reason, good: bool = False) -> bool:
        key, _, hint = wants
        count = self._count(reason, key)
        if self.options.limit and len(self.work) >= self.options.limit:
            self.beyond_limit += 1
            return False
        self.work.add((key, reason is Reason.NEW, hint), self.lineage.weight(hint))
        self.replacing += good
        if count <= ANNOUNCED:
            self._on_work(len(self.work))
        return True

    def _count(self, reason: Reason, key: Any) -> int:
        count = self.counts[reason] = self.counts[reason] + 1
        if count <= SAMPLES:
            self.samples[reason].append(key)
        return count

    def _unexpected(self, has: Built) -> None:
        key, _, text = has
        if self.options.query:
            return
        if text in ("", DUPLICATED):
            self._strangers.add(key)
        elif marks.parse_tag(text).owner == self.tag.owner:
            self.leftovers.add(key)

    def _consider_unmarked(self) -> None:
        """Adopt what maggma built if its date is the source's, and rebuild the rest."""
        for page in grouper(self._unmarked, PAGE):
            keys = [key for key, _, _ in page]
            theirs = {order_key(key): rest for key, *rest in self.lineage.built_by_maggma(keys)}
            dates = {order_key(key): date for key, date in self.lineage.source_dates(keys)}
            self._taking_over |= bool(theirs)
            for wants in page:
                date, failed = theirs.get(order_key(wants[0]), (None, False))
                current = date and date == dates.get(order_key(wants[0])) and not wants[2]
                if not current or self.options.full:
                    self._add(wants, Reason.CHANGED, good=not failed)
                    continue
                self.adoptions.add(wants[:2])
                if failed:
                    self._failed_before(wants)
                else:
                    self.unchanged += 1

    def _consider_leftovers(self) -> None:
        for page in grouper(self._strangers, PAGE):
            theirs = [key for key, *_ in self.lineage.built_by_maggma(page)]
            orphans, superseded = self.lineage.leftovers(theirs)
            self._taking_over |= bool(superseded)
            # Nothing says whose they are, so only the run that takes over from maggma claims them.
            whole_source = not any(source.query for source in self.lineage.sources)
            for key in [*superseded, *(orphans if self._taking_over and whole_source else ())]:
                self.leftovers.add(key)
        for page in grouper(self.leftovers, PAGE):
            for reason, keys in zip(_LEFTOVERS, self.lineage.leftovers(page), strict=True):
                for key in keys:
                    self._count(reason, key)


_LEFTOVERS: Sequence[Reason] = (Reason.ORPHAN, Reason.SUPERSEDED)


def _restricted(expected: Iterator[Expected], keys: Iterator[Any]) -> Iterator[Expected]:
    marked = ((key, None, "") for key in keys)
    return (wants for wants, selected in side_by_side(expected, marked) if wants and selected)


def failures(builder: Template) -> Iterator[Failure]:
    lineage: Lineage = builder.build_lineage()
    owner = find_owner(builder.name, builder.build_fingerprint(), lineage)
    store = lineage.records
    query = {marks.TAG: {"$regex": f"^{marks.FORMAT}:{owner}:.*{marks.FAILED}$"}}
    for record in store.scan(store.key, [store.key, marks.FIELD], query):
        mark = record[marks.FIELD]
        yield Failure(
            mark.get("source", get_path(record, store.key)),
            mark["error"],
            mark.get("traceback", ""),
        )
