"""The items of a builder that has look-ups."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.followed import Followed
from prefect_builders.incremental.lineages.bundles import Wanted, in_bundles
from prefect_builders.incremental.lineages.groups import ManyToOne
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.incremental.lookups.answers import AnsweredStamp
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.lookups.references import References
from prefect_builders.incremental.lookups.table import (
    SEVERAL,
    Answer,
    Fetched,
    LookupTable,
    finder_for,
)
from prefect_builders.incremental.marks import Revision
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.values import Document, both

Row = TypeVar("Row")
SEPARATOR = "|"
"""In a revision, this comes before the digest of each look-up's answer."""


def with_lookups(lineage: OneToOne | ManyToOne, lookups: Mapping[str, Lookup]) -> Lineage:
    """Return the lineage with these look-ups, or unchanged if there are none."""
    return WithLookups(lineage, lookups) if lookups else lineage


class WithLookups(Lineage):
    """Another lineage's items, each with a digest of every answer at the end of its revision.

    So an item is stale exactly when its source or one of its answers differs.
    """

    def __init__(self, inner: OneToOne | ManyToOne, lookups: Mapping[str, Lookup]) -> None:
        self._inner = inner
        self._lookups = lookups
        self._paths = [path for lookup in lookups.values() for path in lookup.on_paths]
        self._finders = {name: finder_for(lookup) for name, lookup in lookups.items()}
        self.outlives_documents = inner.outlives_documents
        self.forms_groups = inner.forms_groups
        inner.source.also_read(self._paths)

    @property
    def sources(self) -> Sequence[SourceView]:
        return self._inner.sources

    @sources.setter
    def sources(self, sources: Sequence[SourceView]) -> None:
        self._inner = copy.copy(self._inner)  # The original of this copy has it too.
        self._inner.sources = sources

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        rows = self._inner.expected_with_fields(self._paths, by_content, near)
        for (key, revision, hint), _, answers in self._answered(
            self._tables(with_documents=False), rows
        ):
            yield key, f"#{revision}{_digests(answers)}", hint

    def expected_keys(self) -> Iterator[Expected]:
        return self._inner.expected()

    def differing_lookups(self, expected: Revision, stored: Any) -> list[str]:
        source_now, *answers_now = str(expected).split(SEPARATOR)
        source_before, *answers_before = str(stored).split(SEPARATOR)
        if source_now != source_before or len(answers_now) != len(answers_before):
            return []
        answers = zip(self._lookups, answers_now, answers_before, strict=True)
        return [name for name, now, before in answers if now != before]

    def read(self, wanted: Wanted) -> Iterator[ReadItem]:
        return self._read(wanted, self._tables(with_documents=False), with_documents=False)

    def read_to_build(self, wanted: Wanted) -> Iterator[ReadItem]:
        return self._read(wanted, self._for_building, with_documents=True)

    @cached_property
    def _for_building(self) -> list[LookupTable]:
        """The tables that last as long as the lineage.

        An outdated answer does no harm: the stamp has its digest, so the next run sees the change.
        """
        return self._tables(with_documents=True)

    def _read(
        self, wanted: Wanted, tables: list[LookupTable], with_documents: bool
    ) -> Iterator[ReadItem]:
        rows = (
            ((key, stamp, item, problem), item)
            for key, stamp, item, problem in self._inner.read(wanted)
        )
        for (key, stamp, item, problem), references, answers in self._answered(tables, rows):
            digests = _digests(answers)
            stamp["rev"] = f"#{stamp['rev']}{digests}"
            stamp["read"] = f"#{stamp['read']}{digests}"
            links = stamp.get("from", [])
            if type(links) is not list:
                links = [links]
            for answer in answers:
                links += answer.links
            stamp["from"] = links
            if SEVERAL in digests and not problem:
                problem = _ambiguity(tables, references, answers)
            if with_documents:
                stamp = AnsweredStamp(stamp)
                stamp.make_answers = partial(_values, tables, answers)
            yield key, stamp, item, problem

    def look_up(self, item: Any) -> Document:
        tables = self._tables(with_documents=True)
        [(_, references, answers)] = self._answered(tables, [(None, item)])
        if problem := _ambiguity(tables, references, answers):
            raise ConfigurationError(problem)
        return _values(tables, answers)

    def _tables(self, with_documents: bool) -> list[LookupTable]:
        return [
            LookupTable(name, lookup, with_documents, self._finders[name])
            for name, lookup in self._lookups.items()
        ]

    def _answered(
        self, tables: list[LookupTable], rows: Iterable[tuple[Row, Any]]
    ) -> Iterator[tuple[Row, list[References], list[Answer]]]:
        """Yield each row with its item's references and answers, one of each for every table.

        `rows` has pairs of anything that the caller wants back, and the item that goes with it.
        """
        unknown: list[References] = []  # For each table, the references that the last fetch sought.

        def fetch(bundle: Sequence[tuple[Row, list[References]]]) -> Iterator[Fetched]:
            unknown.clear()
            for number, table in enumerate(tables):
                unknown.append(table.unknown([references[number] for _, references in bundle]))
                yield from table.fetch(unknown[number])

        for page in self._pages(tables, rows):
            for bundle, fetched in in_bundles(page, lambda _: 1, fetch):
                for table, references in zip(tables, unknown, strict=True):
                    table.keep(references, fetched)
                    table.check_types(self._inner.source, references)
                # All are answered at once, before another reader can make the tables forget them.
                yield from [
                    (row, references, list(map(LookupTable.answer, tables, references)))
                    for row, references in bundle
                ]

    def _pages(
        self, tables: list[LookupTable], rows: Iterable[tuple[Row, Any]]
    ) -> Iterator[list[tuple[Row, list[References]]]]:
        """Yield pages of as many rows as can wait in memory while their references are fetched."""
        source = self._inner.source
        page = []
        weight = 0
        bytes_before = source.bytes_read
        for row, item in rows:
            references = [table.references_of(item) for table in tables]
            page.append((row, references))
            documents = 1 if type(item) is dict else len(item)
            weight += max(documents, *map(len, references))
            size = source.bytes_read - bytes_before
            if weight >= limits.LOOKUP_PAGE_ITEMS or size > limits.LOOKUP_PAGE_BYTES:
                yield page
                page = []
                weight = 0
                bytes_before = source.bytes_read
        yield page

    def check(self) -> None:
        self._inner.check()
        for table in self._tables(with_documents=False):
            table.check()

    def advice(self) -> Iterator[str]:
        yield from self._inner.advice()
        self._try_the_first_documents()
        for name, lookup in self._lookups.items():
            store = as_store(lookup.store)
            if advice := store.index_advice(lookup.to_paths):
                yield advice
            yield from _misspelled_ends(name, self._inner.source.store, lookup.on_paths)
            yield from _misspelled_ends(name, store, lookup.to_paths)
            for path in lookup.projection or ():
                if fields := fields_instead_of(store, path):
                    yield (
                        f"no document in {store.name} has {path!r}, which the projection of the "
                        f"look-up {name!r} names (the fields of one: {fields}). Check its spelling."
                    )

    def _try_the_first_documents(self) -> None:
        """Find references of the wrong type while planning, as a first build compares nothing."""
        source = self._inner.source
        for table in self._tables(with_documents=False):
            paths = table.lookup.on_paths
            having = both(source.query, {paths[0]: {"$ne": None}})
            first = source.present_store.query_one(having, projectable(paths))
            table.check_types(source, table.references_of(first or {}))

    def prepare(self) -> None:
        self._inner.prepare()
        for lookup in self._lookups.values():
            as_store(lookup.store).prepare_as_source(lookup.to_paths)

    def followed(self) -> list[Followed]:
        return self._inner.followed() + [
            table.followed() for table in self._tables(with_documents=False)
        ]

    def leftover_stamp(self, document: Document) -> Document:
        return self._inner.leftover_stamp(document)

    def prepare_to_follow(self) -> None:
        self._inner.prepare_to_follow()

    def selected(self, query: Document) -> Iterator[Any]:
        return self._inner.selected(query)

    def look_again(self) -> None:
        self._inner.look_again()

    def absent(self, keys: Sequence[Any]) -> list[Any]:
        return self._inner.absent(keys)

    def superseded(self, keys: Sequence[Any], target: Store) -> list[Any]:
        return self._inner.superseded(keys, target)

    def source_keys(self, key: Any, hint: Any) -> list[Any]:
        return self._inner.source_keys(key, hint)

    def weight(self, hint: Any) -> int:
        return self._inner.weight(hint)


def _digests(answers: list[Answer]) -> str:
    return "".join([SEPARATOR + answer.digest for answer in answers])


def _values(tables: list[LookupTable], answers: list[Answer]) -> Document:
    return {table.name: table.value(answer) for table, answer in zip(tables, answers, strict=True)}


def _ambiguity(
    tables: list[LookupTable], references: list[References], answers: list[Answer]
) -> str:
    """Return why an item cannot be built if a look-up finds too much, or else empty text."""
    for table, its_references, answer in zip(tables, references, answers, strict=True):
        if answer.digest == SEVERAL:
            return table.ambiguity(its_references)
    return ""


def _misspelled_ends(name: str, store: Store, paths: list[str]) -> Iterator[str]:
    """Yield a warning for each of a look-up's paths that no document of the store has."""
    for path in paths:
        if fields := fields_instead_of(store, path):
            yield (
                f"the look-up {name!r} finds nothing, as no document in {store.name} has "
                f"{path!r} (the fields of one: {fields}). Check its spelling."
            )
