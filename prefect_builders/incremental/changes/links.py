"""Links lead from a document that was read back to the items that were built from it.

A feed names a deleted document by its `_id` alone. So each mark keeps, under `from`, a link for
every document that its item read: a 64-bit hash of the store's role and the `_id`. Two documents
with one link only make an item a candidate for nothing.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from bson import ObjectId

from prefect_builders import limits
from prefect_builders.stores.documents.values import order_key


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def any_of(role: str) -> int:
    """Return the link of an item that read more documents in this role than a mark should list."""
    return _hash(ascii(role))


@lru_cache(maxsize=256)
def linker(role: str) -> Callable[[Any], int]:
    """Return a function from an `_id`, or any other value, to its link."""
    salt = any_of(role)

    def link(value: Any) -> int:
        if type(value) is ObjectId:  # Neighbours stay close together, which suits an index.
            return salt ^ int.from_bytes(value.binary[4:], signed=True)
        return salt ^ _hash(ascii(order_key(value)))

    return link


def links_to(role: str, values: Sequence[Any]) -> list[int]:
    """Return the links for the mark of an item that read the documents with these values."""
    if len(values) > limits.MAX_LINKS:
        return [any_of(role)]
    return list(map(linker(role), values))


def links_from(role: str, values: Sequence[Any]) -> list[int]:
    """Return the links to look for when the documents with these values have changed."""
    return [*map(linker(role), values), any_of(role)]
