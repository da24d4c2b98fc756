"""A store that a builder follows: one whose changes can make its items stale."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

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
        The items whose marks have any of these read them before.
    links_by_content
        Whether those are compared by content too. An item's revision shows that a source document
        has left it, but not that a document which it refers to was edited.
    """

    keys: list[Any]
    links: list[int]
    links_by_content: bool = False


class Followed(NamedTuple):
    """`touched` takes the `_id`s of changed documents, and says which items they concern.

    It gives None if it cannot tell. The run then scans, so the revisions must show such a change.
    `role` names the store's part in the builder, such as "source 0". Unlike the store's address,
    it stays the same when the store moves.
    """

    role: str
    store: Store
    touched: Callable[[list[Any]], Touched | None]
    query: Document | None = None


def source_role(number: int) -> str:
    return f"source {number}"
