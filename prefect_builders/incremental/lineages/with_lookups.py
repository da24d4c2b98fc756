"""The items of a builder that has look-ups."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.changes.followed import Followed
from prefect_builders.incremental.changes.links import folded
from prefect_builders.incremental.lineages.bundles import Wanted
from prefect_builders.incremental.lineages.groups import ManyToOne
from prefect_builders.incremental.lineages.lineage import Expected, Lineage, ReadItem
from prefect_builders.incremental.lineages.one_to_one import OneToOne
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lookups import advice
from prefect_builders.incremental.lookups.answers import AnsweredStamp
from prefect_builders.incremental.lookups.lookup import Lookup, in_order_of_need
from prefect_builders.incremental.lookups.matches import MatchReader
from prefect_builders.incremental.lookups.resolver import Answers, with_answers
from prefect_builders.incremental.lookups.table import LookupTable
from prefect_builders.incremental.lookups.value_types import LookupEnd
from prefect_builders.incremental.marks import Revision
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.values import Document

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
        self._paths = [
            path for lookup in lookups.values() if lookup.via is None for path in lookup.on_paths
        ]
        self._readers = {}
        for name in in_order_of_need(lookups):
            followers = {other: lookup for other, lookup in lookups.items() if lookup.via == name}
            self._readers[name] = MatchReader(name, lookups[name], followers)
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
        tables = self._tables(with_documents=False)
        for (key, revision, hint), answers in with_answers(tables, self._inner.source, rows):
            yield key, f"#{revision}{self._digests(answers)}", hint

    def expected_keys(self) -> Iterator[Expected]:
        return self._inner.expected_keys()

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
        for (key, stamp, item, problem), answers in with_answers(tables, self._inner.source, rows):
            digests = self._digests(answers)
            stamp["rev"] = f"#{stamp['rev']}{digests}"
            stamp["read"] = f"#{stamp['read']}{digests}"
            links = stamp.get("from", [])
            if type(links) is not list:
                links = [links]
            to_answers = [link for name in self._lookups for link in answers[name].links]
            stamp["from"] = links + folded(to_answers)
            if with_documents:
                stamp = AnsweredStamp(stamp)
                stamp.make_answers = partial(_values, tables, answers)
            yield key, stamp, item, problem or _first_problem(answers)

    def _digests(self, answers: Answers) -> str:
        return "".join([SEPARATOR + answers[name].digest for name in self._lookups])

    def look_up(self, item: Any) -> Document:
        tables = self._tables(with_documents=True)
        [(_, answers)] = with_answers(tables, self._inner.source, [(None, item)])
        if problem := _first_problem(answers):
            raise ConfigurationError(problem)
        return _values(tables, answers)

    def _tables(self, with_documents: bool) -> list[LookupTable]:
        """Return an empty table for each look-up, each after that of its `via`."""
        tables = []
        for name, reader in self._readers.items():
            lookup = self._lookups[name]
            tables.append(LookupTable(name, lookup, reader, self._on_ends(lookup), with_documents))
        return tables

    def _on_ends(self, lookup: Lookup) -> list[LookupEnd]:
        """Return the places from which a look-up takes its references."""
        if lookup.via is None:
            store = self._inner.source.present_store
            query = self._inner.source.query
        else:
            store = self._readers[lookup.via].store
            query = self._lookups[lookup.via].query
        return [LookupEnd(store, query, path) for path in lookup.on_paths]

    def check(self) -> None:
        self._inner.check()
        for table in self._tables(with_documents=False):
            advice.check_store(table)

    def advice(self) -> Iterator[str]:
        yield from self._inner.advice()
        for table in self._tables(with_documents=False):
            advice.try_the_first_reference(table)
            yield from advice.advice_on(table)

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


def _values(tables: list[LookupTable], answers: Answers) -> Document:
    return {table.name: table.value(answers[table.name]) for table in tables}


def _first_problem(answers: Answers) -> str:
    """Return why the answers fail their item, or else empty text. A cause precedes its effects."""
    for answer in answers.values():
        if answer.problem:
            return answer.problem
    return ""
