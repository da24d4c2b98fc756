"""Reading one field of BSON documents without decoding the rest of them.

A BSON document is its length, its elements and a zero byte. An element is a byte for its type,
its name with a zero byte, and its value.
"""

import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import bson
from bson.codec_options import CodecOptions
from bson.errors import InvalidBSON

OBJECT_ID_FIRST = b"\x07_id\0"
AFTER_OBJECT_ID = 21
"""Where the second element begins, in a document whose first is `OBJECT_ID_FIRST`."""

_FIXED_SIZES = {1: 8, 6: 0, 7: 12, 8: 1, 9: 8, 10: 0, 16: 4, 17: 8, 18: 8, 19: 16, 127: 0, 255: 0}
"""For the types whose values all have one size: that size in bytes, by the type's byte."""
_BEYOND_LENGTH = {2: 4, 3: 0, 4: 0, 5: 5, 12: 16, 13: 4, 14: 4, 15: 0}
"""For the types whose value starts with a length: the bytes that this length leaves out."""
_QUICKLY_DECODED = 400
"""The bytes that are decoded in about the time that it takes to pick out one field."""
_NULL = b"\x0a\0"
_length_at = struct.Struct("<i").unpack_from


def split(batch: bytes) -> list[bytes]:
    """Return the separate documents in bytes that hold one after another."""
    documents = []
    start = 0
    while start < len(batch):
        end = start + _length_at(batch, start)[0]
        documents.append(batch[start:end])
        start = end
    return documents


def end_of_element(data: bytes, start: int) -> int:
    """Return where the element that begins at `start` ends."""
    kind = data[start]
    value = data.index(0, start + 1) + 1
    if kind in _FIXED_SIZES:
        return value + _FIXED_SIZES[kind]
    if kind in _BEYOND_LENGTH:
        length: int = _length_at(data, value)[0]
        return value + length + _BEYOND_LENGTH[kind]
    flags = data.index(0, value) + 1  # a regular expression is two texts
    return data.index(0, flags) + 1


def raw_column(documents: list[bytes], field: str, codec: CodecOptions[Any]) -> list[Any]:
    """Return each document's value of a top-level field, or None where it has none."""
    name = field.encode() + b"\0"
    elements = []
    for data in documents:
        start = 4
        if field != "_id" and data.startswith(OBJECT_ID_FIRST, start):
            start = AFTER_OBJECT_ID
        while data[start] and not data.startswith(name, start + 1):
            start = end_of_element(data, start)
        if data[start]:
            elements.append(data[start : end_of_element(data, start)])
        else:  # The zero that ends the document has been reached.
            elements.append(_NULL)
    # The names in an array mean nothing, so the elements make one as they are.
    array = framed(b"".join(elements))
    values: list[Any] = bson.decode(framed(b"\x04values\0" + array), codec)["values"]
    return values


def with_fields(
    encoded: list[bytes], paths: Iterable[str], codec: CodecOptions[Any]
) -> list[dict[str, Any]]:
    """Decode only the top-level fields of these paths. One that a document lacks is None."""
    names = {path.partition(".")[0] for path in paths}
    documents: list[dict[str, Any]] = [{} for _ in encoded]
    for name, values in zip(names, _columns(encoded, names, codec), strict=True):
        for document, value in zip(documents, values, strict=True):
            document[name] = value
    return documents


def _columns(encoded: list[bytes], names: set[str], codec: CodecOptions[Any]) -> list[list[Any]]:
    if len(names) > 1 and sum(map(len, encoded)) < _QUICKLY_DECODED * len(names) * len(encoded):
        with suppress(InvalidBSON):  # The fault may be in a field that is not wanted.
            whole = bson.decode_all(b"".join(encoded), codec)
            return [[document.get(name) for document in whole] for name in names]
    return [raw_column(encoded, name, codec) for name in names]


def raw_ids(documents: list[bytes], codec: CodecOptions[Any]) -> dict[int, Any]:
    """Return the `_id` of each document that has one, by position. It is always encoded first."""
    having = {at: data for at, data in enumerate(documents) if data.startswith(b"_id\0", 5)}
    return dict(zip(having, raw_column(list(having.values()), "_id", codec), strict=True))


def framed(elements: bytes) -> bytes:
    """Return a document that has these elements: its length, the elements and a zero byte."""
    return struct.pack("<i", len(elements) + 5) + elements + b"\0"
