"""How the answers of an item's look-ups travel from where it is read to the builder's function.

They go with the item's stamp and not with the item, which the user's code may copy or alter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect_builders.copies import copy_result
from prefect_builders.stores.documents.values import Document

_current: ContextVar[Document | None] = ContextVar("current_answers", default=None)


class AnsweredStamp(Document):
    """The stamp of an item with look-ups. `make_answers` gives the function's keywords."""

    __slots__ = ("make_answers",)
    make_answers: Callable[[], Document]


def answers_of(stamp: Document | None) -> Document:
    """Return a new copy of each look-up's answer, by name: a document, None or a list."""
    return stamp.make_answers() if isinstance(stamp, AnsweredStamp) else {}


@contextmanager
def answering(answers: Document) -> Iterator[None]:
    """Make these the `current_answers` of this thread, around a builder's own `process_item`."""
    token = _current.set(answers)
    try:
        yield
    finally:
        _current.reset(token)


def current_answers() -> Document | None:
    """Return a copy of the answers for the item that a run is processing, or None outside a run."""
    answers: Document | None = copy_result(_current.get())
    return answers
