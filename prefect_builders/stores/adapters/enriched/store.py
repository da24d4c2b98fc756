"""An enricher's fields and its records, behind the interface of a `Store`.

The records of each enricher lie beside the collection, as `<collection>._enrich_<id>.<suffix>`.
They are those of any target, and `_marks`, which has the key and the mark of each item.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.pages import pages
from prefect_builders.stores.adapters.enriched.claims import Claim, find_claim, save_claim
from prefect_builders.stores.adapters.enriched.fields import SEEN, EnrichedFields
from prefect_builders.stores.adapters.enriched.writer import (
    MARK,
    FieldWriter,
    documents_with_outputs,
)
from prefect_builders.stores.adapters.marks_apart import MarksApart
from prefect_builders.stores.base import Store
from prefect_builders.stores.bson_store import Row
from prefect_builders.stores.documents.codec_options import check_round_trip
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import Encoded, Refused, from_bsons
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.finder import KeyFinder
from prefect_builders.stores.keep_open import is_kept_open


class EnrichedStore(MarksApart):
    """The fields `writes` of the documents in `collection`.

    Attributes
    ----------
    reads : list of str
        The paths that the function is given.
    depends_on : set of str
        The top-level fields that decide the results: those of `reads`, and those of queries.
    """

    def __init__(
        self,
        collection: Store,
        reads: Sequence[str],
        writes: Sequence[str],
        depends_on: frozenset[str],
    ) -> None:
        self.collection = collection
        self.reads = list(reads)
        self.writes = sorted(writes)
        self.depends_on = depends_on
        self._claim: Claim | None = None
        self._finder: KeyFinder | None = None
        super().__init__(collection.key, collection.last_updated_field)

    @property
    def name(self) -> str:
        return f"{self.collection.name} ({', '.join(self.writes)})"

    @property
    def identity(self) -> str:
        return f"{self.collection.identity}/{','.join(self.writes)}"

    @property
    def shared(self) -> bool:
        return self.collection.shared

    @property
    def in_memory(self) -> bool:
        return self.collection.in_memory

    @property
    def networked(self) -> bool:
        return self.collection.networked

    @property
    def has_local_server(self) -> bool:
        return self.collection.has_local_server

    @property
    def decrypts(self) -> bool:
        return self.collection.decrypts

    @property
    def codec(self) -> Codec:
        return self.collection.codec

    def connect(self, force_reset: bool = False) -> None:
        self.collection.connect(force_reset)

    def connect_without_creating(self) -> None:
        self.collection.connect_without_creating()

    def close(self) -> None:
        self._finder = None
        if not is_kept_open(self):
            self._claim = None
        self.collection.close()

    def generations(self) -> NoReturn:
        raise ConfigurationError(
            f"{self.name} cannot be part of a release: the application writes the same documents, "
            "so there is no copy to swap in. Leave the enricher out with --select, or run without "
            "staging. `plan --diff` shows what it would change."
        )

    def deferred(self) -> AbstractContextManager[None]:
        return self.collection.deferred()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_finder": None}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EnrichedStore):
            return False
        reads_alike = (self.reads, self.depends_on) == (other.reads, other.depends_on)
        return reads_alike and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    # The enricher's records

    @property
    def claim(self) -> Claim:
        """The enricher's place among those of the collection, as the present run found it."""
        if self._claim is None:
            self._claim = find_claim(self.collection, self.writes)
        return self._claim

    @property
    def _marks(self) -> Store:
        return self.sibling("_marks", self.key)

    def sibling(self, suffix: str, key: str) -> Store:
        return self.collection.sibling(f"_enrich_{self.claim.id}.{suffix}", key)

    def check_as_target(self) -> None:
        check_round_trip(self.codec, self.collection.name)
        self._finder = None  # Every run asks this before its first write.

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        save_claim(self.collection, self.claim, self.writes)
        self._claim = Claim(self.claim.id, frozenset(self.writes), frozenset())
        self._marks.prepare(covering, unique=unique)

    def outputs_by_key(self, keys: Sequence[Any]) -> dict[Any, Document]:
        """Return the outputs that these keys' documents have now, by each key's `order_key`."""
        fields = self._fields()
        return {
            order_key(get_path(document, self.key)): fields.outputs_of(document)
            for document in documents_with_outputs(self._key_finder(), keys, fields)
        }

    # Writing

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        if refused := self._write([row.data for row in rows], new):
            raise Refused(refused)

    def _replace(self, fields: Sequence[str], rows: Sequence[Row]) -> dict[int, str]:
        self.prepare([])  # This write is not a run's, so the fields may not be claimed yet.
        return self._write([data for _, data in rows], new=False)

    def _write(self, encoded: list[bytes], new: bool) -> dict[int, str]:
        results: dict[int, Document] = {}
        bare_marks = []
        for position, document in enumerate(from_bsons(encoded, self.codec)):
            if MARK not in document:
                raise StoreConfigurationError(
                    f"{self.name} takes only the results of items that its enricher has read."
                )
            if _is_result(document):
                results[position] = document
            else:
                bare_marks.append(document)
        writer = self._writer()
        writer.save_marks(bare_marks)
        return writer.write(results, new)

    def delete(self, keys: Sequence[Any]) -> None:
        if keys:
            self._writer().remove(keys, self._key_finder())

    def remove_docs(self, criteria: Document) -> None:
        found = self._marks.scan(self.key, [self.key], criteria)
        for keys in pages(get_path(document, self.key) for document in found):
            self.delete([key for key in keys if key is not None])
        self._marks.remove_docs(criteria)  # Those that were stored under another key field.

    def _writer(self) -> FieldWriter:
        return FieldWriter(self.collection, self._marks, self._fields())

    def _fields(self) -> EnrichedFields:
        return EnrichedFields(self.collection, self.reads, self.writes)

    def _key_finder(self) -> KeyFinder:
        """Return the finder of the present run. A watch's round may not use an earlier one's."""
        if self._finder is None:
            self._finder = KeyFinder(self.collection)
        return self._finder


def whole_collection(store: Store) -> Store:
    """Return the collection that holds an enricher's fields, or any other store as it is."""
    return store.collection if isinstance(store, EnrichedStore) else store


def _is_result(document: Document) -> bool:
    """Return whether a row was just built. Any other is a failure record or a rewritten mark."""
    mark = document[MARK]
    return "_bt" in document and SEEN in mark and "error" not in mark
