"""Answering all the look-ups of a stream of items, one look-up after another for each page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from prefect_builders import limits
from prefect_builders.incremental.lineages.bundles import Wanted, in_bundles
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lookups.matches import Fetched
from prefect_builders.incremental.lookups.references import References
from prefect_builders.incremental.lookups.table import LookupAnswer, LookupTable, Question

Row = TypeVar("Row")
Answers = dict[str, LookupAnswer]
"""One item's answers, by the name of each look-up."""
_Entry = tuple[Any, Any, Answers]
"""The caller's row, its item, and the answers that the item has so far."""


def with_answers(
    tables: Sequence[LookupTable], source: SourceView, rows: Iterable[tuple[Row, Any]]
) -> Iterator[tuple[Row, Answers]]:
    """Yield each row with its item's answers. Each table must come after that of its `via`.

    `rows` has pairs of anything that the caller wants back, and the item that goes with it.
    """
    for page in _pages_of_items(source, rows):
        for entries in _through(tables, page):
            for row, _, answers in entries:
                yield row, answers


def _pages_of_items(source: SourceView, rows: Iterable[tuple[Row, Any]]) -> Iterator[list[_Entry]]:
    """Yield pages of as many items as can wait in memory while their references are fetched."""
    page: list[_Entry] = []
    documents = 0
    bytes_before = source.bytes_read
    for row, item in rows:
        page.append((row, item, {}))
        documents += 1 if type(item) is dict else len(item)
        size = source.bytes_read - bytes_before
        if documents >= limits.LOOKUP_PAGE_ITEMS or size > limits.LOOKUP_PAGE_BYTES:
            yield page
            page = []
            documents = 0
            bytes_before = source.bytes_read
    yield page


def _through(tables: Sequence[LookupTable], entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Yield the entries with the answers of these tables, in parts that fit in memory.

    A part passes through all the later tables before the next one is fetched. So only one part's
    answers are held for each table.
    """
    if not tables:
        yield entries
        return
    table, *later_tables = tables
    for questions in _pages_of_questions(table, entries):
        for answered in _answered(table, questions):
            yield from _through(later_tables, answered)


def _pages_of_questions(
    table: LookupTable, entries: list[_Entry]
) -> Iterator[list[tuple[_Entry, Question]]]:
    """Yield the entries with their questions, in pages with a bounded number of references."""
    page = []
    references = 0
    for entry in entries:
        _, item, answers = entry
        question = table.question(item, answers)
        page.append((entry, question))
        references += len(question.references)
        if references >= limits.LOOKUP_PAGE_ITEMS:
            yield page
            page = []
            references = 0
    yield page


def _answered(table: LookupTable, page: list[tuple[_Entry, Question]]) -> Iterator[list[_Entry]]:
    """Yield new entries that also have this table's answer, in bundles of bounded size."""
    unknown: References = {}  # The references that the last fetch sought.

    def fetch(bundle: Wanted) -> Iterator[Fetched]:
        nonlocal unknown
        unknown = table.unknown([question for _, question in bundle])
        return table.fetch(unknown)

    for bundle, fetched in in_bundles(page, lambda _: 1, fetch):
        table.keep(unknown, fetched)
        # All are answered at once, before another reader can make the table forget them.
        yield [
            (row, item, answers | {table.name: table.answer(question)})
            for (row, item, answers), question in bundle
        ]
