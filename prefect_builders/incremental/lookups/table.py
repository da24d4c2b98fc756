"""The documents of one look-up, fetched for many items at once and kept in bounded memory."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import LOOKUP_ROLE, Followed, Touched
from prefect_builders.incremental.changes.links import any_of, linker, links_from
from prefect_builders.incremental.lineages.source import SourceView
from prefect_builders.incremental.lineages.spelling import fields_instead_of
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.lookups.references import Reference, References, references_at
from prefect_builders.incremental.lookups.value_types import LookupEnd, check_types
from prefect_builders.incremental.plan import show_key
from prefect_builders.stores import as_store
from prefect_builders.stores.documents.arguments import key_lists, projectable
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both, order_key
from prefect_builders.stores.finder import Finder
from prefect_builders.stores.local.projection import projector

ENTRY_BYTES = 500  # what Python needs for a reference or a match, beside the document
SEVERAL = "several"


class Match(NamedTuple):
    """A document that a reference found. `data` is what the function gets, as a pickle."""

    order: Any
    digest: str
    references: Sequence[Reference]
    data: bytes
    links: list[int]


class Answer(NamedTuple):
    """What a look-up gives one item. `digest` differs whenever the function would see otherwise.

    `links` lead here from each match, by its `_id`, and from any future one, by the reference.
    """

    digest: str
    matches: Sequence[Match]
    links: list[int]


Fetched = tuple["Table", Reference, Match, int]


def finder_for(lookup: Lookup) -> Finder:
    """Return a finder of the look-up's documents by their references."""
    found_by = references_at(lookup.to_paths, whole_lists=True)
    return Finder(as_store(lookup.store), lookup.to_paths, found_by)


class Table:
    """What some references have found. Without `with_documents`, it has only digests."""

    def __init__(self, name: str, lookup: Lookup, with_documents: bool, finder: Finder) -> None:
        self._finder = finder
        self.name, self.lookup, self.store = name, lookup, as_store(lookup.store)
        self._with_documents, self._to = with_documents, lookup.to_paths
        self.references_of = references_at(lookup.on_paths)
        self._found_by = references_at(self._to, whole_lists=True)
        self._role = LOOKUP_ROLE + name
        self._link = linker(self._role)
        self._answers: dict[Reference, Answer] = {}
        self._bytes = 0
        self.types_agree = False
        """Whether the references are known to have a type that the store's documents have."""
        shown = projectable([self.store.key, *(lookup.projection or ())])
        # The function gets no `_id` that nobody asked for, so a reload that changes it is no edit.
        has_id = "_id" in (path.partition(".")[0] for path in (*shown, *self._to))
        if lookup.projection:
            self._fields: list[str] | None = projectable([*shown, *self._to, *marks.STATE_FIELDS])
            self._shown = projector({"_id": 0} | dict.fromkeys(shown, 1))
        else:
            self._fields = None
            self._shown = projector(dict.fromkeys(["_id"] * (not has_id) + [*marks.BOOKKEEPING], 0))

    def lacking(self, wanted: Sequence[References]) -> References:
        """Those of the references that must be fetched. It first makes room for them."""
        if self._bytes > limits.LOOKUP_KEPT_BYTES:
            self._answers, self._bytes = {}, 0
        known = self._answers
        return {ref: values for each in wanted for ref, values in each.items() if ref not in known}

    def fetch(self, wanted: References) -> Iterator[Fetched]:
        """The matches of these references, in any order, each with its size in memory."""
        counts = Counter[Reference]()
        for some in key_lists([list(values) for values in wanted.values()]):
            asked = {tuple(map(order_key, values)) for values in some}
            columns = zip(self._to, zip(*some, strict=True), strict=True)
            criteria = both(*(among(to, _distinct(v)) for to, v in columns))
            for document in filter(marks.is_live, self._query(asked, criteria)):
                # The query also finds other combinations of the values, and goes by a collation.
                references, match = list(self._found_by(document)), None
                for reference in asked.intersection(references):
                    counts[reference] += 1
                    if self.lookup.many or counts[reference] <= 2:
                        match = match or self._match(document, references)
                        yield self, reference, match, ENTRY_BYTES + len(match.data)
        if self._with_documents and len(counts) < len(wanted):
            self.check_exists()  # a dropped store must not pass for deleted documents

    def _query(self, references: set[Reference], criteria: Document) -> Iterator[Document]:
        for narrowing in self._finder.narrowings(references, criteria):
            yield from self.store.query(both(self.lookup.query, criteria, narrowing), self._fields)

    def _match(self, document: Document, references: list[Reference]) -> Match:
        shown, key = self._shown(document), order_key(get_path(document, self.store.key))
        data = pickle.dumps(shown) if self._with_documents else b""
        links = [self._link(document["_id"])] if "_id" in document else []
        digest = marks.content_digest(self.store.as_stored(shown), ())
        return Match(key, digest, references, data, links)

    def keep(self, wanted: References, fetched: Sequence[Fetched]) -> None:
        """Take in all that `fetch` gave for these references."""
        matches: dict[Reference, list[Match]] = {reference: [] for reference in wanted}
        for table, reference, match, size in fetched:
            if table is self:
                matches[reference].append(match)
                self.types_agree = True
                self._bytes += size
        for reference, values in wanted.items():
            found = matches[reference]
            links = [self._link(_as_one(values)), *(link for each in found for link in each.links)]
            self._answers[reference] = self._answer(found, links)
        self._bytes += ENTRY_BYTES * len(wanted)

    def answer(self, references: References) -> Answer:
        """For an item whose references have been fetched."""
        if len(references) == 1:
            return self._answers[next(iter(references))]
        matches = [
            match
            for reference in references
            for match in self._answers[reference].matches
            # One that several of the references find counts for the first of them.
            if reference == next(filter(references.__contains__, match.references))
        ]
        links = [link for reference in references for link in self._answers[reference].links]
        return self._answer(matches, links)

    def _answer(self, matches: list[Match], links: list[int]) -> Answer:
        links = sorted(set(links)) if len(links) <= limits.MAX_LINKS else [any_of(self._role)]
        if len(matches) < 2:
            return Answer(matches[0].digest if matches else "", matches, links)
        matches.sort(key=itemgetter(0, 1))
        digest = marks.content_digest({"": [match.digest for match in matches]})
        return Answer(digest if self.lookup.many else SEVERAL, matches, links)

    def value(self, answer: Answer) -> Document | list[Document] | None:
        """What the function gets. It is a new copy each time, as the function may alter it."""
        if self.lookup.many:
            return [pickle.loads(match.data) for match in answer.matches]
        return pickle.loads(answer.matches[0].data) if answer.matches else None

    def ambiguity(self, references: References) -> str:
        """Why an item whose answer is `SEVERAL` cannot be built."""
        values = list(chain.from_iterable(references.values()))
        return (
            f"the look-up {self.name!r} finds several documents in {self.store.name} for "
            f"{show_key(_as_one(values))}. To get them as a list, "
            "give it many=True."
        )

    def followed(self) -> Followed:
        return Followed(self._role, self.store, self._touched, self.lookup.query)

    def _touched(self, ids: list[Any]) -> Touched:
        """The items that these documents answered before, and those that they answer now."""
        documents = self.store.by_id(ids, self.lookup.query, self._to)
        values = [_as_one(each) for doc in documents for each in self._found_by(doc).values()]
        # By content, so that a document which was loaded again is linked by its new `_id`.
        return Touched([], links_from(self._role, [*ids, *values]), links_by_content=True)

    def check_types(self, source: SourceView, references: References) -> None:
        """Refuse references that have found nothing, if none in the source could find anything."""
        if self.types_agree or not references:
            return
        columns = zip(*references.values(), strict=True)
        for on, to, values in zip(self.lookup.on_paths, self._to, columns, strict=True):
            on_end = LookupEnd(source.present_store, source.query, on)
            check_types(self.name, on_end, LookupEnd(self.store, self.lookup.query, to), values)
        self.types_agree = True

    def check_exists(self) -> None:
        if not self.store.exists():
            raise ConfigurationError(
                f"the look-up {self.name!r} reads {self.store.name}, which does not exist. Check "
                "its name. If it has no documents yet, create it with ensure_index()."
            )

    def check(self) -> None:
        """Refuse a store that can only be a mistake."""
        self.check_exists()
        store = self.store
        if self.lookup.to is None and (fields := fields_instead_of(store, store.key)):
            raise ConfigurationError(
                f"the look-up {self.name!r} matches the key {store.key!r} of {store.name}, which "
                f"no document has (the fields of one: {fields}). Set key= on the store, or to= on "
                "the Lookup."
            )


def _as_one(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else list(values)


def _distinct(values: Sequence[Any]) -> list[Any]:
    return list({order_key(value): value for value in values}.values())
