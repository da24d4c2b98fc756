"""Digests of documents that are already BSON, which spare a build encoding each one three times."""

from __future__ import annotations

import hashlib

from prefect_builders.incremental import marks
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, from_bson
from prefect_builders.stores.documents.values import Document

# An element of BSON is a byte for its type, its name with a zero byte, and its value.
_ID, _MARK, _SECONDS, _BUILT_AT = b"_id\0", b"\x03_build\0", b"\x01_process_time\0", b"\x09_bt\0"
_FIXED_SIZES = {0x01: 8, 0x07: 12, 0x09: 8, 0x10: 4, 0x12: 8}
_TEXT = 0x02
_UNSET = "?" * 16
_ENDING = _UNSET.encode() + bytes(3)  # A zero closes the text, the mark and the document.


def _mark_start(data: bytes) -> int:
    """Where the mark begins if it is the last element, and otherwise where the document ends."""
    at, end = data.rfind(_MARK), len(data) - 1
    value = at + len(_MARK)
    return (
        at if at > 0 and value + int.from_bytes(data[value : value + 4], "little") == end else end
    )


def _content_end(data: bytes, document: Document | None) -> int:
    """Where the fields of bookkeeping begin, or -1 if any of them may lie among the content."""
    end = _mark_start(data)
    passed = int(data[end] != 0)
    for element in (_SECONDS, _BUILT_AT):
        if data.endswith(element, 4, end - 8):
            end, passed = end - len(element) - 8, passed + 1
    if document is not None:
        return end if passed == len(document.keys() & marks.BOOKKEEPING) else -1
    content = data[:end]
    others = b"_bt\0" in content or b"_build\0" in content or b"_process_time\0" in content
    return -1 if others else end


def digest_of(data: bytes, document: Document | None = None) -> str:
    """The `content_digest` of the document. As a rule, what is no content lies at the two ends.

    It is quicker if given the `document` too.
    """
    plain = document is not None and document.keys().isdisjoint(marks.BOOKKEEPING)
    start, end = 4, len(data) - 1 if plain else _content_end(data, document)
    if end < 0:
        return marks.content_digest(from_bson(data))
    if data.startswith(_ID, 5):
        if data[4] == _TEXT:
            start = 13 + int.from_bytes(data[9:13], "little")
        elif size := _FIXED_SIZES.get(data[4]):
            start = 9 + size
        else:
            return marks.content_digest(from_bson(data))
    whole = (end - start + 5).to_bytes(4, "little") + data[start:end] + b"\0"
    return hashlib.blake2b(whole, digest_size=8).hexdigest()


def mark_of(data: bytes) -> Document:
    """The document's mark, or nothing if it has none."""
    at = _mark_start(data)
    mark = from_bson(data[at + len(_MARK) : -1]) if data[at] else from_bson(data).get(marks.FIELD)
    return mark if isinstance(mark, dict) else {}


def with_digest(store: Store, document: Document) -> Encoded:
    """Encode a document for the store, with the digest of its content as `out` in its mark."""
    mark = document[marks.FIELD]
    mark["out"] = _UNSET
    key, data = store.encode(document)
    mark["out"] = digest = digest_of(data, document)
    if not data.endswith(_ENDING) or next(reversed(document)) != marks.FIELD:
        return store.encode(document)
    return Encoded(key, data[: -len(_ENDING)] + digest.encode() + bytes(3))
