"""How the answers of an item's look-ups travel from where it is read to the builder's function.

They go with the item's stamp and not with the item, which the user's code may copy or alter.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from prefect_builders.stores.documents.values import Document

current_stamp: ContextVar[Document | None] = ContextVar("current_stamp", default=None)
"""The stamp of the item that this thread or task is processing. Set it around `process_item`."""


class AnsweredStamp(Document):
    """The stamp of an item with look-ups. `make_answers` gives the function's keywords."""

    __slots__ = ("make_answers",)
    make_answers: Callable[[], Document]


def answers_of(stamp: Document | None) -> Document:
    """Return a new copy of each look-up's answer, by name: a document, None or a list."""
    return stamp.make_answers() if isinstance(stamp, AnsweredStamp) else {}
