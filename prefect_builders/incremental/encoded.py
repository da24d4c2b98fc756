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


def digest_of(data: bytes) -> str:
    """The `content_digest` of the document. As a rule, what is no content lies at the two ends."""
    start, end = 4, _mark_start(data)
    if data.startswith(_ID, 5):
        if data[4] == _TEXT:
            start = 13 + int.from_bytes(data[9:13], "little")
        elif size := _FIXED_SIZES.get(data[4]):
            start = 9 + size
        else:
            return marks.content_digest(from_bson(data))
    if data.endswith(_SECONDS, start, end - 8):
        end -= len(_SECONDS) + 8
    if data.endswith(_BUILT_AT, start, end - 8):
        end -= len(_BUILT_AT) + 8
    content = data[start:end]
    if b"_bt\0" in content or b"_build\0" in content or b"_process_time\0" in content:
        return marks.content_digest(from_bson(data))
    whole = (len(content) + 5).to_bytes(4, "little") + content + b"\0"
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
    mark["out"] = digest = digest_of(data)
    if not data.endswith(_ENDING) or next(reversed(document)) != marks.FIELD:
        return store.encode(document)
    return Encoded(key, data[: -len(_ENDING)] + digest.encode() + bytes(3))
