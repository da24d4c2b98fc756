"""What the build engine asks of a store, with defaults that use only its public methods."""

from __future__ import annotations

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, Self

import bson

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents import validation
from prefect_builders.stores.documents.arguments import Criteria, key_lists, projectable
from prefect_builders.stores.documents.codec_options import recoded
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import (
    MAX_BYTES,
    Encoded,
    Page,
    Unreadable,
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
from prefect_builders.stores.feed import Feed, NoFeed

STORED_AS_IS = {int, str, bson.ObjectId}
_DOLLAR = ord("$")
_NO_KEYS = {list, bson.Regex, re.Pattern}


class BulkAccess(ABC):
    """Reading and writing many documents by key. A back end overrides what it can do faster."""

    key: str
    last_updated_field: str
    validator: Any
    max_document_bytes: int | None = MAX_BYTES
    """The largest document that the store takes, or None for any."""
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

    @property
    def shared(self) -> bool:
        """Whether another process on this machine sees the same data through a pickle."""
        return False

    @property
    def in_memory(self) -> bool:
        """Whether its documents are held by one process, so that no other sees its writes."""
        return False

    @property
    def networked(self) -> bool:
        """Whether a process on another machine does."""
        return False

    @property
    def has_local_server(self) -> bool:
        """Whether a server does its work on this machine, and so competes for its cores."""
        return False

    @property
    def decrypts(self) -> bool:
        """Whether it gives the values of fields that are encrypted in its database."""
        return False

    def first_encrypted(self, paths: Sequence[str]) -> str | None:
        """In a store that decrypts, the first of these fields that some document has encrypted."""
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
        """One of its documents as the default codec reads it, which is what digests are of."""
        stored: Document = recoded(document, self.codec, CODEC)
        return stored

    def exists(self) -> bool:
        """Whether the collection was ever created."""
        return True

    def scan(
        self, by: str, fields: Sequence[str], criteria: Criteria = None, *, few: bool = False
    ) -> Iterator[Document]:
        """`by` and `fields` of all matching documents, in `order_key` order of `by`.

        A field that a document lacks may come back as None. `few` says that `criteria` select a
        small part, so that a walk along an index on `by` would be the slow way to find it.
        """
        docs = self.query(criteria=criteria, properties=projectable([by, *fields]))
        return sort_on_disk(docs, key=lambda doc: order_key(get_path(doc, by)))

    def columns(
        self, fields: Sequence[str], criteria: Criteria = None
    ) -> Iterator[list[list[Any]]]:
        """What `scan` gives in order of the first field, in pages of one list for each field."""
        docs = self.scan(fields[0], fields, criteria)
        while page := list(islice(docs, limits.COLUMN_ROWS)):
            yield [column(page, field) for field in fields]

    def fetch(
        self,
        keys: Sequence[Any],
        criteria: Criteria = None,
        properties: Sequence[str] | None = None,
    ) -> Iterator[tuple[Document, bytes]]:
        """Each document whose key is exactly one of `keys`, with its BSON, in any order.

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
        """What `fetch` gives, a page at a time."""
        field = self.key
        paths = None if properties is None else projectable([field, *properties])
        unreadable: list[tuple[Document, str]] = []
        for some in key_lists(keys):
            wanted = set(equality_keys(some))
            try:
                for page in self.with_bson(both(criteria, among(field, some)), paths):
                    # A query also finds lists that hold a key, keys that are equal under a
                    # collation, and a missing field in place of null.
                    found = column(page.documents, field)
                    if None in found or not wanted.issuperset(equality_keys(found)):
                        found = [get_path(doc, field, MISSING) for doc in page.documents]
                        yield page.where(_is_among(key, wanted) for key in found)
                    else:
                        yield page
            except Unreadable as error:
                bad = error.documents
                unreadable += [row for row in bad if _is_among(get_path(row[0], field), wanted)]
        if unreadable:
            raise Unreadable(unreadable)

    def by_id(
        self, ids: Sequence[Any], criteria: Criteria = None, properties: Sequence[str] | None = None
    ) -> Iterator[Document]:
        """The documents with these `_id`s, which is how a feed names them, in any order."""
        paths = None if properties is None else projectable(["_id", *properties])
        for some in key_lists(ids):
            for page in self.with_bson(both(among("_id", some), criteria), paths):
                yield from page.documents

    def with_bson(self, criteria: Document, paths: list[str] | None) -> Iterator[Page]:
        """The matching documents, in any order."""
        docs = self.query(criteria=criteria, properties=paths)
        return in_pages((doc, to_bson(doc, repr, self.codec)) for doc in docs)

    def sweep(self, criteria: Document) -> Iterator[Page]:
        """Whole documents for a caller that never pauses, so that a server may send ahead."""
        return self.with_bson(criteria, None)

    def encoded(self) -> Iterator[bytes]:
        """The BSON of every document."""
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

    def encode(self, doc: Any) -> Encoded:
        """Check and encode a document for `put`. Raises `InvalidDocument` with the reason."""
        data = self._checked_bson(doc)
        key = self._stored_value(doc, data, self.key)
        if type(key) in _NO_KEYS:
            raise InvalidDocument(f"its key {self.key!r} is a list or a regular expression")
        if self.validator is not None:
            self._validate(data)
        return Encoded(key, data)

    def _encode(self, doc: Any, fields: Sequence[str], validate: bool) -> tuple[bytes, list[Any]]:
        """A document's BSON, and its values for `fields` as they will be stored."""
        data = self._checked_bson(doc)
        values = [self._stored_value(doc, data, field) for field in fields]
        if validate and self.validator is not None:
            self._validate(data)
        return data, values

    def _stored_value(self, doc: Any, data: bytes, field: str) -> Any:
        """A key field's value as it will be read back. Only a few types are sure to stay as is."""
        value = get_path(doc, field) if type(doc) is dict else None
        return value if type(value) in STORED_AS_IS else key_of(from_bson(data, self.codec), field)

    def _validate(self, data: bytes) -> None:
        store_fields = [self.key, self.last_updated_field]
        validation.validate(self.validator, from_bson(data, self.codec), store_fields)

    def _checked_bson(self, doc: Any) -> bytes:
        data = self._to_bson(doc)
        check_limits(data, self.max_document_bytes)
        if _DOLLAR in data:
            for name in doc if type(doc) is dict else from_bson(data):
                if type(name) is str and name[:1] == "$":
                    problem = f"its field {name!r} starts with $, which MongoDB refuses"
                    raise InvalidDocument(problem)
        return data

    def _to_bson(self, doc: Any) -> bytes:
        return to_bson(doc, None, self.codec)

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
            found = any(True for _ in self.fetch([row.key], condition))
            if allowed := found != (condition is None):
                self.put([row])
            return allowed

    def feed(self) -> Feed | NoFeed:
        """What tells which documents changed, or the reason why nothing does."""
        return NoFeed(f"a {type(self).__name__} keeps no record of its changes")

    def delete(self, keys: Sequence[Any]) -> None:
        """Remove the documents that have these keys."""
        for some in key_lists(keys):
            self.remove_docs(among(self.key, some))

    def prepare(self, covering: Sequence[str], *, unique: bool = True) -> None:
        """Try to index the key, if `unique`, and the fields that `scan` will be asked for."""
        for field in dict.fromkeys([self.key, *covering[:1]] if unique else covering[:1]):
            self.ensure_index(field)

    def prepare_as_source(self, fields: Sequence[str]) -> None:  # noqa: B027
        """Index each of these fields, but only if that cannot hinder another program's writes."""

    def lacks_index(self, fields: Sequence[str]) -> bool:
        """Whether the store is large, and can find documents by `_id` but not by these fields."""
        return False

    def index_advice(self, fields: Sequence[str]) -> str:
        """A sentence that says which index the store's owner should make for `fields`, if any."""
        return ""

    def may_hold(self, field: str) -> bool:
        """False when a quick look suggests that no document has `field`."""
        return True

    def deferred(self) -> AbstractContextManager[None]:
        """A block in which a store that rewrites a whole file may save it less often."""
        return nullcontext()


def key_of(doc: Document, field: str) -> Any:
    """A document's value for a key field, which it must have."""
    if (value := get_path(doc, field, MISSING)) is MISSING:
        names = ", ".join(list(doc)[:20]) or "none"
        raise InvalidDocument(
            f"it has no key field {field!r} (its fields: {names}). Set key= on the store."
        )
    return value


def _is_among(key: Any, wanted: set[Any]) -> bool:
    return key is not MISSING and equality_key(key) in wanted
