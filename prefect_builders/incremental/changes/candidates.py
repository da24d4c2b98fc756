"""Finding candidates: the keys that may be stale. Comparing them is the planner's job."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.expiry import expired_keys
from prefect_builders.incremental.lineages.lineage import Expected
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import DUPLICATED
from prefect_builders.pages import pages
from prefect_builders.stores.documents.values import Document, order_key


class Logged:
    """Stands in for the tag of a key that is in the failure log. `tag` is None with no document."""

    def __init__(self, tag: str | None, entry: Document) -> None:
        self.tag, self.entry = tag, entry


DAMAGED: Any = object()
"""Stands in for the revision of an item whose documents were edited or deleted by hand."""
EXPIRED = "#expired"
"""Stands in for the revision of an item whose documents have expired."""

Stored = tuple[Any, Any, str | Logged]
"""What is stored of a key: as `Built`, or with its entry in the failure log."""
Candidate = tuple[Expected | None, Stored | None]
"""What a clean build would make of one key, and what is stored. Either may be missing."""


class Candidates(NamedTuple):
    """The keys to compare, and whether their revisions are digests of content."""

    pairs: Iterator[Candidate]
    by_content: bool


def scan(records: Records, query: Document | None, by_content: bool) -> Candidates:
    """Every key of the sources and the target. A `query` hides the sources' other keys."""
    lineage = records.lineage
    stored = with_failures(records.target.built(by_content), records.failure_log.entries())
    first = list(islice(stored, 1))
    expected = lineage.expected(by_content) if first else lineage.expected_keys()
    if query:
        selected = ((key,) for key in lineage.selected(query))
        expected = (wants for wants, chosen in side_by_side(expected, selected) if wants and chosen)
    return Candidates(side_by_side(expected, chain(first, stored)), by_content)


def from_feeds(records: Records, reading: FeedReading, findings: Findings) -> Candidates:
    """The keys that the feeds and the failure log name. The tally stands for all the others."""
    tally, lineage, log = reading.tally, records.lineage, records.failure_log
    assert tally is not None
    entries = log.entries() if reading.before and reading.before.logged else ()
    logged = {order_key(entry["key"]): entry for entry in entries}
    keys = reading.touched | {place: entry["key"] for place, entry in logged.items()}
    for source, left_out in zip(lineage.sources, tally.left_out, strict=True):
        source.carry_over(left_out)

    def pairs() -> Iterator[Candidate]:
        items, orphans = tally.items, tally.orphans
        for places in pages(sorted(keys)):
            page = [keys[place] for place in places]
            expected = {order_key(wants[0]): wants for wants in lineage.current(page)}
            built = {order_key(has[0]): has for has in records.target.built_for(page)}
            for place in places:
                has: Any = built.get(place)
                state = _own_state(has, records.target.owner)
                if entry := logged.get(place):
                    key, revision, tag = has or (entry["key"], None, None)
                    has = key, revision, Logged(tag, entry)
                items -= bool(entry) or state in (State.OK, State.FAILED)
                orphans -= not entry and state in (State.ORPHAN, State.ARCHIVED)
                if has or place in expected:
                    yield expected.get(place), has
        findings.unchanged += items
        findings.standing_orphans = orphans
        findings.counts[Reason.ORPHAN] += orphans

    return Candidates(pairs(), by_content=False)


def with_expired(candidates: Candidates, records: Records) -> Candidates:
    """The candidates, with `EXPIRED` for the stored revision of those that have expired."""
    if records.builder.expires is None:
        return candidates

    def pairs() -> Iterator[Candidate]:
        keyed = (((wants or has or ())[0], wants, has) for wants, has in candidates.pairs)  # type: ignore[misc]
        expired = ((key,) for key in expired_keys(records.target, records.now))
        for candidate, has_expired in side_by_side(keyed, expired):
            if candidate:
                _, wants, has = candidate
                yield wants, (has[0], EXPIRED, has[2]) if has and has_expired else has

    return candidates._replace(pairs=pairs())


def _own_state(has: Stored | None, owner: str) -> State | None:
    tag = marks.parse_tag(str(has[2])) if has and has[2] not in ("", DUPLICATED) else None
    return tag.state if tag and tag.owner == owner else None


def with_failures(built: Iterator[Stored], entries: Iterator[Document]) -> Iterator[Stored]:
    """Merge a failure log's entries into the target's rows. Both are in key order."""
    if (first := next(entries, None)) is None:
        return built

    def merged(has: Any, logged: Any) -> Any:
        if not logged:
            return has
        key, revision, tag = has or (logged[0], None, None)
        return key, revision, Logged(tag, logged[1])

    rows = ((entry["key"], entry) for entry in chain([first], entries))
    return (merged(*pair) for pair in side_by_side(built, rows))
