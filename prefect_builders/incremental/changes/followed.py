"""A store that a builder follows: one whose changes can make its items stale."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from prefect_builders.incremental.changes.links import Link
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import Document

LOOKUP_ROLE = "look-up "
"""How the role of a look-up's store begins. The name of the look-up follows."""


class Touched(NamedTuple):
    """The items that some changed documents concern.

    Attributes
    ----------
    keys
        The items that read those documents as they are now. They are compared by content.
    links
        The links to the changed documents. An item whose mark has one of them read it before.
    links_by_content
        Whether the linked items are compared by content too. An item's revision shows that a source
        document has left it, but not that a document which it refers to was edited.
    """

    keys: list[Any]
    links: list[Link]
    links_by_content: bool = False


class Followed(NamedTuple):
    """A store whose changes can make a builder's items stale.

    Attributes
    ----------
    role : str
        The store's part in the builder, such as "source 0". Unlike the store's address, it stays
        the same when the store moves.
    touched : callable
        It takes the `_id`s of changed documents, and returns the items that they concern. If it
        cannot tell, it returns None and the run scans, so revisions must show such a change.
    query : dict, optional
        The builder's query on the store.
    """

    role: str
    store: Store
    touched: Callable[[list[Any]], Touched | None]
    query: Document | None = None


def source_role(number: int) -> str:
    return f"source {number}"
