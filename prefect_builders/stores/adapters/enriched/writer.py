"""The writing of an enricher's fields into documents that an application is writing too.

As for a sink, the mark and the result cannot be written in one step, so the intent comes first:

1. The mark records the revision that the document is about to have. Under `own`, it lists the
   digests of both the old values and the new ones.
2. The fields are set, on condition that the document's inputs and outputs are as they were read.
3. If values were replaced, the mark drops their digests.

The planner takes each revision from the document itself. So wherever a run is killed, and however
runs overlap, an item is current only if its document has the result of its present inputs. `own`
serves only to remove the fields of an orphan without removing a value of the application's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreUnavailable
from prefect_builders.stores.adapters.enriched.fields import SEEN, EnrichedFields
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.encoding import Encoded, Unreadable, to_bson
from prefect_builders.stores.documents.field_edits import FieldEdit, FieldEditor
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.values import Document, equality_key
from prefect_builders.stores.finder import KeyFinder

MARK = "_build"
OWN = "own"
MOST_TRIES = 10
# These describe a document that holds its own result, which the one with the mark does not.
_NOT_STORED = (SEEN, "out", "kept")


@dataclass(slots=True)
class _Result:
    """An item's outputs, on their way into its document.

    Attributes
    ----------
    position : int
        The result's place in its batch.
    id
        The document's `_id`, or None in a store that has none.
    before, after : str
        The document's revision as it was read, and as it is with these outputs.
    document : dict
        The document as it was last read for this write.
    """

    position: int
    key: Any
    id: Any
    outputs: Document
    mark: Document
    before: str
    after: str
    document: Document


class FieldWriter:
    """Writes batches of results to a collection, and their marks to the store `marks`."""

    def __init__(self, collection: Store, marks: Store, fields: EnrichedFields) -> None:
        assert isinstance(collection, FieldEditor)
        self._editor: FieldEditor = collection
        self._collection: Store = collection
        self._marks = marks
        self._codec = marks.codec
        self._fields = fields

    def write(self, documents: dict[int, Document], new: bool) -> dict[int, str]:
        """Write results, given by their positions, and return why some were refused.

        A result whose document has changed or gone is dropped, and the next run sees the change.
        `new` says that the items probably have no marks yet.
        """
        refused: dict[int, str] = {}
        part: list[_Result] = []
        size = 0
        for position, document in documents.items():
            part.append(self._result(position, document))
            size += document[MARK][SEEN]["size"]
            if size >= limits.BATCH_BYTES:  # Small results may come from large inputs.
                refused |= self._write_part(part, new)
                part = []
                size = 0
        return refused | self._write_part(part, new)

    def _write_part(self, results: list[_Result], new: bool) -> dict[int, str]:
        pending, written, outdated = self._sort_out(results)
        self._mark_outdated(outdated)
        intents = [self._marked(result, result.document) for result in pending + written]
        self._marks.put(intents, new=new)
        refused: dict[int, str] = {}
        landed = self._land(pending, refused)
        replaced = [result for result in landed if self._fields.outputs_of(result.document)]
        self._marks.put([self._marked(result, {}) for result in replaced])
        return refused

    def save_marks(self, documents: Sequence[Document]) -> None:
        """Store the marks of these documents, and leave the collection as it is."""
        rows = []
        for document in documents:
            key = get_path(document, self._marks.key)
            rows.append(self._row(key, self._mark_document(key, document[MARK])))
        self._marks.put(rows)

    def _result(self, position: int, document: Document) -> _Result:
        mark = document[MARK]
        outputs = self._fields.outputs_of(document)
        before = mark[SEEN]["rev"]
        after = self._fields.revision_with(before, outputs)
        for name in ("rev", "read"):  # With look-ups, these hold more than the document's revision.
            mark[name] = mark[name].replace(before, after)
        key = get_path(document, self._collection.key)
        return _Result(position, key, mark[SEEN]["id"], outputs, mark, before, after, {})

    def _sort_out(
        self, results: list[_Result]
    ) -> tuple[list[_Result], list[_Result], list[_Result]]:
        """Read the documents again. Return the results to write, written already, and outdated."""
        key_field = self._collection.key
        present = {equality_key(get_path(doc, key_field)): doc for doc in self._read(results)}
        pending = []
        written = []
        outdated = []
        for result in results:
            document = present.get(equality_key(result.key), {})
            revision = self._fields.revision_of(document)
            if revision == result.after:
                written.append(result)
            elif revision == result.before:
                result.document = document
                pending.append(result)
            else:
                outdated.append(result)
        return pending, written, outdated

    def _read(self, results: list[_Result]) -> Iterator[Document]:
        # A validator judges whole documents.
        names = self._fields.names if self._collection.validator is None else None
        ids = [result.id for result in results if result.id is not None]
        keys = [result.key for result in results if result.id is None]
        with suppress(Unreadable):  # Such a document was readable before, so it has changed.
            yield from self._collection.by_id(ids, None, names)
            yield from (document for document, _ in self._collection.fetch(keys, None, names))

    def _mark_outdated(self, results: list[_Result]) -> None:
        """Give each item a mark if it has none. One that is there may be a later run's."""
        for result in results:
            self._marks.replace_if(self._mark_document(result.key, result.mark), None)

    def _land(self, pending: list[_Result], refused: dict[int, str]) -> list[_Result]:
        """Set the fields. Return the results that have landed, and add to `refused`.

        An edit compares whole top-level fields. So it also misses if the application has changed
        a neighbour of a dotted input, and is then tried again.
        """
        landed: list[_Result] = []
        for _ in range(MOST_TRIES):
            pending = [result for result in pending if self._is_valid(result, refused)]
            if not pending:
                return landed
            outcome = self._editor.edit_fields(list(map(self._edit, pending)))
            for index, reason in outcome.refused.items():
                # As plain text, or the engine would try to remove a document that is in the way.
                refused[pending[index].position] = str(reason)
            tried = [result for result in pending if result.position not in refused]
            if outcome.made == len(tried):
                return landed + tried
            pending, written, _ = self._sort_out(tried)
            landed += written
        for result in pending:
            refused[result.position] = "its document changed each time that it was to be written"
        return landed

    def _edit(self, result: _Result) -> FieldEdit:
        removed = [name for name in self._fields.writes if name not in result.outputs]
        return FieldEdit(result.document, self._fields.names, result.outputs, removed)

    def _is_valid(self, result: _Result, refused: dict[int, str]) -> bool:
        """Return whether the store's validator takes the enriched document, or note why not."""
        if self._collection.validator is not None:
            try:
                self._collection.encode(self._edit(result).applied_to(result.document))
            except InvalidDocument as error:
                refused[result.position] = str(error)
                return False
        return True

    def _marked(self, result: _Result, replaced: Document) -> Encoded:
        """Return the row of a mark that owns the result's values, and those in `replaced`."""
        document = self._mark_document(result.key, result.mark)
        own = self._fields.digests_of_outputs(result.outputs)
        document[MARK][OWN] = own + self._fields.digests_of_outputs(replaced)
        return self._row(result.key, document)

    def _row(self, key: Any, document: Document) -> Encoded:
        return Encoded(key, to_bson(document, None, self._codec))

    def _mark_document(self, key: Any, mark: Document) -> Document:
        document: Document = {}
        set_path(document, self._marks.key, key)
        document[MARK] = stored = mark.copy()
        for name in _NOT_STORED:
            stored.pop(name, None)
        return document

    # Removing

    def remove(self, keys: Sequence[Any], finder: KeyFinder) -> None:
        """Take the enricher's own values out of these items' documents, and then their marks."""
        key_field = self._collection.key
        own = {
            equality_key(get_path(document, key_field)): document[MARK].get(OWN, ())
            for document, _ in self._marks.fetch(keys)
        }
        for _ in range(MOST_TRIES):
            edits = list(self._removals(keys, own, finder))
            if not edits or self._make_removals(edits):
                self._marks.delete(keys)
                return
        raise StoreUnavailable(
            f"{self._collection.name}: documents kept changing as their fields were to be removed."
        )

    def _removals(
        self, keys: Sequence[Any], own: dict[Any, Sequence[str]], finder: KeyFinder
    ) -> Iterator[FieldEdit]:
        for document in documents_with_outputs(finder, keys, self._fields):
            digests = own.get(equality_key(get_path(document, self._collection.key)), ())
            names = self._fields.outputs_of(document)
            present = zip(names, self._fields.digests_of_outputs(document), strict=True)
            if removed := [name for name, digest in present if digest in digests]:
                yield FieldEdit(document, removed, {}, removed)

    def _make_removals(self, edits: list[FieldEdit]) -> bool:
        """Return whether all the edits were made."""
        outcome = self._editor.edit_fields(edits)
        for index, reason in outcome.refused.items():
            key = get_path(edits[index].seen, self._collection.key)
            raise InvalidDocument(
                f"{self._collection.name} refuses to lose {', '.join(edits[index].removed)} from "
                f"{key!r}, which has left the enricher's query: {reason}. To leave such fields in "
                "place, give delete_orphans=False."
            )
        return outcome.made == len(edits)


def documents_with_outputs(
    finder: KeyFinder, keys: Sequence[Any], fields: EnrichedFields
) -> Iterator[Document]:
    """Yield the key, the `_id` and the outputs of each readable document that has such a key."""
    with suppress(Unreadable):
        for page in finder.fetch_pages(keys, None, ["_id", *fields.writes]):
            yield from page.documents
