"""Giving a staged document the `_id` of the live one that it is to replace.

Applications refer to documents by `_id`, and so do the marks of the builders downstream.
"""

from __future__ import annotations

from collections.abc import Sequence

from prefect_builders.stores import Store
from prefect_builders.stores.documents.encoding import Encoded, Refused
from prefect_builders.stores.documents.raw_fields import (
    AFTER_OBJECT_ID,
    OBJECT_ID_FIRST,
    end_of_element,
)
from prefect_builders.stores.documents.values import equality_keys

_ID_NAME = b"_id\x00"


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
    found = live.fetch_encoded(keys, ["_id"])
    return list(map(_with_id, rows, map(found.get, equality_keys(keys))))


def _with_id(row: Encoded, live: bytes | None) -> Encoded:
    """Return the row with the `_id` of the live document, unless it has its own."""
    # BSON is its length in four bytes, and then each field's type, name and value. `_id` is first.
    key, data = row
    if live is None or data.startswith(_ID_NAME, 5):
        return row
    end = AFTER_OBJECT_ID if live.startswith(OBJECT_ID_FIRST, 4) else end_of_element(live, 4)
    length = len(data) + end - 4
    return Encoded(key, length.to_bytes(4, "little") + live[4:end] + data[4:])
