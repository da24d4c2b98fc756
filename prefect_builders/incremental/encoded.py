"""Digests of documents that are already BSON, which spare a build encoding each one three times.

These functions run for every document, so they work on the bytes. A BSON document is four bytes of
length, its elements, and a zero byte. An element is a byte for its type, its name with a zero byte,
and its value. A built document usually has `_id` first, and `_bt`, `_process_time` and `_build`
last, so its content is the bytes in between.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bson.errors import InvalidBSON

from prefect_builders.incremental import marks
from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import (
    Encoded,
    as_encoded,
    check_limits,
    from_bson,
    to_bson,
)
from prefect_builders.stores.documents.raw_fields import (
    AFTER_OBJECT_ID,
    OBJECT_ID_FIRST,
    end_of_element,
    framed,
)
from prefect_builders.stores.documents.values import Document

_FIRST_ELEMENT = 4
_FIRST_NAME = 5
_ID = b"_id\0"
_TEXT_ID = b"\x02" + _ID
_LENGTH_OF_ID = _FIRST_NAME + len(_ID)
_TEXT_OF_ID = _LENGTH_OF_ID + 4
# The type and the name of each element of bookkeeping. Both times have a value of eight bytes.
_MARK = b"\x03_build\0"
_SECONDS = b"\x01_process_time\0"
_BUILT_AT = b"\x09_bt\0"
_TIME_BYTES = 8
_SECONDS_BYTES = len(_SECONDS) + _TIME_BYTES
_BUILT_AT_BYTES = len(_BUILT_AT) + _TIME_BYTES
_BOTH_TIMES_BYTES = _SECONDS_BYTES + _BUILT_AT_BYTES
_EMPTY_DOCUMENT_BYTES = 5

_UNSET = "?" * 16
"""Holds the place of a digest, which is put into the bytes once it is known."""
_CLOSING = bytes(3)  # A zero each closes the text, the mark and the document.
_ENDING = _UNSET.encode() + _CLOSING
_BEFORE_ENDING = -len(_ENDING)
_OUT = b"\x02out\0"
_BEFORE_OUT = _BEFORE_ENDING - len(_OUT) - 4  # A text begins with four bytes of length.
_OF_NAME = b"of\0"
_OF = b"\x10" + _OF_NAME
_BEFORE_OF = _BEFORE_OUT - len(_OF) - 4  # Its value is a number of four bytes.
_REVISION = b"rev\0"
_USUAL_LAST_NAMES = ["_bt", "_process_time", marks.FIELD]
_length_at = struct.Struct("<i").unpack_from
_as_length = struct.Struct("<i").pack


def _mark_start(data: bytes) -> int:
    """Return where the mark begins if it is the last element, or else the final zero's position."""
    end = len(data) - 1
    start = data.rfind(_MARK, _FIRST_ELEMENT, -_EMPTY_DOCUMENT_BYTES)
    if start < 0:
        return end
    value = start + len(_MARK)
    (length,) = _length_at(data, value)
    return start if value + length == end else end


def digest_of(data: bytes, document: Document | None = None) -> str:
    """Return the `content_digest` of an encoded document. Giving the `document` too is quicker."""
    end = _mark_start(data)
    fields_cut_off = 1 if data[end] else 0
    # The two steps are written out, because a loop is measurably slower.
    start = end - _SECONDS_BYTES
    if start >= _FIRST_ELEMENT and data[start : end - _TIME_BYTES] == _SECONDS:
        end = start
        fields_cut_off += 1
    start = end - _BUILT_AT_BYTES
    if start >= _FIRST_ELEMENT and data[start : end - _TIME_BYTES] == _BUILT_AT:
        end = start
        fields_cut_off += 1

    if document is None:
        rest = data[:end]
        more_bookkeeping = b"_bt\0" in rest or b"_build\0" in rest or b"_process_time\0" in rest
    else:
        more_bookkeeping = fields_cut_off != len(marks.BOOKKEEPING.intersection(document))
    if more_bookkeeping:
        return marks.content_digest(from_bson(data))
    return digest_up_to(data, end)


def digest_up_to(data: bytes, end: int = -1) -> str:
    """Return the `content_digest` of a document that has no bookkeeping before `end`."""
    start = (
        end_of_element(data, _FIRST_ELEMENT)
        if data.startswith(_ID, _FIRST_NAME)
        else _FIRST_ELEMENT
    )
    return marks.digest_of_elements(data[start:end])


def reads_of(encoded: list[bytes], id_is_content: bool) -> list[str]:
    """Return the `read` of each document. None of them may have a field of bookkeeping."""
    digest = marks.digest_of_elements
    if id_is_content:
        return [digest(data[_FIRST_ELEMENT:-1]) for data in encoded]
    reads = []
    for data in encoded:
        if data.startswith(OBJECT_ID_FIRST, _FIRST_ELEMENT):
            start = AFTER_OBJECT_ID
        elif data.startswith(_ID, _FIRST_NAME):
            start = end_of_element(data, _FIRST_ELEMENT)
        else:
            reads.append(digest(data[_FIRST_ELEMENT:-1]))
            continue
        reads.append(f"{digest(data[start:-1])}{marks.IDS}{digest(data[_FIRST_ELEMENT:start])}")
    return reads


def mark_of(data: bytes) -> Document:
    """Return the document's mark, which is empty if it has none."""
    start = _mark_start(data)
    mark: Any
    if data[start]:  # The mark is the last element, so nothing else need be decoded.
        mark = from_bson(data[start + len(_MARK) : -1])
    else:
        mark = from_bson(data).get(marks.FIELD)
    return mark if isinstance(mark, dict) else {}


def has_id_of(stored: bytes, new: bytes) -> bool:
    """Return whether a stored document has the new one's `_id`, or the new one has none."""
    if not new.startswith(_ID, _FIRST_NAME):
        return True
    id_element = new[_FIRST_ELEMENT : end_of_element(new, _FIRST_ELEMENT)]
    return stored.startswith(id_element, _FIRST_ELEMENT)


def result_digest(data: bytes) -> bytes:
    """Return the `out` in the mark of a document that `with_digest` has encoded."""
    if data.startswith(_OUT, _BEFORE_OUT):
        return data[_BEFORE_ENDING:-3]
    return str(mark_of(data)["out"]).encode()


def tag_if_repeated(stored: bytes, new: bytes) -> str:
    """Return the stored document's tag, if the new one has the same content and the same input.

    The two may differ in their times, their tags and their versions, and in the `_id` that a store
    adds. This is a short cut for the usual layout, so an empty answer proves nothing.
    """
    mark = new.rfind(_MARK)
    times = mark - _BOTH_TIMES_BYTES
    seconds = mark - _SECONDS_BYTES
    shift = 0 if new.startswith(_ID, _FIRST_NAME) else AFTER_OBJECT_ID - _FIRST_ELEMENT
    stamp = new[new.find(_REVISION, mark) - 1 :]
    if (
        new.startswith(_BUILT_AT, times)
        and new.startswith(_SECONDS, seconds)
        and (not shift or stored.startswith(OBJECT_ID_FIRST, _FIRST_ELEMENT))
        and stored.startswith(new[_FIRST_ELEMENT:times] + _BUILT_AT, _FIRST_ELEMENT + shift)
        and stored.startswith(_SECONDS, seconds + shift)
        and stored.startswith(_MARK, mark + shift)
        and stored.endswith(stamp)
    ):
        return _tag_in(stored[mark + shift + len(_MARK) + _FIRST_ELEMENT : -len(stamp)])
    return ""


@lru_cache(maxsize=4096)
def _tag_in(elements: bytes) -> str:
    """Return the tag in the first elements of a mark, if these are just its tag and version."""
    with suppress(InvalidBSON):
        fields = from_bson(framed(elements))
        if list(fields) == ["tag", "version"] and isinstance(fields["tag"], str):
            return fields["tag"]
    return ""


def with_digest(store: Store, document: Document) -> Encoded:
    """Encode a document for the store, with the digest of its content as `out` in its mark."""
    mark = document[marks.FIELD]
    mark["out"] = _UNSET
    key, data = store.key_and_bson(document)
    last_names = [*document][-3:]
    end = data.rfind(_MARK) - _BOTH_TIMES_BYTES
    if last_names == _USUAL_LAST_NAMES and data.startswith(_BUILT_AT, end):
        digest = digest_up_to(data, end)
    else:
        digest = digest_of(data, document)
    mark["out"] = digest
    if last_names[-1] != marks.FIELD or not data.endswith(_ENDING):
        # The place of the digest is not at the very end, so the bytes cannot be patched.
        return store.encode(document)
    return as_encoded((key, data[:_BEFORE_ENDING] + digest.encode() + _CLOSING))


def with_common_mark(store: Store, documents: list[Document], mark: Document) -> list[Encoded]:
    """Like `with_digest`, for documents that share a mark, which is then encoded only once.

    Each has text as its `_id`, which is the store's key, and no field of bookkeeping.
    """
    codec = store.codec
    max_bytes = store.max_document_bytes
    last_field = to_bson({marks.FIELD: mark | {"out": _UNSET}}, None, codec)
    up_to_digest = last_field[_FIRST_ELEMENT:_BEFORE_ENDING]
    added_bytes = len(last_field) - _EMPTY_DOCUMENT_BYTES
    rows = []
    for document in documents:
        bare = to_bson(document, None, codec)
        after_id = _TEXT_OF_ID + _length_at(bare, _LENGTH_OF_ID)[0]
        digest = marks.digest_of_elements(bare[after_id:-1]).encode()
        length = _as_length(len(bare) + added_bytes)
        data = b"".join((length, bare[_FIRST_ELEMENT:-1], up_to_digest, digest, _CLOSING))
        check_limits(data, max_bytes)
        rows.append(as_encoded((document["_id"], data)))
    return rows


def intact_outputs(tag: str) -> Callable[[bytes], int]:
    """Return a function that recognises a document which has this tag, and is as it was written.

    For such a document it gives the number of its item's documents, and for any other 0. This is a
    short cut for the layouts of `with_digest` and `with_common_mark`, so 0 proves nothing.
    """
    tag_element = to_bson({"tag": tag})[_FIRST_ELEMENT:-1]
    digest = marks.digest_of_elements

    def outputs(data: bytes) -> int:
        mark = data.rfind(_MARK)
        value = mark + len(_MARK)
        if not (
            data.startswith(tag_element, value + _FIRST_ELEMENT)
            and value + _length_at(data, value)[0] == len(data) - 1
            and data.startswith(_OUT, _BEFORE_OUT)
        ):
            return 0
        end = mark
        if data.startswith(_SECONDS, end - _SECONDS_BYTES):
            end -= _SECONDS_BYTES
        if data.startswith(_BUILT_AT, end - _BUILT_AT_BYTES):
            end -= _BUILT_AT_BYTES
        if data.startswith(_TEXT_ID, _FIRST_ELEMENT):
            found = digest(data[_TEXT_OF_ID + _length_at(data, _LENGTH_OF_ID)[0] : end])
        else:
            found = digest_up_to(data, end)
        if found.encode() != data[_BEFORE_ENDING:-3]:
            return 0
        if data.startswith(_OF, _BEFORE_OF):
            count: int = _length_at(data, len(data) + _BEFORE_OUT - 4)[0]
            return count
        return 0 if data.find(_OF_NAME, value) >= 0 else 1

    return outputs
