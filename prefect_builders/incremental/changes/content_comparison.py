"""Comparing by content those candidates whose revision shows no change, but may hide one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.candidates import (
    DAMAGED,
    Candidate,
    Candidates,
    Logged,
    Stored,
)
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.lineages.lineage import Expected
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.protocol import PlanOptions
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.target.keyed import DUPLICATED
from prefect_builders.stores.documents.encoding import Unreadable
from prefect_builders.stores.documents.values import Document, order_key

RENEWED = ("from", "read")
"""The parts of a mark that can be out of date although its document is right."""


class ContentComparison:
    """Passes candidates on to the comparison, with their stored revisions corrected.

    One whose sources have other content than was read gets None. One whose document is not what
    the builder wrote gets `DAMAGED`. `tag` is what the run will write.
    """

    def __init__(
        self,
        records: Records,
        reading: FeedReading,
        tag: Tag,
        options: PlanOptions,
        findings: Findings,
    ) -> None:
        self._records, self._reading, self._tag = records, reading, tag
        self._options, self._findings = options, findings

    def at(self, candidates: Candidates) -> Candidates:
        reading = self._reading
        pairs = candidates.pairs
        if candidates.by_content:
            pairs = self._with_older_marks_examined(pairs)
        if reading.compare_all_because or reading.content_keys or reading.explains_sources:
            pairs = self._corrected(pairs)
        return candidates._replace(pairs=pairs)

    def _with_older_marks_examined(self, pairs: Iterator[Candidate]) -> Iterator[Candidate]:
        """Pass on a scan by content, but look closer at marks that say less than today's.

        Format 1 has no `read`, and that of format 2 does not cover the `_id`s.
        """
        page: list[tuple[Expected, Stored]] = []
        for pair in pairs:
            wants, has = pair
            if wants and has and wants[1] != has[1] and self._may_be_older(wants, has):
                page.append((wants, has))
                if len(page) == limits.KEYS_PER_PAGE:
                    yield from self._examined(self._with_dates_for_format_1(page))
                    page = []
            else:
                yield pair
        yield from self._examined(self._with_dates_for_format_1(page))

    def _may_be_older(self, wants: Expected, has: Stored) -> bool:
        key, read, tag = has
        if isinstance(tag, Logged) or tag in ("", DUPLICATED):
            return False
        return self._seems_current(wants, (key, wants[1] if read is None else read, tag))

    def _with_dates_for_format_1(
        self, page: list[tuple[Expected, Stored]]
    ) -> list[tuple[Expected, Stored]]:
        """Let a mark without a `read` pass for current if its `rev` is, as that is all it has."""
        keys = [wants[0] for wants, has in page if has[1] is None]
        if not keys or self._records.by_content:  # the dates of another source prove nothing
            return page
        stored = {order_key(key): rev for key, rev, _ in self._records.target.built_for(keys)}
        current = {
            order_key(key)
            for key, rev, _ in self._records.lineage.current(keys)
            if marks.same_revision(rev, stored.get(order_key(key)))
        }
        return [
            (wants, (has[0], wants[1], has[2]) if order_key(has[0]) in current else has)
            for wants, has in page
        ]

    def _corrected(self, pairs: Iterator[Candidate]) -> Iterator[Candidate]:
        everything, content_keys = (
            bool(self._reading.compare_all_because),
            self._reading.content_keys,
        )
        explained = self._reading.explains_sources
        page: list[tuple[Expected, Stored]] = []
        for wants, has in pairs:
            if not wants:
                yield wants, has
            elif not has or has[2] == "" or (has[1] is None and type(has[2]) is str):
                yield wants, self._if_damaged(wants[0], has) if explained else has
            elif (everything or order_key(wants[0]) in content_keys) and self._seems_current(
                wants, has
            ):
                page.append((wants, has))
                if len(page) == limits.KEYS_PER_PAGE:
                    yield from self._examined(page)
                    page = []
            else:
                yield wants, has
        yield from self._examined(page)

    def _if_damaged(self, key: Any, has: Stored | None) -> Stored | None:
        """An item that was whole at the checkpoint, and untouched since, has been tampered with."""
        if order_key(key) in self._reading.touched or (has and has[2] == DUPLICATED):
            return has
        return key, DAMAGED, has and has[2]  # type: ignore[return-value]

    def _seems_current(self, wants: Expected, has: Stored) -> bool:
        if isinstance(has[2], Logged):
            return bool(has[2].entry.get("read"))
        tag, options = marks.parse_tag(has[2]), self._options
        if tag.owner != self._tag.owner or tag.state not in (State.OK, State.FAILED):
            return False
        if options.full and tag.run != self._tag.run:
            return False
        same_code = tag.fingerprint == self._tag.fingerprint
        return (same_code or options.keep_results) and marks.same_revision(wants[1], has[1])

    def _examined(self, page: list[tuple[Expected, Stored]]) -> Iterator[Candidate]:
        if not page:
            return
        stamps = self._stamps([wants for wants, _ in page])
        stored, edited = self._marks([wants[0] for wants, _ in page])
        for wants, (key, revision, tag) in page:
            stamp, mark = stamps.get(place := order_key(key), {}), stored.get(place, {})
            if isinstance(tag, Logged):
                if tag.entry["read"] != stamp.get("read"):
                    tag = Logged(tag.tag, tag.entry | {"rev": None, "read": None})
            elif revision is None or self._has_read_otherwise(mark, stamp):
                revision = None
            elif place in edited:
                revision = DAMAGED
            elif self._is_this_codes(tag) and any(mark.get(n) != stamp.get(n) for n in RENEWED):
                self._findings.relinked.add(wants)
            yield wants, (key, revision, tag)

    def _has_read_otherwise(self, mark: Document, stamp: Document) -> bool:
        """Whether the function would now be given anything else than when the mark was written."""
        if "read" not in mark or mark["read"] == stamp.get("read"):
            return False
        if not marks.same_revision(stamp.get("read", ""), mark["read"]):
            return True
        # The mark is of format 2, where only the links tell of the `_id`s. In those days a store
        # in memory made up new ones in every process.
        in_memory = any(source.store.in_memory for source in self._records.lineage.sources)
        return mark.get("from") != stamp.get("from") and not in_memory

    def _marks(self, keys: list[Any]) -> tuple[dict[Any, Document], set[Any]]:
        """A mark of each item, and the items with a document that is not as it was written."""
        target, stored, edited = self._records.target, dict[Any, Document](), set()
        try:
            for key, document in target.documents(keys):
                stored[order_key(key)] = document[marks.FIELD] if marks.tag_of(document) else {}
                if not marks.is_as_written(target.store.as_stored(document)):
                    edited.add(order_key(key))
        except Unreadable as error:
            edited |= {order_key(target.item_of(document)) for document, _ in error.documents}
        return stored, edited

    def _stamps(self, expected: list[Expected]) -> dict[Any, Document]:
        """What a build would now record of each item's sources."""
        if (lineage := self._records.lineage).revision_is_content:
            return {order_key(key): {"read": revision} for key, revision, _ in expected}
        found = lineage.read([(key, hint) for key, _, hint in expected])
        return {order_key(key): stamp for key, stamp, _, _ in found}

    def _is_this_codes(self, text: str) -> bool:
        tag = marks.parse_tag(text)
        return tag.fingerprint == self._tag.fingerprint and tag.state is State.OK
