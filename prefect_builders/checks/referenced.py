"""`references`, the check that each value in a field is found in another store.

A feed names a deleted document by its `_id` alone. So the check notes which of the other store's
documents had each value that it found there, in `<target>._references`. Format 1 has:

    _id       text that names the check, the document's `_id` and the value
    format    1
    check     the check's id
    holder    text that names the check and the document's `_id`
    value     the value

One more entry has the check's id for its `_id`. It says that the notes are complete.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from prefect_builders.checks.documents import (
    distinct,
    fail_for,
    keys_of,
    live_documents,
    live_documents_with,
    require_fields,
    values_at,
)
from prefect_builders.engine.ready_checks import NOTES_SUFFIX, CheckHistory, ReadyCheck
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.formats import checked
from prefect_builders.incremental.group_key import group_key
from prefect_builders.pages import pages
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.values import Document, among, order_key
from prefect_builders.stores.seams import Source

FORMAT = 1
_holder_text = group_key(["check", "id"], "")
_note_text = group_key(["check", "id", "value"], "")


def references(field: str, store: Source, to: str | None = None) -> ReadyCheck:
    """Return a check that each value in a field is the key of a document in another store.

    Parameters
    ----------
    field : str
        The target's field, which the check indexes. In a list, each value counts. A missing or null
        value passes: add `not_null` to refuse it.
    store : Store
        The store that it refers to.
    to : str, optional
        The field of that store, if it is not the key.
    """
    if not is_store(store):
        raise ConfigurationError(
            f"references needs the store that {field!r} refers to, not a {type(store).__name__}."
        )
    to = store.key if to is None else to
    require_fields("references", [field, to])
    return _References(field, store, to)


class _Notes:
    """One check's notes of which documents hold the values that its target refers to."""

    def __init__(self, store: Store, check_id: str) -> None:
        self._store = store
        self._check_id = check_id
        self._common = {"format": FORMAT, "check": check_id}

    def are_complete(self) -> bool:
        found = self._store.fetch([self._check_id])
        return any(checked(entry, self._store.name, FORMAT) for entry, _ in found)

    def start_afresh(self) -> None:
        self._store.delete([self._check_id])
        self._store.remove_docs({"check": self._check_id})
        self._store.prepare(["holder"])

    def declare_complete(self) -> None:
        self._store.update({"_id": self._check_id, **self._common})

    def add(self, held: list[tuple[Any, Any]]) -> set[str]:
        """Note each `_id` with a value that its document has. Return the notes' own `_id`s."""
        notes = {}
        for holder, value in held:
            note_id = _note_text([self._check_id, holder, value])
            fields = {"holder": _holder_text([self._check_id, holder]), "value": value}
            notes[note_id] = {"_id": note_id, **self._common, **fields}
        self._store.put([self._store.encode(note) for note in notes.values()])
        return set(notes)

    def about(self, holders: list[Any]) -> Iterator[Document]:
        for texts in key_lists([_holder_text([self._check_id, holder]) for holder in holders]):
            yield from self._store.query(among("holder", texts))

    def remove(self, note_ids: list[str]) -> None:
        self._store.delete(note_ids)


class _References(ReadyCheck):
    def __init__(self, field: str, store: Source, to: str) -> None:
        super().__init__(f"references({field})", [to])
        self._field = field
        self._given_store = store
        self._to = to

    @property
    def _other(self) -> Store:
        return as_store(self._given_store)

    @property
    def id(self) -> str:
        return marks.content_digest({"check": super().id, "store": self._other.identity})

    @property
    def other_stores(self) -> list[Store]:
        return [self._other]

    def with_stores(self, replaced: Callable[[Any], Any]) -> ReadyCheck:
        return _References(self._field, replaced(self._given_store), self._to)

    def examine(self, target: Store, history: CheckHistory) -> None:
        self._other.connect_without_creating()
        if not (history.follows(target) and history.follows(self._other)):
            self._require_found(live_documents(target, [self._field], None), target, None)
            return
        own_ids = history.changed_ids(target)
        other_ids = history.changed_ids(self._other)
        with closing(target.sibling(NOTES_SUFFIX, "_id")) as store:
            notes = _Notes(store, self.id)
            doubtful = list(notes.about(other_ids or []))
            if own_ids is None or other_ids is None or not notes.are_complete():
                history.index(target, [self._field])
                notes.start_afresh()
                self._require_found(live_documents(target, [self._field], None), target, notes)
                notes.declare_complete()
            else:
                self._examine_changes(target, own_ids, doubtful, notes)

    def _examine_changes(
        self, target: Store, own_ids: list[Any], doubtful: list[Document], notes: _Notes
    ) -> None:
        """Check the changed documents, and those that refer to a value which may have gone."""
        values = distinct(note["value"] for note in doubtful)
        held = self._holders(values)
        renewed = notes.add(held)
        found = distinct(value for _, value in held)
        lost = [value for comparable, value in values.items() if comparable not in found]
        suspects = {
            order_key(document["_id"]): document
            for documents in (
                live_documents(target, [self._field], own_ids),
                live_documents_with(target, self._field, lost),
            )
            for document in documents
        }
        self._require_found(suspects.values(), target, notes)
        notes.remove([note["_id"] for note in doubtful if note["_id"] not in renewed])

    def _require_found(
        self, documents: Iterable[Document], target: Store, notes: _Notes | None
    ) -> None:
        problem = f"a value in {self._field} that {self._other.name} lacks as its {self._to}"
        fail_for(keys_of(self._dangling(documents, notes), target), target, problem)

    def _dangling(self, documents: Iterable[Document], notes: _Notes | None) -> Iterator[Document]:
        """Yield the documents that have a value which the other store lacks."""
        for page in pages(documents):
            wanted = [distinct(values_at(document, self._field)) for document in page]
            held = self._holders({key: value for some in wanted for key, value in some.items()})
            if notes:
                notes.add(held)
            found = distinct(value for _, value in held)
            for document, values in zip(page, wanted, strict=True):
                if not values.keys() <= found.keys():
                    yield document

    def _holders(self, wanted: dict[Any, Any]) -> list[tuple[Any, Any]]:
        """Return each of the wanted values that the other store has, after a holder's `_id`."""
        held = {}
        for document in live_documents_with(self._other, self._to, list(wanted.values())):
            for comparable, value in distinct(values_at(document, self._to)).items():
                if comparable in wanted:
                    held[comparable] = (document.get("_id"), value)
        return list(held.values())
