"""Links lead from a document that was read back to the items that were built from it.

A feed names a deleted document by its `_id` alone. So each mark keeps, under `from`, a link for
every document that its item read: a 64-bit hash of the store's role and the `_id`. Two documents
with one link only make an item a candidate for nothing.

Where look-ups would give a mark many links, it has the name of a *link list* in their place. The
lists are stored beside the target, by `target/link_lists.py`.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from bson import ObjectId

from prefect_builders import limits
from prefect_builders.stores.documents.values import Document, order_key

Link = int | str
"""A hash, or the name of a link list."""
_NAME_BYTES = 12
_FEWEST_PER_LIST = 8  # With fewer, folding could give as many lists as it was given links.


class LinkList(str):
    """The name of a link list, which carries the list's `links` until they have been stored."""

    __slots__ = ("links",)
    links: list[Link]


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


def links_from(role: str, values: Sequence[Any]) -> list[Link]:
    """Return the links to look for when the documents with these values have changed."""
    return [*map(linker(role), values), any_of(role)]


def folded(links: list[Link]) -> list[Link]:
    """Return the links if they are few enough for a mark, and else the name of one list.

    That list holds the links, or if they are many, the names of further lists.
    """
    if len(links) <= limits.LINKS_IN_A_MARK:
        return links
    while len(links) > 1:
        links = [_link_list(part) for part in _parts(set(links))]
    return links


def in_order(links: Iterable[Link]) -> list[Link]:
    """Return the distinct links in a fixed order."""
    return sorted(set(links), key=lambda link: (isinstance(link, str), link))


def _parts(links: set[Link]) -> list[list[Link]]:
    """Split links by their own value, so that one more link changes only one of the parts."""
    count = 1
    while len(links) > count * max(limits.LINKS_PER_LIST, _FEWEST_PER_LIST):
        count = 2 * count + 1
    parts = defaultdict[int, list[Link]](list)
    for link in in_order(links):
        number = int(link, 16) if isinstance(link, str) else link
        parts[number % count].append(link)
    return list(parts.values())


def _link_list(links: list[Link]) -> LinkList:
    name = LinkList(hashlib.blake2b(repr(links).encode(), digest_size=_NAME_BYTES).hexdigest())
    name.links = links
    return name


def names_in(links: Any) -> list[str]:
    """Return the names of lists in a `from`, which may also be a single hash, or None."""
    return [link for link in links if isinstance(link, str)] if isinstance(links, list) else []


def lists_in(stamps: Iterable[Document]) -> dict[str, LinkList]:
    """Return the lists that the stamps name, and those inside them, by name."""
    found: dict[str, LinkList] = {}
    waiting = [name for stamp in stamps for name in names_in(stamp.get("from"))]
    while waiting:
        name = waiting.pop()
        if isinstance(name, LinkList) and name not in found:
            found[str(name)] = name
            waiting += names_in(name.links)
    return found
