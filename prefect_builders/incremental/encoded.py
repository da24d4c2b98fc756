"""Digests of documents that are already BSON, which spare a build encoding each one three times."""

from __future__ import annotations

import struct
from typing import Any

import bson

from prefect_builders.incremental import marks
from prefect_builders.stores import Store
from prefect_builders.stores.documents.conversion import ENCODING_ERRORS
from prefect_builders.stores.documents.encoding import Encoded, check_limits, from_bson
from prefect_builders.stores.documents.raw_fields import (
    AFTER_OBJECT_ID,
    OBJECT_ID_FIRST,
    end_of_element,
)
from prefect_builders.stores.documents.values import Document

# An element of BSON is a byte for its type, its name with a zero byte, and its value.
_ID, _MARK, _SECONDS, _BUILT_AT = b"_id\0", b"\x03_build\0", b"\x01_process_time\0", b"\x09_bt\0"
_SECONDS_SIZE, _BUILT_AT_SIZE = len(_SECONDS) + 8, len(_BUILT_AT) + 8
_TIMES_SIZE = _SECONDS_SIZE + _BUILT_AT_SIZE
_UNSET = "?" * 16
_ENDING = _UNSET.encode() + bytes(3)  # A zero closes the text, the mark and the document.
_DOLLAR = ord("$")
_length_at = struct.Struct("<i").unpack_from


def _mark_start(data: bytes) -> int:
    """Where the mark begins if it is the last element, and otherwise where the document ends."""
    at, end = data.rfind(_MARK, 4, -5), len(data) - 1
    value = at + len(_MARK)
    return at if at > 0 and value + _length_at(data, value)[0] == end else end


def digest_of(data: bytes, document: Document | None = None) -> str:
    """The `content_digest` of the document. As a rule, what is no content lies at the two ends.

    It is quicker if given the `document` too.
    """
    end = _mark_start(data)
    passed = int(data[end] != 0)
    if (at := end - _SECONDS_SIZE) >= 4 and data[at : end - 8] == _SECONDS:
        end, passed = at, passed + 1
    if (at := end - _BUILT_AT_SIZE) >= 4 and data[at : end - 8] == _BUILT_AT:
        end, passed = at, passed + 1
    if document is None:
        content = data[:end]
        whole = not (b"_bt\0" in content or b"_build\0" in content or b"_process_time\0" in content)
    else:
        whole = passed == len(marks.BOOKKEEPING.intersection(document))
    return digest_up_to(data, end) if whole else marks.content_digest(from_bson(data))


def digest_up_to(data: bytes, end: int = -1) -> str:
    """The `content_digest` of a document that has no field of bookkeeping before `end`."""
    start = end_of_element(data, 4) if data.startswith(_ID, 5) else 4
    return marks.digest_of_elements(data[start:end])


def reads_of(encoded: list[bytes], id_is_content: bool) -> list[str]:
    """The `read` of each document, where none has a field of bookkeeping."""
    digest = marks.digest_of_elements
    if id_is_content:
        return [digest(data[4:-1]) for data in encoded]
    reads = []
    for data in encoded:
        if data.startswith(OBJECT_ID_FIRST, 4):
            start = AFTER_OBJECT_ID
        elif data.startswith(_ID, 5):
            start = end_of_element(data, 4)
        else:
            reads.append(digest(data[4:-1]))
            continue
        reads.append(f"{digest(data[start:-1])}{marks.IDS}{digest(data[4:start])}")
    return reads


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
    return Encoded(key, data[: -len(_ENDING)] + f"{digest}\0\0\0".encode())


def usual_row(store: Store, key: Any, document: Document, mark: Document) -> Encoded | None:
    """What `with_digest` gives for the document with this mark, or None if it needs more checks.

    The document must end with its two times, and have a key that is stored as it is. It is given
    the mark.
    """
    mark["out"] = _UNSET
    document[marks.FIELD] = mark
    try:
        data = bson.encode(document, False, store.codec)
    except ENCODING_ERRORS:
        return None
    if _DOLLAR in data and any(name.startswith("$") for name in document):
        return None
    check_limits(data, store.max_document_bytes)
    digest = digest_up_to(data, data.rfind(_MARK) - _TIMES_SIZE)
    return tuple.__new__(Encoded, (key, data[: -len(_ENDING)] + f"{digest}\0\0\0".encode()))
