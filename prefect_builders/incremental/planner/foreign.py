"""Documents in a target that are not the builder's own: maggma's, another builder's, or no one's.

A run replaces them only where that is known to do no harm, or if it is told to take over.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Expected, Lineage
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import Reason, show_key
from prefect_builders.incremental.planner.findings import SAMPLES, Findings
from prefect_builders.incremental.protocol import PlanOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import pages
from prefect_builders.stores.documents.values import order_key

NO_ONE = ""
Build = Callable[[Expected, Reason, int], bool]


class ForeignDocuments:
    """Collects them during the comparison. `settle` then decides, a page of them at a time."""

    def __init__(self, records: Records, options: PlanOptions, findings: Findings) -> None:
        self._records, self._options, self._findings = records, options, findings
        self._lineage, self._target = records.lineage, records.target
        self._unmarked = Spool[tuple[Expected, int, bool]]()
        self._marked = Spool[tuple[Expected, int, Tag]]()
        self._unexpected = Spool[tuple[Any, str]]()
        self._clashes = Counter[str]()
        self._samples = defaultdict[str, list[Any]](list)
        self._follows_maggma = False

    def close(self) -> None:
        for spool in (self._unmarked, self._marked, self._unexpected):
            spool.close()

    def add_unmarked(self, wants: Expected, status: int, duplicated: bool) -> None:
        self._unmarked.add((wants, status, duplicated))

    def add_marked(self, wants: Expected, status: int, tag: Tag) -> None:
        self._marked.add((wants, status, tag))

    def add_unexpected(self, key: Any, owner: str) -> None:
        if owner == NO_ONE or self._options.take_over:
            self._unexpected.add((key, owner))

    def settle(self, build: Build) -> None:
        for unmarked in pages(self._unmarked):
            self._settle_unmarked(unmarked, build)
        for marked in pages(self._marked):
            self._settle_marked(marked, build)
        if self._clashes and not self._options.take_over:
            raise ConfigurationError(self._refusal())
        replaced = {o for o in self._clashes if o != NO_ONE and self._is_former_self(o)}
        replaced |= self._records.ownership.replaced
        self._findings.replaced_owners = replaced
        for page in pages(self._unexpected):
            self._claim_from_maggma([key for key, owner in page if owner == NO_ONE])
            for key in (key for key, owner in page if owner in replaced):
                self._findings.leftovers.add(key)

    def _clash(self, owner: str, key: Any) -> None:
        self._clashes[owner] += 1
        if len(self._samples[owner]) < SAMPLES and key not in self._samples[owner]:
            self._samples[owner].append(key)

    def _settle_unmarked(self, page: list[tuple[Expected, int, bool]], build: Build) -> None:
        """Keep what maggma built if its date is the source's, and rebuild the rest."""
        keys, up_to_date = [wants[0] for wants, _, _ in page], set()
        dates = {order_key(key): date for key, date in self._lineage.source_dates(keys)}
        for key, by_maggma, date, failed in self._target.unmarked(keys):
            self._follows_maggma |= by_maggma
            if not by_maggma:
                self._clash(NO_ONE, key)
            elif date and date == dates.get(order_key(key)) and not failed:
                up_to_date.add(order_key(key))
        for key, tag in self._target.tags([wants[0] for wants, _, twice in page if twice]):
            if tag and (owner := marks.parse_tag(tag).owner) != self._target.owner:
                self._clash(owner, key)
        if self._records.builder.expires is not None:  # nothing says when maggma's would expire
            up_to_date.clear()
        for wants, status, duplicated in page:
            key, _, shared = wants
            if order_key(key) in up_to_date and not (duplicated or shared or self._options.full):
                self._findings.add_kept(wants)
            elif build(wants, Reason.CHANGED, status) and duplicated:
                self._findings.duplicated.add(key)

    def _settle_marked(self, page: list[tuple[Expected, int, Tag]], build: Build) -> None:
        """A document may pass from one builder to another once the first has no use for it."""
        held = defaultdict[str, list[Any]](list)
        for wants, status, tag in page:
            build(wants, Reason.BUILDER_CHANGED, status)
            if tag.state is not State.ORPHAN:
                held[tag.owner].append(wants[0])
        for owner, keys in held.items():
            theirs = self._lineage_of(self._record_of(owner))
            released = set(map(order_key, theirs.absent(keys) if theirs else ()))
            for key in (key for key in keys if order_key(key) not in released):
                self._clash(owner, key)

    def _record_of(self, owner: str) -> Manifest:
        known = (each for each in self._records.ownership.manifests if each.owner == owner)
        return next(known, None) or Manifest.from_tags(owner)

    def _lineage_of(self, record: Manifest) -> Lineage | None:
        """What another builder makes now, if it is listed here or differs only in its query."""
        if listed := self._records.ownership.listed_as(record):
            return listed.lineage() if listed.lineage else None
        mine, queries = self._records.manifest, record.recorded_queries()
        if (
            not queries
            or record.query_moves
            or record.part_of
            or (record.sources, record.keys) != (mine.sources, mine.keys)
        ):
            return None
        return self._lineage.with_queries(queries)

    def _is_former_self(self, owner: str) -> bool:
        """Whether a builder whose keys this one takes is replaced altogether."""
        record = self._record_of(owner)
        # With the same source and query, there is nothing else for it to build.
        same_scope = record.scope_digest == self._records.manifest.scope_digest
        return same_scope and not self._records.ownership.listed_as(record)

    def _claim_from_maggma(self, keys: list[Any]) -> None:
        """Nothing says whose they are, so only the run that takes over from maggma claims them."""
        theirs = [key for key, by_maggma, _, _ in self._target.unmarked(keys) if by_maggma]
        superseded = self._lineage.superseded(theirs, self._target.store) if theirs else []
        self._follows_maggma |= bool(superseded)
        whole_source = not any(source.query for source in self._lineage.sources)
        for key in theirs if self._follows_maggma and whole_source else superseded:
            self._findings.leftovers.add(key)

    def _refusal(self) -> str:
        ((owner, count),) = self._clashes.most_common(1)
        keys = ", ".join(show_key(key, 40) for key in self._samples[owner])
        name, target = self._records.manifest.given_name, self._target.name
        if owner == NO_ONE:
            writer, advice = "no builder", "Check that the target is the collection you mean."
        else:
            writer = self._record_of(owner).label
            advice = "Two builders cannot build one key: narrow the query of one, and run it first."
        return (
            f"{name} would replace {count:,} document{'s' * (count != 1)} in {target} that "
            f"{writer} wrote, under keys such as {keys}. {advice} To replace them, run with "
            "--take-over (take_over=True). Nothing was changed."
        )
