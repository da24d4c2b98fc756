"""`OpenSearchSink`: a search index that a template keeps in step."""

from __future__ import annotations

import base64
import copy
import random
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, Self

import orjson
from opensearchpy import RequestError
from opensearchpy.helpers import ScanError, scan

from prefect_builders import limits
from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.adapters.endpoints import ServerEndpoint
from prefect_builders.stores.adapters.plain import as_json
from prefect_builders.stores.documents.encoding import Encoded, Refused
from prefect_builders.stores.documents.paths import get_path, set_path
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.generations import LIVE, generation_name
from prefect_builders.stores.opensearch.cluster import Cluster, Throttled, reason_in
from prefect_builders.stores.opensearch.generations import IndexGenerations
from prefect_builders.stores.seams import BaseSink, StateStore
from prefect_builders.stores.secrets import Secret

MAX_ID_BYTES = 512
FIRST_PAUSE_SECONDS = 0.05
MOST_PAUSES = 10
"""After this many pauses in a row, of about a minute in all, a 429 counts as an outage."""
# Requests would read some of these characters as a list of indexes, a wildcard or a date.
_INDEX = re.compile(r'[^-_+.\s\\/*?"<>|,#:][^\s\\/*?"<>|,#:]*')
_OF_THE_INDEX = ("index_closed_exception", "invalid_index_name_exception")


class OpenSearchSink(BaseSink, ServerEndpoint):
    """An OpenSearch index as the target of a template. A document's `_id` is its key, as text.

    Parameters
    ----------
    url
        Such as ``"https://user:password@host:9200"``, or an `EnvSecret` or `BlockSecret`.
    index
        The index, or an alias of one index.
    key
        The field that identifies a document.
    state
        The store in which the builder remembers what the index holds. Each sink needs its own.
    body
        The ``mappings`` and ``settings`` with which a missing index is created.
    client_options
        More arguments for ``opensearchpy.OpenSearch``, such as ``ca_certs``.
    """

    def __init__(
        self,
        url: Secret,
        index: str,
        *,
        key: str = "id",
        state: StateStore,
        body: Mapping[str, Any] | None = None,
        client_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not (isinstance(index, str) and _INDEX.fullmatch(index) and index == index.lower()):
            raise StoreConfigurationError(
                f"{index!r} is not the name of one index. Use small letters, digits and dashes."
            )
        self.url = url
        self.index = index
        self.key = key
        self.state = state
        self.body = dict(body or {})
        self.client_options = dict(client_options or {})
        self._cluster = Cluster(url, self.client_options, index)
        self._generation = LIVE

    @property
    def name(self) -> str:
        return generation_name(self.index, self._generation)

    @property
    def _server(self) -> Cluster:
        return self._cluster

    def generations(self) -> IndexGenerations:
        return IndexGenerations(self._cluster, self.index, self.body, self._on_generation)

    def _on_generation(self, number: int) -> Self:
        twin = copy.copy(self)
        twin._generation = number
        return twin

    def _exists(self) -> bool:
        with self._cluster.using() as client:
            return bool(client.indices.exists(index=self.name))

    # Writing

    def begin_writing(self) -> None:
        if self._exists():
            return
        with self._cluster.using() as client:
            try:
                client.indices.create(index=self.name, body=self.body)
            except RequestError as error:
                if error.error != "resource_already_exists_exception":  # Another run was first.
                    raise

    def end_writing(self) -> None:
        with self._cluster.using() as client:
            client.indices.refresh(index=self.name)

    def put(self, rows: Sequence[Encoded]) -> None:
        actions = {}
        refused = {}
        for position, row in enumerate(rows):
            if document_id := _id_for(row.key):
                actions[position] = _line({"index": {"_id": document_id}}) + _line(_source(row))
            else:
                refused[position] = f"its key is empty or has more than {MAX_ID_BYTES} bytes"
        if refused := refused | self._send(actions):
            raise Refused(refused)

    def delete(self, keys: Sequence[Any]) -> None:
        ids = filter(None, map(_id_for, keys))
        actions = [_line({"delete": {"_id": document_id}}) for document_id in ids]
        for reason in self._send(dict(enumerate(actions))).values():
            raise StoreConfigurationError(f"{self.index} refuses a deletion: {reason}")

    def _send(self, actions: dict[int, bytes]) -> dict[int, str]:
        """Carry out the actions, with pauses after a 429, and say why some were refused."""
        waiting = dict(actions)
        refused: dict[int, str] = {}
        pauses = 0
        while waiting:
            before = len(waiting)
            try:
                self._bulk(waiting, refused)
            except Throttled:
                pauses = 0 if len(waiting) < before else pauses + 1
                if pauses > MOST_PAUSES:
                    raise
                time.sleep(FIRST_PAUSE_SECONDS * 2**pauses * random.uniform(0.25, 1))
        return refused

    def _bulk(self, waiting: dict[int, bytes], refused: dict[int, str]) -> None:
        """Make one request. Take each action that is done or refused out of `waiting`."""
        with self._cluster.using() as client:
            reply = client.bulk(body=b"".join(waiting.values()), index=self.name)
        trouble = None
        for position, item in zip(list(waiting), reply["items"], strict=True):
            [result] = item.values()
            if cause := result.get("error"):
                is_bad_row = result["status"] == HTTPStatus.BAD_REQUEST
                if not is_bad_row or cause.get("type") in _OF_THE_INDEX:
                    trouble = self._cluster.error_for(result["status"], cause)
                    continue
                refused[position] = reason_in(cause)
            del waiting[position]
        if trouble:
            raise trouble

    # Reading

    def count_rows(self) -> int:
        if not self._exists():
            return 0
        with self._cluster.using() as client:
            return int(client.count(index=self.name)["count"])

    def read_rows(self) -> Iterator[Document]:
        if not self._exists():
            return
        try:
            with self._cluster.using() as client:
                for hit in scan(client, index=self.name, size=limits.FETCH_BATCH):
                    yield self._as_row(hit["_id"], hit.get("_source"))
        except ScanError as error:
            raise StoreUnavailable(f"some shards of {self.index} do not answer: {error}") from None

    def as_read(self, rows: Sequence[Encoded]) -> list[Document]:
        return [self._as_row(_id_for(row.key), orjson.loads(_line(_source(row)))) for row in rows]

    def _as_row(self, document_id: str, source: Document | None) -> Document:
        """Return a document with its `_id` as its key, since that is what `delete` goes by."""
        if source is None:
            raise StoreConfigurationError(f"{self.index} keeps no _source, so it cannot be read.")
        if _id_for(get_path(source, self.key)) != document_id:
            source[f"_source.{self.key}"] = get_path(source, self.key)
        set_path(source, self.key, document_id)
        return source


def _source(row: Encoded) -> Document:
    document = row.document
    document.pop("_id", None)  # The index has it beside the document, and refuses it inside.
    return document


def _line(value: Any) -> bytes:
    return as_json(value, lambda data: base64.b64encode(data).decode()) + b"\n"


def _id_for(key: Any) -> str:
    """Return the `_id` for a key, or empty text if the index could not take it."""
    if isinstance(key, float) and key.is_integer():
        key = int(key)  # To the state, 1.0 and 1 are the same key.
    spelled = _line(key).rstrip()
    text = orjson.loads(spelled) if spelled.startswith(b'"') else spelled.decode()
    return text if len(text.encode()) <= MAX_ID_BYTES else ""
