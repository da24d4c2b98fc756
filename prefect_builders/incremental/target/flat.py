"""A flat map's documents in its target, known by the keys of their sources."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.incremental import marks
from prefect_builders.incremental.failures import Failure, FailureLog
from prefect_builders.incremental.group_key import group_key
from prefect_builders.incremental.manifest.record import is_first_owner
from prefect_builders.incremental.marks import State, Tag
from prefect_builders.incremental.plan import show_key
from prefect_builders.incremental.streams import same_key, side_by_side
from prefect_builders.incremental.target.keyed import Built, NewMark, Output, StoredReads, Target
from prefect_builders.pages import pages
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.encoding import Encoded, to_bson
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.values import Document, among, order_key

ORIGIN = "_build.source"
COUNT = "_build.of"
PLANNED = [ORIGIN, marks.REVISION, marks.TAG, COUNT]
PLANNED_BY_CONTENT = [ORIGIN, marks.READ, marks.TAG, COUNT]
OVERWRITTEN = "another document's output has the same key"
_as_text = group_key(["source", "n"], "")
_GENERATED = '{"source":'


def output_key(source_key: Any, number: int) -> str:
    """Return the key of an output that did not choose one."""
    if type(source_key) is int:  # the same text, several times sooner
        return f'{{"source":{source_key},"n":{number}}}'
    text: str = _as_text([source_key, number])
    return text


def _is_generated(key: Any) -> bool:
    return isinstance(key, str) and key.startswith(_GENERATED)


class FlatTarget(Target):
    """The target of a flat map, where one item has any number of documents.

    Each output's mark names its source, and says how many outputs that gave.

    So a source counts as built only while all its outputs are there and agree, and a write cut
    short heals. A source with no output has a placeholder in a store beside the target.
    """

    keyed_by_item = False

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self._placeholders = self.store.sibling("_sources", store.key)

    def prepare(self, by_content: bool = False) -> None:
        self.store.prepare(PLANNED_BY_CONTENT if by_content else PLANNED)

    def close(self) -> None:
        super().close()
        self._placeholders.close()

    def stores(self) -> list[Store]:
        return [self.store, self._placeholders]

    def _indexed(self) -> list[str]:
        return PLANNED

    def _is_ours(self, tag: str | None) -> bool:
        return bool(tag and marks.parse_tag(tag).owner in self.owners)

    def built(self, by_content: bool = False) -> Iterator[Built]:
        """Yield this builder's items. An item that lacks some of its outputs has no revision."""
        fields = PLANNED_BY_CONTENT if by_content else PLANNED

        def rows_in(store: Store) -> Iterator[tuple[Any, ...]]:
            for sources, revisions, tags, counts in store.columns(fields):
                ours = set(filter(self._is_ours, set(tags)))
                rows = zip(map(order_key, sources), sources, revisions, tags, counts, strict=True)
                yield from (row for row in rows if row[3] in ours and row[1] is not None)

        found = rows_in(self.store)
        if self._placeholders.query_one(properties=[marks.TAG]):
            found = heapq.merge(found, rows_in(self._placeholders), key=itemgetter(0))
        renewals = self.renewals.rows(by_content)
        first = next(renewals, None)
        if first is None:
            return _by_source(found)
        return self._looked_up_if_renewed(_by_source(found), chain([first], renewals), fields)

    def _looked_up_if_renewed(
        self, rows: Iterator[Built], renewals: Iterator[tuple[Any, ...]], fields: list[str]
    ) -> Iterator[Built]:
        """Correct the items that have renewals. The index does not say which output has which."""
        pairs = ((row, renewal) for row, renewal in side_by_side(rows, renewals) if row)
        for page in pages(pairs):
            renewed = self._built_for([row[0] for row, renewal in page if renewal], fields)
            corrected = {order_key(row[0]): row for row in renewed}
            yield from (corrected.get(order_key(row[0]), row) for row, _ in page)

    def _made_from(
        self, keys: Sequence[Any], store: Store, fields: Sequence[str] | None = ()
    ) -> Iterator[tuple[Any, Document]]:
        """Yield this builder's documents for these sources, each with the key of its source."""
        properties = None if fields is None else projectable([store.key, *PLANNED, *fields])
        for page in pages(keys):
            wanted = set(map(order_key, page))
            for output in store.query(among(ORIGIN, page), properties):
                source = get_path(output, ORIGIN)
                if self._is_ours(marks.tag_of(output)) and order_key(source) in wanted:
                    yield source, output

    def documents(
        self, keys: Sequence[Any], fields: Sequence[str] | None = None
    ) -> Iterator[tuple[Any, Document]]:
        for store in self.stores():
            yield from self._made_from(keys, store, fields)

    def built_for(self, keys: Sequence[Any], reads: StoredReads | None = None) -> Iterator[Built]:
        return self._built_for(keys, PLANNED)

    def _built_for(self, keys: Sequence[Any], fields: list[str]) -> Iterator[Built]:
        rows = (
            (order_key(source), *(get_path(output, field) for field in fields))
            for source, output in self.renewed_documents(keys, fields)
        )
        return _by_source(sorted(rows, key=itemgetter(0)))

    def tags(self, keys: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        """Yield the tag of each item.

        It is empty while the item's outputs disagree or some are lost.
        """
        return ((key, "" if rev is None else tag) for key, rev, tag in self.built_for(keys))

    def documents_for(self, key: Any, processed: Any, mark: Document) -> list[Document]:
        if isinstance(processed, dict):
            raise InvalidDocument("a flat map's process_item must return a list of documents")
        documents = [
            {**output, marks.FIELD: {**mark, "source": key, "of": len(processed)}}
            for output in processed or ()
        ]
        if len({order_key(self.key_of(output)) for output in documents}) < len(documents):
            raise InvalidDocument(f"two of its outputs have the same {self.store.key}")
        if not is_first_owner(self.owner):
            for document in documents:
                if _is_generated(own := self.key_of(document)):
                    set_path(document, self.store.key, f'{own[:-1]},"by":"{self.owner}"}}')
        return documents

    def placeholder(self, key: Any, mark: Document, is_skipped: bool) -> Encoded:
        """Builders that share the target share this store too, so the key names the owner."""
        document = {marks.FIELD: {**mark, "source": key, "of": 0}}
        set_path(document, self.store.key, own := output_key(key, 0) + self.owner)
        return Encoded(own, to_bson(document, codec=self._placeholders.codec))

    def in_the_way(
        self, outputs: Sequence[Output], take_over: bool, log: FailureLog, tag: Tag
    ) -> dict[int, str]:
        """Return why some outputs must not be written, by index.

        An output's key is known only now, so this is where others' documents are spared.
        """
        keys = [(at, row.key) for at, output in enumerate(outputs) for row in output.rows]
        keys = [(at, key) for at, key in keys if self.shared or not _is_generated(key)]
        writers = {order_key(key): at for at, key in keys}
        refused: dict[int, str] = {}
        displaced: dict[Any, Any] = {}
        fields = [self.store.key, ORIGIN, *marks.STATE_FIELDS]
        for held, _ in self.store.fetch([key for _, key in keys], None, fields):
            at = writers[order_key(self.key_of(held))]
            source = get_path(held, ORIGIN)
            if not marks.is_live(held):
                continue
            if self._is_ours(marks.tag_of(held)):
                if not same_key(source, outputs[at].key):
                    displaced[order_key(source)] = source
            elif not (take_over or (outputs[at].repairs and not marks.tag_of(held))):
                refused[at] = (
                    f"{self.store.name} has a document {show_key(self.key_of(held))} that this "
                    "builder did not write. Give the output another key, or replace the document "
                    "with --take-over."
                )
        # Logged first, so that a kill cannot hide the loss. The run's end clears false alarms.
        log.add([(Failure(source, OVERWRITTEN), {}) for source in displaced.values()], tag)
        return refused

    def tidy(self, written: Sequence[Output]) -> None:
        if rows := [row for output in written if output.placeholder for row in output.rows]:
            self._placeholders.prepare([ORIGIN])
            self._placeholders.prepare([marks.LINKS], unique=False)
            self._placeholders.put(rows)
        again = [output for output in written if not output.new]
        kept = {order_key(row.key) for output in again for row in output.rows}
        self._remove([output.key for output in again], kept)

    def lacking_a_result(self, keys: Sequence[Any]) -> list[Any]:
        """None: a failed item has no key of its own in the target."""
        return []

    def rewrite_marks(self, keys: Sequence[Any], new_mark: NewMark) -> None:
        for store in self.stores():
            self._rewrite(store, self._made_from(keys, store, None), new_mark)

    def delete(self, keys: Sequence[Any]) -> None:
        self._remove(keys, set())

    def _remove(self, sources: Sequence[Any], kept: set[Any]) -> None:
        for store in self.stores():
            old = (self.key_of(output) for _, output in self._made_from(sources, store))
            removed = [key for key in old if order_key(key) not in kept]
            store.delete(removed)
            self.renewals.forget(removed)

    def may_collide(self, keys: Iterator[Any]) -> bool:
        """Say whether the outputs of these items can have replaced others.

        Only keys that the function chose can. For many items, it is quicker to scan for one.
        """
        first = list(islice(keys, limits.KEYS_PER_PAGE + 1))
        if len(first) <= limits.KEYS_PER_PAGE:
            outputs = (output for _, output in self._made_from(first, self.store))
            return not all(_is_generated(self.key_of(output)) for output in outputs)
        generated = re.compile("^" + re.escape(_GENERATED))
        chosen = {ORIGIN: {"$exists": True}, self.store.key: {"$not": generated}}
        return self.store.query_one(chosen, [self.store.key]) is not None

    def overwritten(self, keys: Sequence[Any]) -> list[Any]:
        whole = {
            order_key(key)
            for key, tag in self.tags(keys)
            if tag and marks.parse_tag(tag).state is State.OK
        }
        return [key for key in keys if order_key(key) not in whole]


def _by_source(rows: Iterable[tuple[Any, ...]]) -> Iterator[Built]:
    for _, group in groupby(rows, itemgetter(0)):
        outputs = list(group)
        _, source, revision, tag, count = outputs[0]
        agreeing = all(output[2:] == outputs[0][2:] for output in outputs[1:])
        yield source, revision if agreeing and len(outputs) == (count or 1) else None, tag
