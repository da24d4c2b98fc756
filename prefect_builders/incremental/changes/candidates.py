"""Finding candidates: the keys that may be stale. Comparing them is the planner's job."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.feed_reading import FeedReading
from prefect_builders.incremental.expiry import expired_keys
from prefect_builders.incremental.lineages.lineage import Expected
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import Reason
from prefect_builders.incremental.planner.findings import Findings
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.incremental.target.keyed import DUPLICATED, Built, StoredReads
from prefect_builders.pages import pages
from prefect_builders.stores.documents.values import Document, order_key


class Logged:
    """Stands in for the tag of a key that is in the failure log. `tag` is None with no document."""

    def __init__(self, tag: str | None, entry: Document) -> None:
        self.tag = tag
        self.entry = entry


DAMAGED: Any = object()
"""Stands in for the revision of an item whose documents were edited or deleted by hand."""
EXPIRED = "#expired"
"""Stands in for the revision of an item whose documents have expired."""

Stored = tuple[Any, Any, str | Logged]
"""A stored key, its revision and its tag. It is a plain tuple because a scan makes millions."""
Candidate = tuple[Expected | None, Stored | None]
"""What a clean build would make of one key, and what is stored. Either may be missing."""
Pair = tuple[Expected, Stored]
"""A candidate that is both expected and stored."""


class Candidates(NamedTuple):
    """The keys to compare, and whether their revisions are digests of content.

    `reads` has the `read` of some stored items, by the time that their pairs are given.
    """

    pairs: Iterator[Candidate]
    by_content: bool
    reads: StoredReads


def scan(records: Records, tag: Tag, query: Document | None, by_content: bool) -> Candidates:
    """Return every key of the sources and the target. A `query` hides the sources' other keys.

    `tag` is the tag that the run will write.
    """
    lineage = records.lineage
    built = records.target.confirmations.applied(records.target.built(by_content), tag)
    stored = _with_failures(built, records.failure_log.entries())
    first_stored = list(islice(stored, 1))
    # If nothing is stored, there is nothing to compare revisions with, so they are not read.
    expected = lineage.expected(by_content) if first_stored else lineage.expected_keys()
    if query:
        selected = ((key,) for key in lineage.selected(query))
        expected = (row for row, chosen in side_by_side(expected, selected) if row and chosen)
    return Candidates(side_by_side(expected, chain(first_stored, stored)), by_content, reads={})


def from_feeds(records: Records, reading: FeedReading, findings: Findings) -> Candidates:
    """Return the keys that the feeds and the failure log name.

    All other items are unchanged. Once the candidates have been read to the end, `findings` has
    their number, which comes from the checkpoint's tally.
    """
    checkpoint = reading.before
    assert checkpoint is not None
    tally = checkpoint.tally
    assert tally is not None
    entries = records.failure_log.entries() if checkpoint.logged else ()
    logged = {order_key(entry["key"]): entry for entry in entries}
    keys = reading.touched | {sort_key: entry["key"] for sort_key, entry in logged.items()}
    for source, left_out in zip(records.lineage.sources, tally.left_out, strict=True):
        source.carry_over(left_out)
    reads: StoredReads = {}

    def pairs() -> Iterator[Candidate]:
        other_items = tally.items
        other_orphans = tally.orphans
        for sort_keys in pages(sorted(keys)):
            page = [keys[sort_key] for sort_key in sort_keys]
            expected = {order_key(row[0]): row for row in records.lineage.current(page)}
            built = {order_key(row[0]): row for row in records.target.built_for(page, reads)}
            for sort_key in sort_keys:
                stored: Stored | None = built.get(sort_key)
                state = _own_state(stored, records.target.owner)
                if sort_key in logged:
                    stored = _with_log_entry(stored, logged[sort_key])
                    other_items -= 1
                elif state in (State.OK, State.FAILED):
                    stored = _of_present_code(built[sort_key], records.fingerprint.digest)
                    other_items -= 1
                elif state in (State.ORPHAN, State.ARCHIVED):
                    other_orphans -= 1
                if stored or sort_key in expected:
                    yield expected.get(sort_key), stored
        findings.unchanged += other_items
        findings.standing_orphans = other_orphans
        findings.counts[Reason.ORPHAN] += other_orphans

    return Candidates(pairs(), by_content=False, reads=reads)


def with_expired(candidates: Candidates, records: Records, reading: FeedReading) -> Candidates:
    """Return the candidates, with `EXPIRED` for the stored revision of each that has expired."""
    if records.definition.expires is None:
        return candidates

    def keyed() -> Iterator[tuple[Any, Expected | None, Stored | None]]:
        for expected, stored in candidates.pairs:
            row = expected or stored
            assert row is not None
            yield row[0], expected, stored

    def pairs() -> Iterator[Candidate]:
        keys = expired_keys(records.target, records.now, reading.unexpired_as_of)
        expired = ((key,) for key in keys)
        for candidate, has_expired in side_by_side(keyed(), expired):
            if not candidate:
                continue
            _, expected, stored = candidate
            if stored and has_expired:
                key, _, tag = stored
                stored = (key, EXPIRED, tag)
            yield expected, stored

    return candidates._replace(pairs=pairs())


def _own_state(stored: Stored | None, owner: str) -> State | None:
    """Return the state of a stored document, or None if this owner has not written one."""
    if stored is None:
        return None
    _, _, text = stored
    if text in ("", DUPLICATED):
        return None
    tag = marks.parse_tag(str(text))
    return tag.state if tag.owner == owner else None


def _of_present_code(row: Built, fingerprint: str) -> Built:
    """Return an item's row with this fingerprint in its tag.

    The checkpoint vouches for that, which spares looking for the item among the confirmations.
    """
    key, revision, text = row
    tag = marks.parse_tag(text)
    if tag.fingerprint == fingerprint:
        return row
    return key, revision, str(tag._replace(fingerprint=fingerprint))


def _with_log_entry(stored: Any, entry: Document) -> Stored:
    """Return the row of a failed item. `stored` is the target's row for it, or None."""
    if stored is None:
        return entry["key"], None, Logged(None, entry)
    key, revision, tag = stored
    return key, revision, Logged(tag, entry)


def _with_failures(built: Iterator[Stored], entries: Iterator[Document]) -> Iterator[Stored]:
    """Merge a failure log's entries into the target's rows. Both are in key order."""
    first_entry = next(entries, None)
    if first_entry is None:  # the usual case, which then costs nothing for each row
        return built

    def merged() -> Iterator[Stored]:
        log_rows = ((entry["key"], entry) for entry in chain([first_entry], entries))
        for stored, log_row in side_by_side(built, log_rows):
            if log_row:
                _, entry = log_row
                yield _with_log_entry(stored, entry)
            elif stored:
                yield stored

    return merged()
