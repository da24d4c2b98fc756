"""A `BaseSink` and its state, behind the interface of a `Store`.

A store writes a result and its mark in one step. A sink and its state cannot, so a write has three:

1. The state records the intent: the document, with a mark that matches no source.
2. The sink puts or deletes.
3. The state gets the true mark, or loses the document, unless another writer has come in between.

After a crash, a key with an open intent may hold either value in the sink. Its mark makes it stale
or an orphan, so the next run writes or deletes it again, without knowing about intents.

The state has these stores beside it, in addition to those of any target:

    _marks   each result with its mark. In an open intent, `_build.intent` names the write.
    _sink    one document, `{"entry": "sink", "format": 1, "identity": ...}`
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.pages import pages
from prefect_builders.stores.base import Store
from prefect_builders.stores.bson_store import BSONStore, Row
from prefect_builders.stores.documents.arguments import Criteria, Order, Properties, key_lists
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import Encoded, Page, Refused, from_bson, to_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, among, both
from prefect_builders.stores.feed import Feed, NoFeed
from prefect_builders.stores.seams import BaseSink

FORMAT = 1
_MARK = "_build"
_INTENT = "_build.intent"
_BOOKKEEPING = ("_id", _MARK, "_bt", "_process_time")
_NO_REVISION = "#intent"


class SinkStore(BSONStore):
    """Sends writes to a sink, and answers every read from the state, which has a copy of each."""

    def __init__(self, sink: BaseSink, state: Store) -> None:
        self.wrapped = sink
        self._state = state
        self._marks = state.sibling("_marks", sink.key)
        super().__init__(sink.key, sink.last_updated_field, validator=sink.validator)

    @property
    def name(self) -> str:
        return self.wrapped.name

    @property
    def identity(self) -> str:
        return self.wrapped.identity

    @property
    def shared(self) -> bool:
        return self.wrapped.shared and self._state.shared

    @property
    def in_memory(self) -> bool:
        return self._state.in_memory

    @property
    def reads_a_copy(self) -> bool:
        return True

    @property
    def codec(self) -> Codec:
        return self._marks.codec

    def connect(self, force_reset: bool = False) -> None:
        self._state.connect(force_reset)
        self.wrapped.connect()

    def connect_without_creating(self) -> None:
        self._state.connect_without_creating()
        self.wrapped.connect()

    def close(self) -> None:
        self.wrapped.close()
        self._marks.close()
        self._state.close()

    # Reading, and the builder's records

    def count(self, criteria: Criteria = None) -> int:
        return self._marks.count(criteria)

    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        return self._marks.query(criteria, properties, sort, skip=skip, limit=limit)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        return self._marks.with_bson(criteria, paths)

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        return self._marks.columns(fields, criteria)

    def exists(self) -> bool:
        return self._marks.exists()

    def feed(self) -> Feed | NoFeed:
        return self._marks.feed()

    def sibling(self, suffix: str, key: str) -> Store:
        return self._state.sibling(suffix, key)

    def ensure_index(self, key: str, unique: bool = False) -> bool:
        return self._marks.ensure_index(key, unique)

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        with closing(self.sibling("_sink", "entry")) as record:
            if record.query_one() is None:
                record.update({"entry": "sink", "format": FORMAT, "identity": self.identity})
        self._marks.prepare(covering, unique=unique)

    def check_as_target(self) -> None:
        self._state.check_as_target()
        with closing(self.sibling("_sink", "entry")) as record:
            known = record.query_one()
        if known is None:
            return
        if known["format"] > FORMAT:
            raise StoreConfigurationError(
                f"{self._state.name} has format {known['format']}, but this release reads up to "
                f"format {FORMAT}. Upgrade prefect-builders."
            )
        if known["identity"] != self.identity:
            raise StoreConfigurationError(
                f"{self._state.name} is the state of {known['identity']}, so it does not say what "
                f"{self.identity} holds. Give each sink a state of its own."
            )

    # Writing

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        if list(fields) != [self.key]:
            raise StoreConfigurationError(
                f"{self.name} can only be written by its key {self.key!r}."
            )
        results: dict[int, Document] = {}
        failure_records = []
        for position, (_, data) in enumerate(rows):
            document = from_bson(data, self.codec)
            if get_path(document, f"{_MARK}.tag", "").endswith(":failed"):
                failure_records.append(document)
            else:
                results[position] = document
        self._save(failure_records)  # They stand only where there is no result, so no row either.
        return self._put_results(results) if results else {}

    def _put_results(self, results: dict[int, Document]) -> dict[int, str]:
        """Write the results. Return why the sink refused some, whose intents stay open."""
        token = self._open_intents(list(results.values()))
        refused = {}
        try:
            self.wrapped.put([self._row_for_sink(result) for result in results.values()])
        except Refused as error:
            positions = list(results)
            refused = {positions[index]: reason for index, reason in error.reasons.items()}

        overtaken = []
        for position, result in results.items():
            if position not in refused and not self._marks.replace_if(result, {_INTENT: token}):
                overtaken.append(result)
        # Nobody knows which of two writes reached the sink last, so the key stays stale.
        self._open_intents(overtaken)
        return refused

    def delete(self, keys: Sequence[Any]) -> None:
        for some in key_lists(keys):
            token = self._open_intents(self._stored(some))
            self.wrapped.delete(some)
            self._marks.remove_docs(both(among(self.key, some), {_INTENT: token}))
            self._open_intents(self._stored(some))  # Another writer has come in between.

    def remove_docs(self, criteria: Document) -> None:
        found = self._marks.scan(self.key, [self.key], criteria)
        for keys in pages(get_path(document, self.key) for document in found):
            self.delete(keys)

    def _stored(self, keys: Sequence[Any]) -> list[Document]:
        return [document for document, _ in self._marks.fetch(keys)]

    def _save(self, documents: Sequence[Document]) -> None:
        self._marks.put([self._marks.encode(document) for document in documents])

    def _open_intents(self, documents: Sequence[Document]) -> str:
        """Record that the sink may or may not hold these documents. Return the intents' token."""
        token = secrets.token_hex(8)
        self._save([_as_intent(document, token) for document in documents])
        return token

    def _row_for_sink(self, result: Document) -> Encoded:
        """Return the result with only its key and the user's fields."""
        key_field = self.key.partition(".")[0]
        hidden = set(_BOOKKEEPING) - {key_field}
        if "_bt" in result and result.get("state") == "successful":
            hidden.add("state")  # Any other value is the function's own.
        fields = {name: value for name, value in result.items() if name not in hidden}
        stored = self.as_stored(fields)
        return Encoded(get_path(stored, self.key), to_bson(stored))


def _as_intent(document: Document, token: str) -> Document:
    """Return the document with a mark that no plan, and no retry of a chunk, takes for done."""
    mark = document.get(_MARK, {}) | {"intent": token, "rev": _NO_REVISION, "read": _NO_REVISION}
    if "tag" in mark:
        *builder, _run, _attempt, state = mark["tag"].split(":")
        mark["tag"] = ":".join([*builder, "intent", "intent", state])
    return document | {_MARK: mark}
