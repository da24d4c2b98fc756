"""`Sink`: a target that is made from two functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.maggma.adapter import as_store
from prefect_builders.stores.seams import BaseSink, StateStore


class Sink(BaseSink):
    """Any system that you can write to, as the target of a template.

    Parameters
    ----------
    upsert
        Takes a list of documents, and inserts or replaces each by its key. It may raise `Refused`
        or `InvalidDocument`, as `BaseSink.put` does. Any other error is retried.
    delete
        Takes a list of keys, and removes their documents. A key that is absent is no error.
    key
        The field that identifies a document.
    state
        The store in which the builder remembers what the system holds. Each sink needs its own.
    read
        Returns every document that the system holds. With it, each run notices a lost state or
        missing rows, and `verify` finds edits.
    shared
        Whether the functions reach the same system from any process. Workers then call them at
        the same time. Otherwise they are called in the process that started the run.
    """

    def __init__(
        self,
        upsert: Callable[[list[Document]], object],
        delete: Callable[[list[Any]], object],
        *,
        key: str = "task_id",
        state: StateStore,
        read: Callable[[], Iterable[Document]] | None = None,
        shared: bool = False,
    ) -> None:
        _check_function("upsert", upsert)
        _check_function("delete", delete)
        self._upsert = upsert
        self._delete = delete
        self.key = key
        self.state = state
        self._read = read
        self._shared = shared

    @property
    def name(self) -> str:
        return f"sink of {as_store(self.state).name}"

    @property
    def identity(self) -> str:
        # The functions may be renamed, so only the state says which sink this is.
        return f"Sink:{as_store(self.state).identity}"

    @property
    def shared(self) -> bool:
        return self._shared

    @property
    def networked(self) -> bool:
        return self._shared

    def put(self, rows: Sequence[Encoded]) -> None:
        _check_done("upsert", self._upsert([row.document for row in rows]))

    def delete(self, keys: Sequence[Any]) -> None:
        _check_done("delete", self._delete(list(keys)))

    def read_rows(self) -> Iterable[Document] | None:
        return None if self._read is None else self._read()


def _check_function(name: str, function: object) -> None:
    if not callable(function):
        raise StoreConfigurationError(
            f"Sink takes a function as {name}, not a {type(function).__name__}."
        )


def _check_done(name: str, returned: object) -> None:
    """Refuse a function that has only returned a promise of its work, which nobody would run."""
    if inspect.iscoroutine(returned) or inspect.isgenerator(returned):
        returned.close()
    elif not (inspect.isawaitable(returned) or inspect.isasyncgen(returned)):
        return
    raise StoreConfigurationError(
        f"the Sink's {name} returned a {type(returned).__name__}, so it has not written yet. Give "
        "a plain function, which may call asyncio.run()."
    )
