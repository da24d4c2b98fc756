"""Keeping a sink equal to the copies of its rows that its state holds.

Every write has the same steps: open an intent, write the sink, write the copies, close the intent.
So the copies are only ever rows that the sink has taken. Whatever goes wrong in between, the remedy
is the same too: send the sink the copies of the intent's keys, and delete the keys that have none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreConfigurationError, StoreUnavailable
from prefect_builders.pages import pages
from prefect_builders.stores.adapters import intents
from prefect_builders.stores.base import Store
from prefect_builders.stores.documents.arguments import key_lists
from prefect_builders.stores.documents.encoding import (
    Encoded,
    Page,
    Refused,
    decoded_pages,
    to_bson,
)
from prefect_builders.stores.documents.paths import column, get_path
from prefect_builders.stores.documents.values import Document, equality_key, equality_keys
from prefect_builders.stores.seams import BaseSink

MOST_PASSES = 5
MEMBERS = "_members"
"""The field in which the copy of a group's result has the keys of its members."""
_MARK = "_build"
_BOOKKEEPING = ("_id", _MARK, "_bt", "_process_time", MEMBERS)

Refusals = dict[int, str]
"""Why each of some rows was refused, by its position."""


class Mirror:
    """Writes to a sink and to its state.

    Attributes
    ----------
    copies : Store
        Each result that the sink has taken, with its mark.
    intents : Intents
        The writes that are under way, or were cut short.
    """

    def __init__(self, sink: BaseSink, state: Store) -> None:
        self.sink = sink
        self.copies = state.sibling("_marks", sink.key)
        self.intents = intents.Intents(state)
        key_field, _, _ = sink.key.partition(".")
        self._hidden = [name for name in _BOOKKEEPING if name != key_field]

    def close(self) -> None:
        self.copies.close()
        self.intents.store.close()

    # A run's writes

    def put(self, results: Sequence[Encoded], new: bool) -> Refusals:
        """Write results, and say why some were refused. `new` says that they probably have no copy.

        Failure records are dropped, since the failure log has all that they say.
        """
        found = decoded_pages((result.data for result in results), self.copies.codec)
        documents = chain.from_iterable(page.documents for page in found)
        rows = {
            position: self._as_row(result.key, document)
            for position, (result, document) in enumerate(zip(results, documents, strict=True))
            if not _is_failure_record(document)
        }

        refused: Refusals = {}
        keys = [row.key for row in rows.values()]
        position_of = dict(zip(equality_keys(keys), rows, strict=True))
        for some in key_lists(keys):
            positions = [position_of[key] for key in equality_keys(some)]
            with self.intents.writing(some):
                refused |= self._send({position: rows[position] for position in positions})
                taken = [results[position] for position in positions if position not in refused]
                self._save_copies(taken, new)
        return refused

    def _send(self, rows: dict[int, Encoded]) -> Refusals:
        """Put rows into the sink. If it refuses them as a whole, halve them to find the cause."""
        positions = list(rows)
        try:
            self.sink.put(list(rows.values()))
        except Refused as error:
            return {positions[number]: reason for number, reason in error.reasons.items()}
        except InvalidDocument as error:
            if len(rows) == 1:
                return {positions[0]: _reason_of(error)}
        else:
            return {}
        middle = len(positions) // 2
        refused = self._send({position: rows[position] for position in positions[:middle]})
        return refused | self._send({position: rows[position] for position in positions[middle:]})

    def _save_copies(self, results: list[Encoded], new: bool) -> None:
        try:
            self.copies.put(results, new=new)
        except Refused as error:  # Its positions are not those of the caller's rows.
            message = f"{self.copies.name} cannot keep a copy of each row of {self.sink.name}"
            raise StoreConfigurationError(f"{message}: {error}") from None

    def delete(self, keys: Sequence[Any]) -> None:
        """Delete these keys from the sink and from the state."""
        for some in key_lists(keys):
            with self.intents.writing(some):
                self.sink.delete(some)
                self.copies.delete(some)

    # Mending

    def settle_intents(self) -> None:
        """Send the keys of all unmended intents again, and close those whose writers have ended.

        A writer that may be alive keeps its intent, because its write may be yet to arrive. If it
        is alive, its own run comes here later.
        """
        dealt_with: set[str] = set()
        for _ in range(MOST_PASSES):
            self.intents.end_abandoned()
            found = self.intents.unmended()
            ended = [intent for intent in found if intent["ended"]]
            # After the first pass, only a write that has overlapped it calls for another.
            waiting = ended if dealt_with else found
            if all(intent[intents.KEY] in dealt_with for intent in waiting):
                return
            for keys in key_lists(_keys_of(found)):
                dealt_with.add(self._resend(keys))
            self.intents.note_mended(ended)
        raise StoreUnavailable(f"other runs keep writing the same rows of {self.sink.name}.")

    def undo_late_writes(self) -> None:
        """Send the keys of the lingering intents again, in case an old request has arrived."""
        found = self.intents.lingering()
        if not found:
            return
        # This is decided first, so that the last sending comes after the latest arrival.
        finished = [intent for intent in found if intents.has_lingered_enough(intent)]
        self.resend(_keys_of(found))
        self.intents.forget(finished)

    def finish_writes(self) -> None:
        """Leave the sink as a clean build would, and make that visible to its readers."""
        self.settle_intents()
        self.sink.end_writing()
        self.sink.drop_unused_fields(self._is_used)

    def _is_used(self, path: str) -> bool:
        return self.copies.query_one({path: {"$exists": True}}, [self.copies.key]) is not None

    def resend(self, keys: Iterable[Any]) -> None:
        """Send the sink the copy of each key, or delete the key if it has no copy."""
        for page in pages(keys):
            for some in key_lists(page):
                self._resend(some)

    def _resend(self, keys: list[Any]) -> str:
        """Resend keys that fit one intent, and return that intent's token."""
        with self.intents.writing(keys) as token:
            found = self.copies.fetch(keys, None, [self.copies.key])
            copied = {equality_key(get_path(copy, self.copies.key)) for copy, _ in found}
            # Deletions come first, since they may free a unique value that another row needs.
            if gone := [key for key in keys if equality_key(key) not in copied]:
                self.sink.delete(gone)
            for rows in in_batches(self._rows_in(self.copies.fetch_pages(keys))):
                if refused := self._send(dict(enumerate(rows))):
                    first = min(refused)
                    raise StoreConfigurationError(
                        f"{self.sink.name} now refuses the row {rows[first].key!r}, which it had "
                        f"taken before: {refused[first]}. Make it accept the row, or change the "
                        "builder so that the row is built again."
                    )
        return token

    # The copies as rows

    def all_rows(self) -> Iterator[Encoded]:
        """Yield every row that the sink should hold."""
        return self._rows_in(self.copies.with_bson({}, None))

    def _rows_in(self, found: Iterable[Page]) -> Iterator[Encoded]:
        for page in found:
            keys = column(page.documents, self.copies.key)
            yield from map(self._as_row, keys, page.documents)

    def _as_row(self, key: Any, result: Document) -> Encoded:
        """Return a result with only its key and the user's fields. `result` is altered."""
        for name in self._hidden:
            result.pop(name, None)
        return Encoded(key, to_bson(self.copies.as_stored(result)))


def in_batches(rows: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    """Yield lists of rows that are small enough to be sent together."""
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row.data)
        if size >= limits.BATCH_BYTES or len(batch) >= limits.KEYS_PER_PAGE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _is_failure_record(document: Document) -> bool:
    tag: str = document.get(_MARK, {}).get("tag", "")
    return tag.endswith(":failed")


def _keys_of(found: list[Document]) -> list[Any]:
    """Return the keys that these intents name, each once."""
    distinct = {equality_key(key): key for intent in found for key in intent["keys"]}
    return list(distinct.values())


def _reason_of(error: InvalidDocument) -> str:
    """Return the error's message. One that is a `Duplicate` keeps that type."""
    match error.args:
        case [str() as reason]:
            return reason
    return str(error)
