"""Documents as BSON and as Extended JSON, and the limits that MongoDB puts on them."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import bson
from bson import json_util
from bson.binary import UUID_SUBTYPE, UuidRepresentation

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.documents.conversion import (
    CODEC,
    ENCODING_ERRORS,
    MAX_DEPTH,
    Codec,
    Fallback,
    storable,
)
from prefect_builders.stores.documents.paths import opened
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document

MAX_BYTES = 16 * 2**20
ID_BYTES = 17  # What the database adds to a document that has no `_id`.
# The bytes by which BSON says an element's type.
_DOCUMENT = 3
_ARRAY = 4
_REGEX = 11
_BYTES_PER_LEVEL = 7  # The least that one more level of nesting adds to a document.
RELAXED = json_util.RELAXED_JSON_OPTIONS.with_options(
    tz_aware=False,
    tzinfo=None,
    uuid_representation=CODEC.uuid_representation,
    datetime_conversion=CODEC.datetime_conversion,
)
# Under any other representation, bson reads binary subtype 3 as a UUID, and so as subtype 4.
READING = RELAXED.with_options(uuid_representation=UuidRepresentation.UNSPECIFIED)


class Encoded(NamedTuple):
    """A document ready to be written: its key, and its BSON."""

    key: Any
    data: bytes

    @property
    def document(self) -> Document:
        """The document as a new dict. Its dates are in UTC, without a zone."""
        return from_bson(self.data)


as_encoded: Callable[[tuple[Any, bytes]], Encoded] = partial(tuple.__new__, Encoded)
"""Make an `Encoded` from a pair. This is twice as quick as the class's own constructor."""


class Page(NamedTuple):
    """Documents as they were read, and the BSON of each."""

    documents: list[Document]
    encoded: list[bytes]

    def where(self, wanted: Iterable[bool]) -> "Page":
        """Return the documents for which `wanted` has True, as a page."""
        chosen = list(wanted)
        return Page(list(compress(self.documents, chosen)), list(compress(self.encoded, chosen)))


def in_pages(found: Iterable[tuple[Document, bytes]]) -> Iterator[Page]:
    """Gather documents, each with its BSON, into pages of a bounded size."""
    page = Page([], [])
    size = 0
    for document, data in found:
        page.documents.append(document)
        page.encoded.append(data)
        size += len(data)
        if size >= limits.DECODED_PAGE_BYTES:
            yield page
            page = Page([], [])
            size = 0
    if size:
        yield page


def decoded_pages(encoded: Iterable[bytes], codec: Codec = CODEC) -> Iterator[Page]:
    """Decode a stream of documents a page at a time, which is quicker than one by one."""
    waiting = []
    size = 0
    for data in encoded:
        waiting.append(data)
        size += len(data)
        if size >= limits.DECODED_PAGE_BYTES:
            yield Page(from_bsons(waiting, codec), waiting)
            waiting = []
            size = 0
    if waiting:
        yield Page(from_bsons(waiting, codec), waiting)


class Duplicate(str):
    """The reason for refusing a document, when another has its values for a unique index."""

    fields: list[str]

    @classmethod
    def of(cls, fields: list[str], reason: str) -> "Duplicate":
        duplicate = cls(reason)
        duplicate.fields = fields
        return duplicate


class Refused(InvalidDocument):
    """The database refused some documents and wrote the others.

    Attributes
    ----------
    reasons
        Why each was refused, by its position among the documents given.
    """

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        first = min(self.reasons)
        return (
            f"the database refused {len(self.reasons)} of the documents and wrote the others; "
            f"document {first + 1}: {self.reasons[first]}"
        )


class Unreadable(InvalidDocument):
    """Some documents could not be decoded. `fetch` raises it after giving all the others.

    Attributes
    ----------
    documents
        Each of them with the reason. Its bad bytes are replaced, so use it only for its key.
    """

    def __init__(self, documents: list[tuple[Document, str]]) -> None:
        super().__init__(documents)
        self.documents = documents

    def __str__(self) -> str:
        return self.documents[0][1]


def to_bson(doc: Any, fallback: Fallback | None = None, codec: Codec = CODEC) -> bytes:
    """Encode a document, converting its values only if BSON has no type for one of them."""
    try:
        return bson.encode(doc, False, codec)
    except ENCODING_ERRORS:
        pass
    converted = storable(doc, fallback, codec=codec)
    if not isinstance(converted, dict):
        raise InvalidDocument(f"a document must be a dict, not {type(doc).__name__}")
    return bson.encode(converted, codec_options=codec)


def from_bson(data: bytes, codec: Codec = CODEC) -> Document:
    """Decode a document. By default, dates come back as naive UTC."""
    return bson.decode(data, codec)


def from_bsons(encoded: Iterable[bytes], codec: Codec = CODEC) -> list[Document]:
    """Decode several documents in one call."""
    return bson.decode_all(b"".join(encoded), codec)


def check_limits(data: bytes, max_bytes: int | None = MAX_BYTES) -> None:
    """Raise `InvalidDocument` if this document is too large, or MongoDB would refuse its shape."""
    # `_id` is always encoded first, after four bytes of length and one of type.
    has_id = data[5:9] == b"_id\0"
    if max_bytes and len(data) > max_bytes - (0 if has_id else ID_BYTES):
        raise InvalidDocument(
            f"it takes {len(data):,} bytes, and the store's limit is {max_bytes / 2**20:g} MB"
        )
    if has_id and data[4] in (_DOCUMENT, _ARRAY, _REGEX):
        _check_id(from_bson(data)["_id"])
    # Walking a document is slow, and only one with enough bytes of these two types can be too deep.
    is_long = len(data) > _BYTES_PER_LEVEL * MAX_DEPTH
    if is_long and data.count(_DOCUMENT) + data.count(_ARRAY) >= MAX_DEPTH and _too_deep(data):
        raise InvalidDocument(f"it is nested more than {MAX_DEPTH} levels deep")


def _check_id(value: Any) -> None:
    if isinstance(value, list | bson.Regex | re.Pattern):
        raise InvalidDocument("its _id is a list or a regular expression, which MongoDB refuses")
    if isinstance(value, dict) and any(name.startswith("$") for name in value):
        raise InvalidDocument("its _id has a field that starts with $, which MongoDB refuses")


def _too_deep(data: bytes) -> bool:
    try:
        level: list[Any] = [from_bson(data)]
    except ENCODING_ERRORS:  # Too deep even for the decoder.
        return True
    for _ in range(MAX_DEPTH):
        members: list[Any] = []
        for parent in level:
            members += parent.values() if type(parent) is dict else parent
        level = [member for member in members if type(member) in (dict, list)]
        if not level:
            return False
    return True


def from_json_pairs(pairs: list[tuple[str, Any]]) -> Any:
    """Return the value that a JSON object stands for in Extended JSON."""
    doc = dict(pairs)
    if len(doc) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} appears twice in one object")
    # `$regex` is a query operator, and bson would drop the operators beside it.
    first_name = next(iter(doc), "")
    if not first_name.startswith("$") or "$regex" in doc:
        return doc
    if len(doc) == 1 and isinstance(doc.get("$date"), str):
        return to_datetime(doc)
    if type(doc.get("$date")) is int and doc["$date"] >= 2**63:
        doc["$date"] -= 2**64  # mongoexport 2.4 wrote the times before 1970 without a sign.
    try:
        value = json_util.object_hook(doc, READING)
        return value.as_uuid() if getattr(value, "subtype", None) == UUID_SUBTYPE else value
    except (*ENCODING_ERRORS, ArithmeticError, LookupError, AttributeError):
        raise ValueError(f"{str(doc)[:80]} is not valid Extended JSON") from None


def parse_json(text: str) -> Any:
    """Read Extended JSON, relaxed or canonical. Raises `ValueError` when it is broken."""
    try:
        return json.loads(text, object_pairs_hook=from_json_pairs)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def to_json(value: Any) -> str:
    """Write relaxed Extended JSON on one line."""
    return json.dumps(jsonable(storable(value)), ensure_ascii=False)


def jsonable(value: Any, keep_longs: bool = False) -> Any:
    """Return a BSON value as plain JSON values. `keep_longs` marks small 64-bit integers."""
    kind = type(value)
    if kind in (str, int, bool) or value is None or (kind is float and math.isfinite(value)):
        return value
    if kind is dict or kind is bson.DBRef:
        return {name: jsonable(item, keep_longs) for name, item in opened(value).items()}
    if kind is list:
        return [jsonable(item, keep_longs) for item in value]
    if kind is bson.Int64:
        if keep_longs and abs(value) < 2**31:  # A plain number would come back with 32 bits.
            return {"$numberLong": str(int(value))}
        return int(value)
    return json.loads(json_util.dumps(value, json_options=RELAXED))
