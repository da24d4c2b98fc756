"""Reading the documents that match some references from a look-up's store."""

from __future__ import annotations

import pickle
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import LOOKUP_ROLE
from prefect_builders.incremental.changes.links import linker
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.lookups.references import Reference, References, references_at
from prefect_builders.pages import grouper
from prefect_builders.stores import as_store
from prefect_builders.stores.documents.arguments import key_lists, projectable
from prefect_builders.stores.documents.combinations import any_mixture_of, exactly_one_of
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, both, order_key
from prefect_builders.stores.finder import Finder
from prefect_builders.stores.local.projection import projector, sort_key

ENTRY_BYTES = 500
"""The memory that Python needs for a reference or a match, beside its document."""


class Match(NamedTuple):
    """A document that a reference found.

    Attributes
    ----------
    order
        Its place in the look-up's sort, and then in the order of keys.
    digest : str
        The digest of the fields that the function gets.
    references
        All the references that would find it.
    data : bytes
        A pickle of the fields that the function gets.
    links : list of int
        The link to its `_id`, if it has one.
    onward : dict
        Its own references, by the name of each look-up that goes via this one.
    """

    order: Any
    digest: str
    references: Sequence[Reference]
    data: bytes
    links: list[int]
    onward: dict[str, References]

    @property
    def size(self) -> int:
        """About how many bytes of memory the match takes."""
        return len(self.data) + ENTRY_BYTES * (1 + sum(map(len, self.onward.values())))


place_in_answer = attrgetter("order", "digest")

Fetched = tuple[Reference, Match | None, int]
"""A reference, one of its matches, and the memory that the reading has taken since the last row.

With a limit, the matches are known only at the end. Earlier rows only estimate the memory.
"""
_Found = tuple[Document, list[Reference], set[Reference]]
"""A document, all the references that would find it, and those of them that were asked for."""


class MatchReader:
    """Reads the matches of one look-up, for as long as one run lasts.

    `followers` are the look-ups that go via this one, by name.
    """

    def __init__(self, name: str, lookup: Lookup, followers: Mapping[str, Lookup]) -> None:
        self.store = as_store(lookup.store)
        self.role = LOOKUP_ROLE + name
        self.found_by = references_at(lookup.to_paths, whole_lists=True)
        self._lookup = lookup
        self._to = lookup.to_paths
        self._sort = lookup.order
        self._finder = Finder(self.store, self._to, self.found_by)
        self._onward = {name: references_at(each.on_paths) for name, each in followers.items()}

        # The function gets the onward references too, so a match's digest covers them.
        onward_paths = [path for each in followers.values() for path in each.on_paths]
        shown = projectable([self.store.key, *(lookup.projection or ()), *onward_paths])
        # It gets no `_id` that nobody asked for, so a reload that changes it is no edit.
        self._fields: list[str] | None = None
        if lookup.projection:
            sorted_by = [path for path, _ in self._sort]
            self._fields = projectable([*shown, *self._to, *sorted_by, *marks.STATE_FIELDS])
            self._shown = projector({"_id": 0} | dict.fromkeys(shown, 1))
        else:
            hidden = list(marks.BOOKKEEPING)
            if not any(path.partition(".")[0] == "_id" for path in [*shown, *self._to]):
                hidden.append("_id")
            self._shown = projector(dict.fromkeys(hidden, 0))

    def read(self, wanted: References, with_documents: bool) -> Iterator[Fetched]:
        """Yield the matches that the answers to these references need, in any order."""
        for some in self._lists_to_ask_for(wanted):
            asked = {tuple(map(order_key, values)) for values in some}
            documents = self._documents(asked, some)
            if self._lookup.limit:
                yield from self._first_matches(documents, self._lookup.limit, with_documents)
            else:
                yield from self._all_matches(documents, with_documents)

    def _lists_to_ask_for(self, wanted: References) -> Iterator[list[list[Any]]]:
        """Yield the values of the references, in lists that each fit one query."""
        for some in key_lists([list(values) for values in wanted.values()]):
            if self._asks_exactly:
                yield from grouper(some, limits.COMBINATIONS_PER_QUERY)
            else:
                yield some

    @cached_property
    def _asks_exactly(self) -> bool:
        return len(self._to) > 1 and self.store.has_compound_index(self._to)

    def _documents(self, asked: set[Reference], values: list[list[Any]]) -> Iterator[_Found]:
        """Yield the live documents that the references find. `values` has the values of each."""
        if self._asks_exactly:
            criteria = exactly_one_of(self._to, values)
        else:
            criteria = any_mixture_of(self._to, values)
        for narrowing in self._finder.narrowings(asked, criteria):
            found = self.store.query(both(self._lookup.query, criteria, narrowing), self._fields)
            for document in filter(marks.is_live, found):
                # The query may also find mixtures of the values, and goes by a collation.
                references = list(self.found_by(document))
                if finding := asked.intersection(references):
                    yield document, references, finding
                else:
                    self._finder.note_needless()

    def _all_matches(
        self,
        documents: Iterator[_Found],
        with_documents: bool,
    ) -> Iterator[Fetched]:
        counts = Counter[Reference]()
        for document, references, finding in documents:
            match = None
            for reference in finding:
                counts[reference] += 1
                # Without `many`, two matches are enough to show that the answer is ambiguous.
                if self._lookup.many or counts[reference] <= 2:
                    match = match or self._match(document, references, with_documents)
                    yield reference, match, match.size

    def _first_matches(
        self,
        documents: Iterator[_Found],
        limit: int,
        with_documents: bool,
    ) -> Iterator[Fetched]:
        """Keep only the first `limit` matches of each reference, however many there are."""
        first = defaultdict[Reference, list[Match]](list)
        for document, references, finding in documents:
            order = self._order(document)
            match = None
            for reference in finding:
                kept = first[reference]
                if len(kept) == limit and kept[-1].order < order:
                    continue
                match = match or self._match(document, references, with_documents)
                insort(kept, match, key=place_in_answer)
                if len(kept) > limit:
                    kept.pop()
                else:
                    yield reference, None, match.size
        for reference, kept in first.items():
            for match in kept:
                yield reference, match, 0

    def _order(self, document: Document) -> Any:
        key = order_key(get_path(document, self.store.key))
        return [*sort_key(document, self._sort), key] if self._sort else key

    def _match(
        self, document: Document, references: list[Reference], with_documents: bool
    ) -> Match:
        shown = self._shown(document)
        data = pickle.dumps(shown) if with_documents else b""
        links = [linker(self.role)(document["_id"])] if "_id" in document else []
        digest = marks.content_digest(self.store.as_stored(shown), ())
        onward = {name: references_of(shown) for name, references_of in self._onward.items()}
        return Match(self._order(document), digest, references, data, links, onward)
