"""The documents of one look-up, fetched for many items at once and kept in bounded memory."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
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

ENTRY_BYTES = 500
"""The memory that Python needs for a reference or a match, beside its document."""
SEVERAL = "several"
"""The digest of an answer that has several documents where it may have only one."""


class Match(NamedTuple):
    """A document that a reference found.

    `order` is the `order_key` of its key, `references` are all those that would find it, and `data`
    is a pickle of the fields that the function gets.
    """

    order: Any
    digest: str
    references: Sequence[Reference]
    data: bytes
    links: list[int]


class Answer(NamedTuple):
    """The documents that a look-up gives one item, with a digest that changes when they do.

    `links` let a change feed find the item: from each match by its `_id`, and from any future
    match by the reference.
    """

    digest: str
    matches: Sequence[Match]
    links: list[int]


Fetched = tuple["LookupTable", Reference, Match, int]
"""A match, with the table and the reference that found it, and its size in memory."""


def finder_for(lookup: Lookup) -> Finder:
    """Return a finder of the look-up's documents by their references."""
    found_by = references_at(lookup.to_paths, whole_lists=True)
    return Finder(as_store(lookup.store), lookup.to_paths, found_by)


class LookupTable:
    """The answers that one look-up has found so far. Without `with_documents`, only digests."""

    def __init__(self, name: str, lookup: Lookup, with_documents: bool, finder: Finder) -> None:
        self.name = name
        self.lookup = lookup
        self.store = as_store(lookup.store)
        self.references_of = references_at(lookup.on_paths)
        self._finder = finder
        self._with_documents = with_documents
        self._to = lookup.to_paths
        self._found_by = references_at(self._to, whole_lists=True)
        self._role = LOOKUP_ROLE + name
        self._link = linker(self._role)
        self._answers: dict[Reference, Answer] = {}
        self._bytes = 0
        self._types_agree = False  # Whether the references have a type that the documents have.

        # The function gets no `_id` that nobody asked for, so a reload that changes it is no edit.
        shown = projectable([self.store.key, *(lookup.projection or ())])
        self._fields: list[str] | None = None
        if lookup.projection:
            self._fields = projectable([*shown, *self._to, *marks.STATE_FIELDS])
            self._shown = projector({"_id": 0} | dict.fromkeys(shown, 1))
        else:
            hidden = list(marks.BOOKKEEPING)
            if not any(path.partition(".")[0] == "_id" for path in [*shown, *self._to]):
                hidden.append("_id")
            self._shown = projector(dict.fromkeys(hidden, 0))

    def unknown(self, wanted: Sequence[References]) -> References:
        """Return the references that must be fetched. A table that is full is emptied first."""
        if self._bytes > limits.LOOKUP_KEPT_BYTES:
            self._answers = {}
            self._bytes = 0
        return {
            reference: values
            for references in wanted
            for reference, values in references.items()
            if reference not in self._answers
        }

    def fetch(self, wanted: References) -> Iterator[Fetched]:
        """Yield the matches of these references, in any order."""
        counts = Counter[Reference]()
        for some in key_lists([list(values) for values in wanted.values()]):
            asked = {tuple(map(order_key, values)) for values in some}
            columns = zip(self._to, zip(*some, strict=True), strict=True)
            criteria = both(*(among(path, _distinct(values)) for path, values in columns))
            for document in filter(marks.is_live, self._query(asked, criteria)):
                # The query also finds other combinations of the values, and goes by a collation.
                references = list(self._found_by(document))
                match = None
                for reference in asked.intersection(references):
                    counts[reference] += 1
                    # Without `many`, two matches are enough to show that the answer is ambiguous.
                    if self.lookup.many or counts[reference] <= 2:
                        match = match or self._match(document, references)
                        yield self, reference, match, ENTRY_BYTES + len(match.data)
        if self._with_documents and len(counts) < len(wanted):
            self.check_exists()  # A dropped store must not pass for deleted documents.

    def _query(self, references: set[Reference], criteria: Document) -> Iterator[Document]:
        for narrowing in self._finder.narrowings(references, criteria):
            yield from self.store.query(both(self.lookup.query, criteria, narrowing), self._fields)

    def _match(self, document: Document, references: list[Reference]) -> Match:
        shown = self._shown(document)
        key = order_key(get_path(document, self.store.key))
        data = pickle.dumps(shown) if self._with_documents else b""
        links = [self._link(document["_id"])] if "_id" in document else []
        digest = marks.content_digest(self.store.as_stored(shown), ())
        return Match(key, digest, references, data, links)

    def keep(self, wanted: References, fetched: Sequence[Fetched]) -> None:
        """Store the answers to these references, given all the rows that `fetch` yielded."""
        matches: dict[Reference, list[Match]] = {reference: [] for reference in wanted}
        for table, reference, match, size in fetched:
            if table is self:
                matches[reference].append(match)
                self._types_agree = True
                self._bytes += size
        for reference, values in wanted.items():
            found = matches[reference]
            links = [self._link(_as_one(values)), *(link for each in found for link in each.links)]
            self._answers[reference] = self._answer(found, links)
        self._bytes += ENTRY_BYTES * len(wanted)

    def answer(self, references: References) -> Answer:
        """Return the answer for an item whose references have been fetched and kept."""
        if len(references) == 1:
            return self._answers[next(iter(references))]
        matches = []
        links = []
        for reference in references:
            answer = self._answers[reference]
            links += answer.links
            for match in answer.matches:
                # A document that several of the references find counts once, for the first.
                first = next(each for each in match.references if each in references)
                if reference == first:
                    matches.append(match)
        return self._answer(matches, links)

    def _answer(self, matches: list[Match], links: list[int]) -> Answer:
        too_many = len(links) > limits.MAX_LINKS
        links = [any_of(self._role)] if too_many else sorted(set(links))
        if not matches:
            return Answer("", matches, links)
        if len(matches) == 1:
            return Answer(matches[0].digest, matches, links)
        matches.sort(key=attrgetter("order", "digest"))
        digest = marks.content_digest({"": [match.digest for match in matches]})
        return Answer(digest if self.lookup.many else SEVERAL, matches, links)

    def value(self, answer: Answer) -> Document | list[Document] | None:
        """Return the answer as the function gets it: a new copy, which the function may alter."""
        if self.lookup.many:
            return [pickle.loads(match.data) for match in answer.matches]
        return pickle.loads(answer.matches[0].data) if answer.matches else None

    def ambiguity(self, references: References) -> str:
        """Return the message for an item whose answer is `SEVERAL`."""
        values = list(chain.from_iterable(references.values()))
        return (
            f"the look-up {self.name!r} finds several documents in {self.store.name} for "
            f"{show_key(_as_one(values))}. To get them as a list, "
            "give it many=True."
        )

    def followed(self) -> Followed:
        return Followed(self._role, self.store, self._touched, self.lookup.query)

    def _touched(self, ids: list[Any]) -> Touched:
        """Return the links to the items that these documents answered before, or answer now."""
        documents = self.store.by_id(ids, self.lookup.query, self._to)
        values = [_as_one(each) for doc in documents for each in self._found_by(doc).values()]
        # By content, so that a document which was loaded again is linked by its new `_id`.
        return Touched([], links_from(self._role, [*ids, *values]), links_by_content=True)

    def check_types(self, source: SourceView, references: References) -> None:
        """Refuse the look-up if it has found nothing because its two ends differ in type."""
        if self._types_agree or not references:
            return
        columns = zip(*references.values(), strict=True)
        for on, to, values in zip(self.lookup.on_paths, self._to, columns, strict=True):
            on_end = LookupEnd(source.present_store, source.query, on)
            check_types(self.name, on_end, LookupEnd(self.store, self.lookup.query, to), values)
        self._types_agree = True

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
    """Return a reference's only value, or else the list of its values."""
    return values[0] if len(values) == 1 else list(values)


def _distinct(values: Sequence[Any]) -> list[Any]:
    return list({order_key(value): value for value in values}.values())
