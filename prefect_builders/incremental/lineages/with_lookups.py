"""The items of a builder that has look-ups."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.followed import Followed
from prefect_builders.incremental.lineages.groups import ManyToOne
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem, in_bundles
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.incremental.lookups.answers import AnsweredStamp
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.lookups.references import References
from prefect_builders.incremental.lookups.table import SEVERAL, Answer, Fetched, Table, finder_for
from prefect_builders.incremental.marks import Revision
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.values import Document, both

R = TypeVar("R")
SEPARATOR = "|"


def with_lookups(lineage: OneToOne | ManyToOne, lookups: Mapping[str, Lookup]) -> Lineage:
    return WithLookups(lineage, lookups) if lookups else lineage


class WithLookups(Lineage):
    """Another lineage's items, each with a digest of every answer at the end of its revision.

    So an item is stale exactly when its source or one of its answers differs.
    """

    def __init__(self, inner: OneToOne | ManyToOne, lookups: Mapping[str, Lookup]) -> None:
        self._inner, self._lookups = inner, lookups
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
        self._inner = copy.copy(self._inner)  # a copy of this lineage shares it
        self._inner.sources = sources

    def expected(
        self, by_content: bool = False, near: list[Any] | None = None
    ) -> Iterator[Expected]:
        rows = self._inner.outlined(self._paths, by_content, near)
        for (key, revision, hint), _, answers in self._answered(self._tables(False), rows):
            yield key, f"#{revision}{_digests(answers)}", hint

    def expected_keys(self) -> Iterator[Expected]:
        return self._inner.expected()

    def differing_lookups(self, expected: Revision, stored: Any) -> list[str]:
        (source, *now), (was, *before) = (str(text).split(SEPARATOR) for text in (expected, stored))
        if source != was or len(now) != len(before):
            return []
        return [name for name, a, b in zip(self._lookups, now, before, strict=True) if a != b]

    def read(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[ReadItem]:
        return self._read(wanted, self._tables(False), with_documents=False)

    def read_to_build(self, wanted: Sequence[tuple[Any, Any]]) -> Iterator[ReadItem]:
        return self._read(wanted, self._for_building, with_documents=True)

    @cached_property
    def _for_building(self) -> list[Table]:
        """They last as long as the lineage. That is safe, as a stamp has what was really given."""
        return self._tables(True)

    def _read(
        self, wanted: Sequence[tuple[Any, Any]], tables: list[Table], with_documents: bool
    ) -> Iterator[ReadItem]:
        rows = ((row, row[2]) for row in self._inner.read(wanted))
        for (key, stamp, item, problem), references, answers in self._answered(tables, rows):
            digests = _digests(answers)
            stamp["rev"], stamp["read"] = f"#{stamp['rev']}{digests}", f"#{stamp['read']}{digests}"
            links = stamp.get("from", [])
            stamp["from"] = links = links if type(links) is list else [links]
            for answer in answers:
                links += answer.links
            if SEVERAL in digests and not problem:
                problem = _ambiguity(tables, references, answers)
            if with_documents:
                stamp = AnsweredStamp(stamp)
                stamp.make_answers = partial(_values, tables, answers)
            yield key, stamp, item, problem

    def look_up(self, item: Any) -> Document:
        tables = self._tables(True)
        [(_, references, answers)] = self._answered(tables, [(None, item)])
        if problem := _ambiguity(tables, references, answers):
            raise ConfigurationError(problem)
        return _values(tables, answers)

    def _tables(self, with_documents: bool) -> list[Table]:
        return [
            Table(name, lookup, with_documents, self._finders[name])
            for name, lookup in self._lookups.items()
        ]

    def _answered(
        self, tables: list[Table], rows: Iterable[tuple[R, Any]]
    ) -> Iterator[tuple[R, list[References], list[Answer]]]:
        """Each row with its item's references and answers, one of each for every table."""
        lacking: list[References] = []

        def fetch(bundle: Sequence[tuple[R, list[References]]]) -> Iterator[Fetched]:
            lacking[:] = [t.lacking([refs[n] for _, refs in bundle]) for n, t in enumerate(tables)]
            for table, references in zip(tables, lacking, strict=True):
                yield from table.fetch(references)

        for page in self._pages(tables, rows):
            for bundle, fetched in in_bundles(page, lambda _: 1, fetch):
                for table, references in zip(tables, lacking, strict=True):
                    table.keep(references, fetched)
                    table.check_types(self._inner.source, references)
                # All at once, before another reader can make the tables forget them.
                yield from [(r, refs, list(map(Table.answer, tables, refs))) for r, refs in bundle]

    def _pages(
        self, tables: list[Table], rows: Iterable[tuple[R, Any]]
    ) -> Iterator[list[tuple[R, list[References]]]]:
        """As many rows as can wait in memory while their references are fetched."""
        source, readers = self._inner.source, [table.references_of for table in tables]
        page, weight, start = [], 0, source.bytes_read
        for row, item in rows:
            references = [read(item) for read in readers]
            page.append((row, references))
            weight += max(len(item) if type(item) is not dict else 1, *map(len, references))
            if (
                weight >= limits.LOOKUP_PAGE_ITEMS
                or source.bytes_read - start > limits.LOOKUP_PAGE_BYTES
            ):
                yield page
                page, weight, start = [], 0, source.bytes_read
        yield page

    def check(self) -> None:
        self._inner.check()
        for table in self._tables(False):
            table.check()

    def advice(self) -> Iterator[str]:
        yield from self._inner.advice()
        self._try_the_first_documents()
        for name, lookup in self._lookups.items():
            if advice := as_store(lookup.store).index_advice(lookup.to_paths):
                yield advice
            ends = (self._inner.source.store, lookup.on_paths), (lookup.store, lookup.to_paths)
            for store, path in ((as_store(each), p) for each, paths in ends for p in paths):
                if fields := fields_instead_of(store, path):
                    yield (
                        f"the look-up {name!r} finds nothing, as no document in {store.name} has "
                        f"{path!r} (the fields of one: {fields}). Check its spelling."
                    )
            for path in lookup.projection or ():
                if fields := fields_instead_of(store := as_store(lookup.store), path):
                    yield (
                        f"no document in {store.name} has {path!r}, which the projection of the "
                        f"look-up {name!r} names (the fields of one: {fields}). Check its spelling."
                    )

    def _try_the_first_documents(self) -> None:
        """Find references of the wrong type while planning, as a first build compares nothing."""
        source = self._inner.source
        for table in self._tables(False):
            paths = table.lookup.on_paths
            having = both(source.query, {paths[0]: {"$ne": None}})
            first = source.present_store.query_one(having, projectable(paths))
            table.check_types(source, table.references_of(first or {}))

    def prepare(self) -> None:
        self._inner.prepare()
        for lookup in self._lookups.values():
            as_store(lookup.store).prepare_as_source(lookup.to_paths)

    def followed(self) -> list[Followed]:
        return self._inner.followed() + [table.followed() for table in self._tables(False)]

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


def _values(tables: list[Table], answers: list[Answer]) -> Document:
    return {table.name: table.value(answer) for table, answer in zip(tables, answers, strict=True)}


def _ambiguity(tables: list[Table], references: list[References], answers: list[Answer]) -> str:
    each = zip(tables, references, answers, strict=True)
    return next((table.ambiguity(refs) for table, refs, a in each if a.digest == SEVERAL), "")
