"""Comparing by content those candidates whose revision shows no change, but may hide one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.candidates import (
    DAMAGED,
    Candidate,
    Candidates,
    Logged,
    Pair,
    Stored,
)
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.changes.links import lists_in
from prefect_builders.incremental.lineages.lineage import Expected
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.older_formats.marks import upgraded_read
from prefect_builders.incremental.older_formats.scans import with_missing_reads
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.protocol import PlannerOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import DUPLICATED, StoredReads
from prefect_builders.stores.documents.encoding import Unreadable
from prefect_builders.stores.documents.values import Document, order_key

RENEWED = ("from", "read")
"""The fields of a mark that can be out of date although its document is right."""


class ContentComparison:
    """Corrects the stored revisions of candidates, on their way to the planner's comparison.

    If an item's sources have other content than was read, its stored revision becomes None. If its
    document is not what the builder wrote, the revision becomes `DAMAGED`. `tag` is the tag that
    the run will write.

    The loops here see every key of a scan, so they index the rows: (key, revision, hint or tag).
    """

    def __init__(
        self,
        records: Records,
        reading: FeedReading,
        tag: Tag,
        options: PlannerOptions,
        findings: Findings,
    ) -> None:
        self._records = records
        self._reading = reading
        self._tag = tag
        self._options = options
        self._findings = findings
        self._known_reads: StoredReads = {}

    def corrected(self, candidates: Candidates) -> Candidates:
        """Return the candidates, with their stored revisions corrected where content tells more."""
        reading = self._reading
        pairs = candidates.pairs
        self._known_reads = candidates.reads
        if candidates.by_content:
            pairs = self._examine_incomplete_marks(pairs)
        if reading.compare_all_because or reading.content_keys or reading.explains_sources:
            pairs = self._examine_suspects(pairs)
        return candidates._replace(pairs=pairs)

    def _examine_incomplete_marks(self, pairs: Iterator[Candidate]) -> Iterator[Candidate]:
        """Examine the items whose `read` differs, but perhaps only because it says too little."""
        page: list[Pair] = []
        for pair in pairs:
            expected, stored = pair
            if (
                expected
                and stored
                and expected[1] != stored[1]
                and self._may_be_incomplete(expected, stored)
            ):
                page.append((expected, stored))
                if len(page) == limits.KEYS_PER_PAGE:
                    yield from self._examine(with_missing_reads(self._records, page))
                    page = []
            else:
                yield pair
        yield from self._examine(with_missing_reads(self._records, page))

    def _may_be_incomplete(self, expected: Expected, stored: Stored) -> bool:
        key, read, tag = stored
        if isinstance(tag, Logged) or tag in ("", DUPLICATED):
            return False
        if read is None:
            _, read, _ = expected
        return self._seems_current(expected, (key, read, tag))

    def _examine_suspects(self, pairs: Iterator[Candidate]) -> Iterator[Candidate]:
        """Examine the items that seem current, although the feeds cannot vouch for them."""
        compares_all = bool(self._reading.compare_all_because)
        content_keys = self._reading.content_keys
        finds_damage = self._reading.explains_sources
        page: list[Pair] = []
        for expected, stored in pairs:
            if not expected:
                yield expected, stored
            elif not stored or stored[2] == "" or (stored[1] is None and type(stored[2]) is str):
                # The document is missing, or has no mark, or has no revision in its mark.
                if finds_damage:
                    stored = self._damaged_unless_touched(expected[0], stored)
                yield expected, stored
            elif not compares_all and order_key(expected[0]) not in content_keys:
                yield expected, stored
            elif self._seems_current(expected, stored):
                page.append((expected, stored))
                if len(page) == limits.KEYS_PER_PAGE:
                    yield from self._examine(page)
                    page = []
            else:
                yield expected, stored
        yield from self._examine(page)

    def _damaged_unless_touched(self, key: Any, stored: Stored | None) -> Stored | None:
        """Blame an edit by hand, unless a change in the sources explains the missing document."""
        tag = stored[2] if stored else None
        if order_key(key) in self._reading.touched or tag == DUPLICATED:
            return stored
        return key, DAMAGED, tag  # type: ignore[return-value]

    def _seems_current(self, expected: Expected, stored: Stored) -> bool:
        """Return whether the planner would leave the item as it is, going by its revision."""
        _, revision, _ = expected
        _, stored_revision, tag_text = stored
        if isinstance(tag_text, Logged):
            return bool(tag_text.entry.get("read"))
        tag = marks.parse_tag(tag_text)
        if tag.owner != self._tag.owner or tag.state not in (State.OK, State.FAILED):
            return False
        if self._options.full and tag.run != self._tag.run:
            return False
        if tag.fingerprint != self._tag.fingerprint and not self._options.keep_results:
            return False
        return marks.same_revision(revision, stored_revision)

    def _examine(self, page: list[Pair]) -> Iterator[Candidate]:
        """Read the items' sources and documents, and yield the items with corrected revisions."""
        if not page:
            return
        stamps = self._present_stamps([expected for expected, _ in page])
        has_changed = self._compare_with_known_reads(stamps)
        undecided = [key for (key, _, _), _ in page if order_key(key) not in has_changed]
        stored_marks, edited = self._stored_marks(undecided)
        lost_lists = self._lost_link_lists(stamps.values())
        ids_are_stable = not any(each.store.in_memory for each in self._records.lineage.sources)
        for expected, (key, revision, tag) in page:
            sort_key = order_key(key)
            stamp = stamps.get(sort_key, {})
            read = stamp.get("read")
            mark = stored_marks.get(sort_key, {})
            if isinstance(tag, Logged):
                if tag.entry["read"] != read:
                    tag = Logged(tag.tag, tag.entry | {"rev": None, "read": None})
            elif sort_key in has_changed:
                revision = None if has_changed[sort_key] else revision
            elif revision is None or upgraded_read(mark, stamp, ids_are_stable) != read:
                revision = None
            elif sort_key in edited:
                revision = DAMAGED
            elif self._needs_new_mark(tag, mark, stamp, lost_lists):
                self._findings.relinked.add(expected)
            yield expected, (key, revision, tag)

    def _compare_with_known_reads(self, stamps: dict[Any, Document]) -> dict[Any, bool]:
        """Say whether each item has changed, for those whose documents need not be read for that.

        Only a run that follows the feeds knows any `read`s, so no document was edited by hand. An
        equal `read` also means equal links, except those of look-ups.
        """
        has_lookups = bool(self._records.definition.lookups)
        has_changed = {}
        for sort_key, stamp in stamps.items():
            stored_read = self._known_reads.pop(sort_key, None)
            if stored_read and not marks.same_revision(stamp["read"], stored_read):
                has_changed[sort_key] = True
            elif stored_read == stamp["read"] and not has_lookups:
                has_changed[sort_key] = False
        return has_changed

    def _stored_marks(self, keys: list[Any]) -> tuple[dict[Any, Document], set[Any]]:
        """Return a mark of each item, and the items with a document that has been edited."""
        target = self._records.target
        stored_marks: dict[Any, Document] = {}
        edited: set[Any] = set()
        try:
            for key, document in target.renewed_documents(keys):
                sort_key = order_key(key)
                stored_marks[sort_key] = document[marks.FIELD] if marks.tag_of(document) else {}
                if not marks.is_as_written(target.store.as_stored(document)):
                    edited.add(sort_key)
        except Unreadable as error:
            edited |= {order_key(target.item_of(document)) for document, _ in error.documents}
        return stored_marks, edited

    def _present_stamps(self, items: list[Expected]) -> dict[Any, Document]:
        """Return what a build would now record about the sources of each item."""
        lineage = self._records.lineage
        if lineage.revision_is_content:
            return {order_key(key): {"read": revision} for key, revision, _ in items}
        found = lineage.read([(key, hint) for key, _, hint in items])
        return {order_key(key): stamp for key, stamp, _, _ in found}

    def _lost_link_lists(self, stamps: Iterable[Document]) -> set[str]:
        """Return the names of the lists that these stamps need, and that are not stored."""
        if not self._reading.needs_link_lists:
            return set()
        return set(self._records.target.link_lists.lacking(stamps))

    def _needs_new_mark(
        self, tag_text: str, mark: Document, stamp: Document, lost_lists: set[str]
    ) -> bool:
        """Return whether a good result of the present code has a mark that is out of date."""
        tag = marks.parse_tag(tag_text)
        if tag.fingerprint != self._tag.fingerprint or tag.state is not State.OK:
            return False
        if lost_lists and not lost_lists.isdisjoint(lists_in([stamp])):
            return True
        return any(mark.get(field) != stamp.get(field) for field in RENEWED)
