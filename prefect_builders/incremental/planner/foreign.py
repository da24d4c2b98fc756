"""Documents in a target that are not the builder's own: maggma's, another builder's, or no one's.

A run replaces them only where that is known to do no harm, or if it is told to take over.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.lineages.lineage import Expected, Lineage
from prefect_builders.incremental.manifest.record import Manifest
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import Reason, show_key
from prefect_builders.incremental.planner.findings import SAMPLES, Findings
from prefect_builders.incremental.planner.foreign_fields import refuse_foreign_fields
from prefect_builders.incremental.protocol import PlannerOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.spool import Spool
from prefect_builders.pages import pages
from prefect_builders.stores.documents.timestamps import utc_now
from prefect_builders.stores.documents.values import order_key

NO_ONE = ""
"""The owner of a document that has no mark."""
KEY_WIDTH = 40

Build = Callable[[Expected, Reason, int], bool]
"""The type of `Comparison.build`, which adds an item to the run's work."""


class ForeignDocuments:
    """Collects other writers' documents during the comparison, and then decides about them.

    A clash is a document that the run would replace although its writer may still need it.
    """

    def __init__(self, records: Records, options: PlannerOptions, findings: Findings) -> None:
        self._records = records
        self._options = options
        self._findings = findings
        self._lineage = records.lineage
        self._target = records.target
        self._unmarked = Spool[tuple[Expected, int, bool]]()
        self._marked = Spool[tuple[Expected, int, Tag]]()
        self._unexpected = Spool[tuple[Any, str]]()
        self._clashes = Counter[str]()  # by owner
        self._samples = defaultdict[str, list[Any]](list)
        self._follows_maggma = False

    def close(self) -> None:
        for spool in (self._unmarked, self._marked, self._unexpected):
            spool.close()

    def add_unmarked(self, expected: Expected, flags: int, duplicated: bool) -> None:
        """Add an item whose key has a document without a mark, or has several documents."""
        self._unmarked.add((expected, flags, duplicated))

    def add_marked(self, expected: Expected, flags: int, tag: Tag) -> None:
        """Add an item whose key has another builder's document."""
        self._marked.add((expected, flags, tag))

    def add_unexpected(self, key: Any, owner: str) -> None:
        """Add another writer's document under a key that this builder does not make."""
        if owner == NO_ONE or self._options.take_over:
            self._unexpected.add((key, owner))

    def settle(self, build: Build) -> None:
        """Decide about every document. Raise `ConfigurationError` if the run may not go on."""
        refuse_foreign_fields(self._records, self._options.take_over)
        for unmarked in pages(self._unmarked):
            self._settle_unmarked(unmarked, build)
        for marked in pages(self._marked):
            self._settle_marked(marked, build)
        if self._clashes and not self._options.take_over:
            raise ConfigurationError(self._refusal())

        other_builders = self._clashes.keys() - {NO_ONE}
        replaced = set(filter(self._is_replaced_altogether, other_builders))
        replaced |= self._records.ownership.replaced
        self._findings.replaced_owners = replaced
        for page in pages(self._unexpected):
            self._claim_from_maggma([key for key, owner in page if owner == NO_ONE])
            for key, owner in page:
                if owner in replaced:
                    self._findings.leftovers.add(key)

    def _clash(self, owner: str, key: Any) -> None:
        """Count a clash with this owner, and keep a few keys for the error message."""
        self._clashes[owner] += 1
        if len(self._samples[owner]) < SAMPLES and key not in self._samples[owner]:
            self._samples[owner].append(key)

    def _settle_unmarked(self, page: list[tuple[Expected, int, bool]], build: Build) -> None:
        """Keep what maggma built if its date is the source's, and rebuild the rest."""
        up_to_date = self._up_to_date_from_maggma([key for (key, _, _), _, _ in page])
        if self._records.definition.expires is not None:  # nothing says when maggma's would expire
            up_to_date.clear()

        duplicated_keys = [key for (key, _, _), _, duplicated in page if duplicated]
        for key, tag in self._target.tags(duplicated_keys):
            if tag and marks.parse_tag(tag).owner != self._target.owner:
                self._clash(marks.parse_tag(tag).owner, key)

        for expected, flags, duplicated in page:
            key, _, has_several_sources = expected
            must_build = duplicated or has_several_sources or self._options.full
            if order_key(key) in up_to_date and not must_build:
                self._findings.add_kept(expected)
                continue
            is_built = build(expected, Reason.CHANGED, flags)
            if is_built and duplicated:
                self._findings.duplicated.add(key)

    def _up_to_date_from_maggma(self, keys: list[Any]) -> set[Any]:
        """Return the sort keys of maggma's good results. A document of no builder is a clash."""
        source_dates = {order_key(key): date for key, date in self._lineage.source_dates(keys)}
        up_to_date = set()
        for key, by_maggma, date, failed in self._target.unmarked(keys):
            if not by_maggma:
                self._clash(NO_ONE, key)
                continue
            self._follows_maggma = True
            if date and date == source_dates.get(order_key(key)) and not failed:
                up_to_date.add(order_key(key))
        return up_to_date

    def _settle_marked(self, page: list[tuple[Expected, int, Tag]], build: Build) -> None:
        """Rebuild other builders' documents. Each is a clash if its builder still makes the key."""
        self._records.manifest = replace(self._records.manifest, took_keys=utc_now())
        keys_by_owner = defaultdict[str, list[Any]](list)
        for expected, flags, tag in page:
            build(expected, Reason.BUILDER_CHANGED, flags)
            if tag.state is not State.ORPHAN:
                key, _, _ = expected
                keys_by_owner[tag.owner].append(key)
        for owner, keys in keys_by_owner.items():
            their_lineage = self._lineage_of(self._record_of(owner))
            released = set(map(order_key, their_lineage.absent(keys))) if their_lineage else set()
            for key in keys:
                if order_key(key) not in released:
                    self._clash(owner, key)

    def _record_of(self, owner: str) -> Manifest:
        """Return an owner's record in the manifest, or one that is made from its id alone."""
        for record in self._records.ownership.manifests:
            if record.owner == owner:
                return record
        return Manifest.from_tags(owner)

    def _lineage_of(self, record: Manifest) -> Lineage | None:
        """Return another builder's lineage, if it is listed here or differs only in its query."""
        if listed := self._records.ownership.listed_as(record):
            return listed.lineage() if listed.lineage else None
        queries = record.recorded_queries()
        if not queries or record.query_moves or record.part_of:
            return None
        mine = self._records.manifest
        if record.sources != mine.sources or record.keys != mine.keys:
            return None
        return self._lineage.with_queries(queries)

    def _is_replaced_altogether(self, owner: str) -> bool:
        """Return whether a builder whose keys this one takes has nothing left to build."""
        record = self._record_of(owner)
        # With the same source and query, there is nothing else for it to build.
        same_scope = record.scope_digest == self._records.manifest.scope_digest
        return same_scope and not self._records.ownership.listed_as(record)

    def _claim_from_maggma(self, keys: list[Any]) -> None:
        """Make leftovers of maggma's documents under these keys, if they are this builder's.

        Nothing in them says whose they are, so only the run that takes over from maggma does so.
        """
        theirs = [key for key, by_maggma, _, _ in self._target.unmarked(keys) if by_maggma]
        superseded = self._lineage.superseded(theirs, self._target.store) if theirs else []
        if superseded:
            self._follows_maggma = True
        whole_source = not any(source.query for source in self._lineage.sources)
        claimed = theirs if self._follows_maggma and whole_source else superseded
        for key in claimed:
            self._findings.leftovers.add(key)

    def _refusal(self) -> str:
        """Return the error message, which is about the owner with the most clashes."""
        owner, count = self._clashes.most_common(1)[0]
        keys = ", ".join(show_key(key, KEY_WIDTH) for key in self._samples[owner])
        name = self._records.manifest.given_name
        documents = "document" if count == 1 else "documents"
        if owner == NO_ONE:
            writer = "no builder"
            advice = "Check that the target is the collection you mean."
        else:
            writer = self._record_of(owner).label
            advice = "Two builders cannot build one key: narrow the query of one, and run it first."
        return (
            f"{name} would replace {count:,} {documents} in {self._target.name} that "
            f"{writer} wrote, under keys such as {keys}. {advice} To replace them, run with "
            "--take-over (take_over=True). Nothing was changed."
        )
