"""The members of `Store` that only the engine uses. They are not public, and may change."""

from __future__ import annotations

import re
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from typing import Any, Self

import bson
from xxhash import xxh3_64_hexdigest

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents import validation
from prefect_builders.stores.documents.arguments import Criteria, key_lists, projectable
from prefect_builders.stores.documents.codec_options import recoded
from prefect_builders.stores.documents.conversion import CODEC, Codec, Fallback
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import (
    MAX_BYTES,
    Encoded,
    Page,
    Unreadable,
    as_encoded,
    check_limits,
    from_bson,
    in_pages,
    to_bson,
)
from prefect_builders.stores.documents.paths import MISSING, column, get_path
from prefect_builders.stores.documents.values import (
    Document,
    among,
    both,
    equality_key,
    equality_keys,
    order_key,
)
from prefect_builders.stores.seams import BaseSink, Source, StateStore

STORED_AS_IS = {int, str, bson.ObjectId}
_DOLLAR = ord("$")
_NEVER_KEYS = {list, bson.Regex, re.Pattern}
_FIELDS_SHOWN = 20


class BulkAccess(Source, BaseSink, StateStore):
    """The engine's side of a `Store`: the three seams, and ways to move many documents at once.

    Each member has a default that needs only the four abstract methods, so a user's subclass of
    `Store` implements none of them. Our own back ends override the ones that they can do faster.
    """

    max_document_bytes: int | None = MAX_BYTES
    """The largest document that the store takes, or None for any."""
    _fallback: Fallback | None = None
    """The function that converts a value for which BSON has no type."""
    takes_bare_results = False
    """Whether a result gets no `state`, date or list of members unless its function gives one."""
    _token: str
    _lock: threading.RLock

    @abstractmethod
    def query(self, criteria: Criteria = None, properties: Any = None) -> Iterator[Document]: ...

    @abstractmethod
    def update(self, docs: Any) -> None: ...

    @abstractmethod
    def remove_docs(self, criteria: Document) -> None: ...

    @abstractmethod
    def ensure_index(self, key: str, unique: bool = False) -> bool: ...

    # Facts about the store

    @property
    def in_memory(self) -> bool:
        """Whether its documents are held by one process, so that no other sees its writes."""
        return False

    @property
    def has_local_server(self) -> bool:
        """Whether a server does its work on this machine, and so competes for its cores."""
        return False

    @property
    def declares_revisions(self) -> bool:
        """Whether each document's `_build.out` changes with every edit, as a `Source` promises."""
        return False

    @property
    def reads_a_copy(self) -> bool:
        """Whether reads show what was written, and not what the system behind it holds now."""
        return False

    @property
    def decrypts(self) -> bool:
        """Whether it gives the values of fields that are encrypted in its database."""
        return False

    def first_encrypted(self, paths: Sequence[str]) -> str | None:
        """Return the first of these fields that some document has encrypted, if this decrypts."""
        return None

    @property
    def identity(self) -> str:
        """Text that is equal for two stores when they name one collection. It has no password."""
        return f"{type(self).__name__}:{self._token}"

    @property
    def codec(self) -> Codec:
        """How its BSON and Python's values correspond. Encode and decode its documents with it."""
        return CODEC

    def as_stored(self, document: Document) -> Document:
        """Return a document as the default codec reads it. Digests are taken of that form."""
        stored: Document = recoded(document, self.codec, CODEC)
        return stored

    def stated_size(self) -> int | None:
        """Return the number of documents that the database has on record, without counting them.

        It is None if there is no such record, or if builders write here, and so may mark orphans.
        """
        return None

    def indexed_size(self) -> int | None:
        """Like `stated_size`, but count the entries of an index, which is exact after a crash."""
        return None

    # Reading

    def revisions(self) -> Iterator[tuple[Any, str]]:
        """Yield each document's key, with a digest of its BSON as the revision."""
        for page in self.with_bson({}, None):
            digests = map(xxh3_64_hexdigest, page.encoded)
            yield from zip(column(page.documents, self.key), digests, strict=True)

    def fetch_documents(self, keys: Sequence[Any]) -> Iterator[tuple[str, Document]]:
        """Yield the revision and the document for each of these keys that the store has."""
        for document, data in self.fetch(keys):
            yield xxh3_64_hexdigest(data), document

    def scan(
        self, by: str, fields: Sequence[str], criteria: Criteria = None, *, few: bool = False
    ) -> Iterator[Document]:
        """Yield `by` and `fields` of all matching documents, sorted by the `order_key` of `by`.

        A field that a document lacks may come back as None. `few` says that `criteria` select a
        small part, so that a walk along an index on `by` would be the slow way to find it.
        """
        docs = self.query(criteria=criteria, properties=projectable([by, *fields]))
        return sort_on_disk(docs, key=lambda doc: order_key(get_path(doc, by)))

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        """Yield pages sorted by the first field. A page has one list of values for each field."""
        docs = self.scan(fields[0], fields, criteria)
        while page := list(islice(docs, limits.COLUMN_ROWS)):
            yield [column(page, field) for field in fields]

    def fetch(
        self,
        keys: Sequence[Any],
        criteria: Criteria = None,
        properties: Sequence[str] | None = None,
    ) -> Iterator[tuple[Document, bytes]]:
        """Yield each document whose key is exactly one of `keys`, with its BSON, in any order.

        Raises `Unreadable`, after giving the others, if some cannot be decoded.
        """
        for page in self.fetch_pages(keys, criteria, properties):
            yield from zip(*page, strict=True)

    def fetch_pages(
        self,
        keys: Sequence[Any],
        criteria: Criteria = None,
        properties: Sequence[str] | None = None,
    ) -> Iterator[Page]:
        """Yield the same documents as `fetch`, a page at a time."""
        paths = None if properties is None else projectable([self.key, *properties])
        unreadable: list[tuple[Document, str]] = []
        for some in key_lists(keys):
            wanted = set(equality_keys(some))
            try:
                for page in self.with_bson(both(criteria, among(self.key, some)), paths):
                    yield self._with_exact_keys(page, wanted)
            except Unreadable as error:
                for document, reason in error.documents:
                    if _is_among(get_path(document, self.key), wanted):
                        unreadable.append((document, reason))
        if unreadable:
            raise Unreadable(unreadable)

    def fetch_encoded(self, keys: Sequence[Any]) -> dict[Any, bytes]:
        """Return the BSON of the documents that have these keys, by each key's `equality_key`.

        A document that cannot be decoded may be left out.
        """
        found: dict[Any, bytes] = {}
        with suppress(Unreadable):
            for page in self.fetch_pages(keys):
                comparable = equality_keys(column(page.documents, self.key))
                found.update(zip(comparable, page.encoded, strict=True))
        return found

    def _with_exact_keys(self, page: Page, wanted: set[Any]) -> Page:
        """Return the documents of the page whose key is exactly one of those wanted.

        A query also finds lists that hold a key, keys that are equal under a collation, and a
        missing field in place of null.
        """
        keys = column(page.documents, self.key)
        if None not in keys and wanted.issuperset(equality_keys(keys)):
            return page
        keys = [get_path(document, self.key, MISSING) for document in page.documents]
        return page.where(_is_among(key, wanted) for key in keys)

    def by_id(
        self, ids: Sequence[Any], criteria: Criteria = None, properties: Sequence[str] | None = None
    ) -> Iterator[Document]:
        """Yield the documents with these `_id`s, which is how a feed names them, in any order."""
        paths = None if properties is None else projectable(["_id", *properties])
        for some in key_lists(ids):
            for page in self.with_bson(both(among("_id", some), criteria), paths):
                yield from page.documents

    def encoded_by_id(self, ids: Sequence[Any]) -> Iterator[tuple[Any, bytes]]:
        """Yield the `_id` and the BSON of the documents that `by_id` gives."""
        for document in self.by_id(ids):
            yield document["_id"], to_bson(document, repr, self.codec)

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        """Yield pages of the matching documents with their BSON, in any order."""
        docs = self.query(criteria=criteria, properties=paths)
        return in_pages((doc, to_bson(doc, repr, self.codec)) for doc in docs)

    def sweep(self, criteria: Document) -> Iterator[Page]:
        """Yield whole documents to a caller that never pauses, so that a server may send ahead."""
        return self.with_bson(criteria, None)

    def encoded(self) -> Iterator[bytes]:
        """Yield the BSON of every document."""
        return (data for page in self.with_bson({}, None) for data in page.encoded)

    def encoded_by_key(
        self, criteria: Criteria, paths: list[str] | None
    ) -> Iterator[tuple[list[Any], list[bytes]]]:
        """Yield pages of keys in order, each with the BSON of its documents, which is not decoded.

        A store that would have to decode them anyway yields nothing.
        """
        return iter(())

    def present_moment(self) -> Any:
        """Return the present as a value for `as_of`, or None if the store keeps no history."""
        return None

    def as_of(self, moment: Any) -> Self:
        """Return a view of the store as it was then. Its reads fail once that history is gone."""
        return self

    # Writing

    def encode(self, doc: Any) -> Encoded:
        """Check and encode a document for `put`. Raises `InvalidDocument` with the reason."""
        return as_encoded(self.key_and_bson(doc))

    def key_and_bson(self, doc: Any) -> tuple[Any, bytes]:
        """Return the two parts of what `encode` gives, for a caller that will alter the bytes."""
        data = self._checked_bson(doc)
        key = self._stored_value(doc, data, self.key)
        if type(key) in _NEVER_KEYS:
            raise InvalidDocument(f"its key {self.key!r} is a list or a regular expression")
        if self.validator is not None:
            self._validate(data)
        return key, data

    def _encode(self, doc: Any, fields: Sequence[str], validate: bool) -> tuple[bytes, list[Any]]:
        """Return a document's BSON, and its values for `fields` as they will be stored."""
        data = self._checked_bson(doc)
        values = [self._stored_value(doc, data, field) for field in fields]
        if validate and self.validator is not None:
            self._validate(data)
        return data, values

    def _stored_value(self, doc: Any, data: bytes, field: str) -> Any:
        """Return a key field's value as it will be read back. Most types may change on the way."""
        value = get_path(doc, field) if type(doc) is dict else None
        if type(value) in STORED_AS_IS:
            return value
        return key_of(from_bson(data, self.codec), field)

    def _validate(self, data: bytes) -> None:
        store_fields = [self.key, self.last_updated_field]
        validation.validate(self.validator, from_bson(data, self.codec), store_fields)

    def _checked_bson(self, doc: Any) -> bytes:
        data = to_bson(doc, self._fallback, self.codec)
        check_limits(data, self.max_document_bytes)
        if _DOLLAR in data:  # Searching the bytes spares most documents the loop.
            names = doc if type(doc) is dict else from_bson(data)
            for name in names:
                if type(name) is str and name.startswith("$"):
                    problem = f"its field {name!r} starts with $, which MongoDB refuses"
                    raise InvalidDocument(problem)
        return data

    def put(self, rows: Sequence[Encoded], *, new: bool = False) -> None:
        """Replace or insert each row by its key. `new` says that the keys are probably absent.

        Raises `Refused`, after writing the others, if the database refuses some rows.
        """
        if rows:
            self.update([from_bson(row.data, self.codec) for row in rows])

    def replace_if(self, document: Document, condition: Document | None) -> bool:
        """Replace the document with this one's key if it matches `condition`, in one atomic step.

        With None for `condition`, insert it if there is no such document. Says whether it wrote.
        This default is atomic among the users of this object, which workers borrow.
        """
        row = self.encode(document)
        with self._lock:
            has_match = any(True for _ in self.fetch([row.key], condition))
            is_allowed = not has_match if condition is None else has_match
            if is_allowed:
                self.put([row])
            return is_allowed

    def delete(self, keys: Sequence[Any]) -> None:
        """Remove the documents that have these keys."""
        for some in key_lists(keys):
            self.remove_docs(among(self.key, some))

    # Indexes

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        """Try to index the key, if `unique`, and the fields that `scan` will be asked for."""
        fields = [self.key] if unique else []
        fields += covering[:1]
        for field in dict.fromkeys(fields):
            self.ensure_index(field)

    def ensure_readers_index(self, index: Sequence[tuple[str, int]]) -> str:
        """Make an index of fields with their directions, unless it exists. Return any refusal.

        This default indexes the first field, which is all that most stores can use.
        """
        first_field, _ = index[0]
        return "" if self.ensure_index(first_field) else "the store does not allow it"

    def prepare_as_source(self, fields: Sequence[str]) -> None:
        """Index each of these fields, but only if that cannot hinder another program's writes."""

    def lacks_index(self, fields: Sequence[str]) -> bool:
        """Say whether the store is large, and finds documents by `_id` but not by these fields."""
        return False

    def has_compound_index(self, fields: Sequence[str]) -> bool:
        """Say whether one index has all these fields, and serves each clause of a long `$or`."""
        return False

    def index_advice(self, fields: Sequence[str]) -> str:
        """Return a sentence on the index that the owner should make for `fields`, if any."""
        return ""

    def may_hold(self, field: str) -> bool:
        """Return False if a quick look suggests that no document has `field`."""
        return True

    def deferred(self) -> AbstractContextManager[None]:
        """Return a context in which a store that rewrites a whole file may save it less often."""
        return nullcontext()


def key_of(doc: Document, field: str) -> Any:
    """Return a document's value for a key field. Raise `InvalidDocument` if it has none."""
    if (value := get_path(doc, field, MISSING)) is MISSING:
        names = ", ".join(list(doc)[:_FIELDS_SHOWN]) or "none"
        raise InvalidDocument(
            f"it has no key field {field!r} (its fields: {names}). Set key= on the store."
        )
    return value


def _is_among(key: Any, wanted: set[Any]) -> bool:
    return key is not MISSING and equality_key(key) in wanted
