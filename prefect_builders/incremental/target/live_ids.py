"""Giving a staged document the `_id` of the live one that it is to replace.

Applications refer to documents by `_id`, and so do the marks of the builders downstream.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bson import ObjectId

from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, Refused, to_bson
from prefect_builders.stores.documents.paths import column
from prefect_builders.stores.documents.values import equality_keys

_ID_NAME = b"_id\x00"
_OBJECT_ID_FIELD = b"\x07" + _ID_NAME


def insert_with_live_ids(staged: Store, rows: Sequence[Encoded]) -> None:
    """Put rows that are new to a store. In a staged one, they take the `_id`s that are live."""
    if staged.live is None or staged.key == "_id" or not rows:
        staged.put(rows, new=True)
        return
    try:
        staged.put(_with_ids_from(staged.live, rows), new=True)
    except Refused as error:  # The staged store may have a row already, under another `_id`.
        positions = list(error.reasons)
        try:
            staged.put([rows[position] for position in positions], new=True)
        except Refused as again:
            raise Refused({positions[at]: why for at, why in again.reasons.items()}) from None


def _with_ids_from(live: Store, rows: Sequence[Encoded]) -> list[Encoded]:
    keys = [row.key for row in rows]
    fields: dict[Any, bytes] = {}
    for page in live.fetch_pages(keys, None, ["_id"]):
        found = equality_keys(column(page.documents, live.key))
        encoded = [_id_field(document["_id"], live) for document in page.documents]
        fields.update(zip(found, encoded, strict=True))
    return list(map(_with_id, rows, map(fields.get, equality_keys(keys))))


def _id_field(value: Any, store: Store) -> bytes:
    """Return an `_id` as it stands among the fields of a BSON document."""
    if type(value) is ObjectId:
        return _OBJECT_ID_FIELD + value.binary
    return to_bson({"_id": value}, codec=store.codec)[4:-1]


def _with_id(row: Encoded, id_field: bytes | None) -> Encoded:
    # BSON is its length in four bytes, and then each field's type, name and value. `_id` is first.
    data = row.data
    if id_field is None or data.startswith(_ID_NAME, 5):
        return row
    length = len(data) + len(id_field)
    return Encoded(row.key, length.to_bytes(4, "little") + id_field + data[4:])
