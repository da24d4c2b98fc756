"""How the `_build` field of formats 1 and 2 differs from today's.

Format 1 has no `read`, so only its `rev` says what an item was built from. In format 2, `read`
covers the content of the source documents, but not their `_id`s. The tag has the same parts in
every format.
"""

from __future__ import annotations

import re
from typing import Any

from prefect_builders.incremental.changes.links import names_in
from prefect_builders.stores.documents.values import Document

FORMATS = ("1", "2")
_DIGEST_OF_IDS = re.compile("@[0-9a-f]*")


def is_read_without_ids(read: str, stored: Any) -> bool:
    """Return whether `stored` is what format 2 would have recorded in place of `read`."""
    return "@" in read and bool(_DIGEST_OF_IDS.sub("", read) == stored)


def upgraded_read(mark: Document, stamp: Document, ids_are_stable: bool) -> Any:
    """Return the mark's `read` as today's format would have it.

    `stamp` is what a build would record now. An older mark takes the stamp's `read` if the two
    agree in all that the mark does record. The caller has already compared their `rev`s.

    Under format 2, a store in memory made up new `_id`s in every process. With such a source,
    `ids_are_stable` is False.
    """
    if "read" not in mark:
        return stamp.get("read")
    if not is_read_without_ids(stamp.get("read", ""), mark["read"]):
        return mark["read"]
    # In format 2, only the links show whether the `_id`s are the same.
    if ids_are_stable and not _have_same_ids(mark.get("from"), stamp.get("from")):
        return mark["read"]
    return stamp["read"]


def _have_same_ids(stored: Any, present: Any) -> bool:
    """Compare the links of format 2 with today's, which may have lists for those of look-ups."""
    if not names_in(present):
        return bool(stored == present)
    hashes = {link for link in present if isinstance(link, int)}
    return isinstance(stored, list) and hashes.issubset(stored)
