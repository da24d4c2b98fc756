"""Finding candidates: the keys that may be stale. Comparing them is the planner's job."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from prefect_builders.incremental.lineage import Expected
from prefect_builders.incremental.records import Records
from prefect_builders.incremental.streams import side_by_side
from prefect_builders.stores.documents.values import Document


class Logged:
    """Stands in for the tag of a key that is in the failure log. `tag` is None with no document."""

    def __init__(self, tag: str | None, entry: Document) -> None:
        self.tag, self.entry = tag, entry


Stored = tuple[Any, Any, str | Logged]
"""What is stored of a key: as `Built`, or with its entry in the failure log."""
Candidate = tuple[Expected | None, Stored | None]
"""What a clean build would make of one key, and what is stored. Either may be missing."""


class Candidates(NamedTuple):
    """The keys to compare, and whether their revisions are digests of content."""

    pairs: Iterator[Candidate]
    by_content: bool


def scan(records: Records, query: Document | None) -> Candidates:
    """Every key of the sources and the target. A `query` hides the sources' other keys."""
    by_content, lineage = records.by_content, records.lineage
    stored = with_failures(records.target.built(by_content), records.failure_log.entries())
    first = list(islice(stored, 1))
    expected = lineage.expected(by_content) if first else lineage.expected_keys()
    if query:
        selected = ((key,) for key in lineage.selected(query))
        expected = (wants for wants, chosen in side_by_side(expected, selected) if wants and chosen)
    return Candidates(side_by_side(expected, chain(first, stored)), by_content)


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
