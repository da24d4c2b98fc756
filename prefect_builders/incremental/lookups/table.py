"""The answers of one look-up, fetched for many items at once and kept in bounded memory."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from prefect_builders import limits
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.changes.followed import Followed, Touched
from prefect_builders.incremental.changes.links import Link, folded, in_order, linker, links_from
from prefect_builders.incremental.lookups.conversion import Unconvertible, converted
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.lookups.matches import (
    ENTRY_BYTES,
    Fetched,
    Match,
    MatchReader,
    place_in_answer,
)
from prefect_builders.incremental.lookups.references import Reference, References, references_at
from prefect_builders.incremental.lookups.value_types import LookupEnd, check_types
from prefect_builders.incremental.plan import show_key
from prefect_builders.stores.documents.values import Document

# Each of these stands in for the digest of an answer that fails its item.
SEVERAL = "several"
UNMATCHED = "unmatched"
UNCONVERTIBLE = "unconvertible"


class Question(NamedTuple):
    """One item's references for one look-up. `problem` says why it has none, if that is a fault."""

    references: References
    problem: str = ""


class LookupAnswer(NamedTuple):
    """The documents that a look-up gives one item, with a digest that changes when they do.

    `links` let a change feed find the item: from each match by its `_id`, and from any future
    match by the reference. `problem` says why the item cannot be built, if so.
    """

    digest: str
    matches: Sequence[Match]
    links: list[Link]
    problem: str = ""


class LookupTable:
    """The answers that one look-up has found so far. Without `with_documents`, only digests.

    `on_ends` says where the references come from, for each path of the look-up's `on`.
    """

    def __init__(
        self,
        name: str,
        lookup: Lookup,
        reader: MatchReader,
        on_ends: Sequence[LookupEnd],
        with_documents: bool,
    ) -> None:
        self.name = name
        self.lookup = lookup
        self.store = reader.store
        self.on_ends = on_ends
        self.references_of = references_at(lookup.on_paths)
        self._reader = reader
        self._with_documents = with_documents
        self._converters = lookup.converters
        self._link = linker(reader.role)
        self._answers: dict[Reference, LookupAnswer] = {}
        self._bytes = 0
        self._types_agree = False  # Whether the references have a type that the documents have.

    def question(self, item: Any, earlier: Mapping[str, LookupAnswer]) -> Question:
        """Return what an item asks of the look-up. `earlier` includes the answer of its `via`."""
        if self.lookup.via is None:
            return self.question_with(self.references_of(item))
        references: References = {}
        for match in earlier[self.lookup.via].matches:
            references |= match.onward[self.name]
        return self.question_with(references)

    def question_with(self, references: References) -> Question:
        """Return the question for references that have yet to be converted."""
        if self.lookup.convert is None:
            return Question(references)
        try:
            return Question(converted(references, self._converters, self.store.codec))
        except Unconvertible as error:
            return Question({}, f"the look-up {self.name!r} cannot convert the reference {error}")

    def unknown(self, questions: Sequence[Question]) -> References:
        """Return the references that must be fetched. A table that is full is emptied first."""
        if self._bytes > limits.LOOKUP_KEPT_BYTES:
            self._answers = {}
            self._bytes = 0
        return {
            reference: values
            for question in questions
            for reference, values in question.references.items()
            if reference not in self._answers
        }

    def fetch(self, wanted: References) -> Iterator[Fetched]:
        """Yield the matches of these references, in any order."""
        return self._reader.read(wanted, self._with_documents)

    def keep(self, wanted: References, fetched: Sequence[Fetched]) -> None:
        """Store the answers to these references, given all the rows that `fetch` yielded."""
        matches: dict[Reference, list[Match]] = {reference: [] for reference in wanted}
        for reference, match, _ in fetched:
            if match:
                matches[reference].append(match)
                self._types_agree = True
                self._bytes += match.size
        if self._with_documents and not all(matches.values()):
            self.check_exists()  # A dropped store must not pass for deleted documents.
        self.check_types(wanted)
        for reference, values in wanted.items():
            found = matches[reference]
            # Folded here, a reference's many matches have one list for all the items that share it.
            to_matches = folded([link for match in found for link in match.links])
            links = [self._link(_as_one(values)), *to_matches]
            unmatched = [] if found else [values]
            self._answers[reference] = self._answer([values], found, links, unmatched)
        self._bytes += ENTRY_BYTES * len(wanted)

    def answer(self, question: Question) -> LookupAnswer:
        """Return the answer for an item whose references have been fetched and kept."""
        references, problem = question
        if problem:
            return LookupAnswer(UNCONVERTIBLE, (), [], problem)
        if len(references) == 1:
            return self._answers[next(iter(references))]
        matches = []
        links = []
        unmatched = []
        for reference, values in references.items():
            answer = self._answers[reference]
            links += answer.links
            if not answer.matches:
                unmatched.append(values)
            for match in answer.matches:
                # A document that several of the references find counts once, for the first.
                first = next(each for each in match.references if each in references)
                if reference == first:
                    matches.append(match)
        return self._answer(list(references.values()), matches, links, unmatched)

    def _answer(
        self,
        asked: list[tuple[Any, ...]],
        matches: list[Match],
        links: list[Link],
        unmatched: list[tuple[Any, ...]],
    ) -> LookupAnswer:
        """Make the answer to the references `asked`, of which `unmatched` found nothing."""
        links = in_order(links)
        matches.sort(key=place_in_answer)
        matches = matches[: self.lookup.limit]
        if self.lookup.required and (unmatched or not asked):
            return LookupAnswer(UNMATCHED, matches, links, self._lack(unmatched))
        if not matches:
            return LookupAnswer("", matches, links)
        if len(matches) == 1:
            return LookupAnswer(matches[0].digest, matches, links)
        if not self.lookup.many:
            return LookupAnswer(SEVERAL, matches, links, self._ambiguity(asked))
        digest = marks.content_digest({"": [match.digest for match in matches]})
        return LookupAnswer(digest, matches, links)

    def _ambiguity(self, asked: list[tuple[Any, ...]]) -> str:
        values = list(chain.from_iterable(asked))
        return (
            f"the look-up {self.name!r} finds several documents in {self.store.name} for "
            f"{show_key(_as_one(values))}. To get them as a list, give it many=True."
        )

    def _lack(self, unmatched: list[tuple[Any, ...]]) -> str:
        """Return the message for an item that a required look-up cannot answer."""
        start = f"the look-up {self.name!r} is required, and"
        paths = ", ".join(self.lookup.on_paths)
        if not unmatched:
            holder = f"the answer of {self.lookup.via!r}" if self.lookup.via else "the item"
            return f"{start} {holder} has no reference in {paths}."
        first, *others = unmatched
        more = f" (nor for {len(others):,} more)" if others else ""
        reference = f"{paths} = {show_key(_as_one(first))}"
        return f"{start} finds no document in {self.store.name} for {reference}{more}."

    def value(self, answer: LookupAnswer) -> Document | list[Document] | None:
        """Return the answer as the function gets it: a new copy, which the function may alter."""
        if self.lookup.many:
            return [pickle.loads(match.data) for match in answer.matches]
        return pickle.loads(answer.matches[0].data) if answer.matches else None

    def followed(self) -> Followed:
        return Followed(self._reader.role, self.store, self._touched, self.lookup.query)

    def _touched(self, ids: list[Any]) -> Touched:
        """Return the links to the items that these documents answered before, or answer now."""
        documents = self.store.by_id(ids, self.lookup.query, self.lookup.to_paths)
        found_by = self._reader.found_by
        values = [_as_one(each) for doc in documents for each in found_by(doc).values()]
        # By content, so that a document which was loaded again is linked by its new `_id`.
        return Touched([], links_from(self._reader.role, [*ids, *values]), links_by_content=True)

    def check_types(self, references: References) -> None:
        """Refuse the look-up if it has found nothing because its two ends differ in type."""
        if self._types_agree or not references:
            return
        columns = zip(*references.values(), strict=True)
        ends = zip(self.on_ends, self.lookup.to_paths, columns, self._converters, strict=True)
        for on_end, to, values, convert in ends:
            to_end = LookupEnd(self.store, self.lookup.query, to)
            check_types(self.name, on_end, to_end, values, convert)
        self._types_agree = True

    def check_exists(self) -> None:
        if not self.store.exists():
            raise ConfigurationError(
                f"the look-up {self.name!r} reads {self.store.name}, which does not exist. Check "
                "its name. If it has no documents yet, create it with ensure_index()."
            )


def _as_one(values: Sequence[Any]) -> Any:
    """Return a reference's only value, or else the list of its values."""
    return values[0] if len(values) == 1 else list(values)
