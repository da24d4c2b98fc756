"""The three roles in which the engine uses a data system: source, sink and state.

A `Source` lists its keys with their revisions, and fetches documents by key. A `BaseSink` puts and
deletes. A `StateStore` remembers what was built. A `Store` has all three roles. A class that has
only one of the first two reaches the engine through an adapter in `stores/adapters`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.feed import Feed, NoFeed
from prefect_builders.stores.generations import Generations

SourceRevision = str | bytes | int | float | datetime
"""A value that changes whenever a document does, such as a counter, an ETag or a digest."""


class Endpoint(ABC):
    """The members that every source, sink and store has.

    Attributes
    ----------
    key : str
        The field that identifies a document. A subclass sets it.
    last_updated_field : str
        The field that says when a document last changed. Documents need not have it.
    validator : optional
        As for a `Store`: each document must satisfy it to be written.
    """

    key: str
    last_updated_field: str = "last_updated"
    validator: Any = None

    @property
    @abstractmethod
    def name(self) -> str:
        """A short name for messages, such as that of a table. It must not hold a password."""

    @property
    def identity(self) -> str:
        """Text that is equal for two objects exactly when they stand for the same data."""
        return f"{type(self).__name__}:{self.name}"

    @property
    def shared(self) -> bool:
        """Whether a pickle of this object sees the same data in another process on this machine.

        If it does not, workers send their calls to the process that has the object.
        """
        return False

    @property
    def networked(self) -> bool:
        """Whether a process on another machine sees the same data through a pickle."""
        return False

    def connect(self) -> None:  # noqa: B027
        """Open any connection. This is called in each process, and may be called again."""

    def close(self) -> None:  # noqa: B027
        """Release any connection. The data stays."""

    def generations(self) -> Generations[Any] | None:
        """Return the means to stage and publish releases of this target, or None if it has none."""
        return None


class Source(Endpoint):
    """Documents that a template or a look-up can read, without any query language.

    A subclass sets `key`, and implements `name`, `revisions` and `fetch_documents`. A run compares
    the revisions with those that it built from, and fetches only the documents that differ.
    """

    @abstractmethod
    def revisions(self) -> Iterable[tuple[Any, SourceRevision]]:
        """Return the key and the revision of every document, in any order.

        A key must never have the same revision for two different contents.
        """

    @abstractmethod
    def fetch_documents(self, keys: Sequence[Any]) -> Iterable[tuple[SourceRevision, Document]]:
        """Return the revision and the document for each of these keys, in any order.

        A key that the source does not have is left out, whatever its type. Read the revision
        together with the document or before it, so that an edit in between is seen by the next run.
        """

    def all_keys(self) -> Iterable[Any]:
        """Return the keys of `revisions`. Override it if they are much quicker to list alone."""
        return (key for key, _ in self.revisions())

    def keys_with(self, field: str, values: Sequence[Any]) -> Iterable[Any] | None:
        """Return the keys of the documents whose field has one of the values. More do no harm.

        None says that the source cannot tell, and every document is then fetched to find out.
        """
        return None

    def feed(self) -> Feed | NoFeed:
        """Return a feed that names the documents that have changed, or the reason for having none.

        With a feed, a run need not list every revision. The feed of a plain source names keys.
        """
        return NoFeed(f"a {type(self).__name__} keeps no record of its changes")

    def exists(self) -> bool:
        """Return whether the data is there at all. A missing source is an error, and not empty."""
        return True


class BaseSink(Endpoint):
    """A system that a template keeps in step, and that needs only to put and to delete.

    A subclass sets `key` and `state`, and implements `name`, `put` and `delete`. Either method may
    be called again with the same arguments after a fault, and that must do no harm.

    If the system can be read, implement `read_rows` too. Only then can `verify` find a row that
    someone has edited, and a first run see for itself that the sink is empty.

    Attributes
    ----------
    state : Store
        Where the builder remembers what the sink holds. Each sink needs one of its own. A `Store`
        has no such attribute, because it keeps each mark inside the document.
    """

    state: StateStore

    @abstractmethod
    def put(self, rows: Sequence[Encoded]) -> None:
        """Insert or replace each `row.document` under its `row.key`.

        Raise `Refused` after writing the others if some rows can never be written, which fails
        only their items. If the system does not say which rows, raise `InvalidDocument`, and they
        are found by halving. Raise `StoreUnavailable` for an outage, which is retried.
        """

    @abstractmethod
    def delete(self, keys: Sequence[Any]) -> None:
        """Remove the documents that have these keys. A key that is absent is no error."""

    def begin_writing(self) -> None:
        """Create the table or the like, if it is missing. A run calls this before it writes."""

    def end_writing(self) -> None:
        """Make all writes visible to readers. A run calls this before it reports."""

    def drop_unused_fields(self, is_used: Callable[[str], bool]) -> None:
        """Drop the columns that only earlier rows had, if the system makes columns from its rows.

        `is_used` says whether any row has a dotted path. A run calls this after `end_writing`.
        """

    def read_rows(self) -> Iterable[Document] | None:
        """Return every row that the system holds, in any order, or None if it cannot be read."""
        return None

    def count_rows(self) -> int | None:
        """Return the number of rows that `read_rows` gives. Each run asks, so be quick."""
        rows = self.read_rows()
        return None if rows is None else sum(1 for _ in rows)

    def as_read(self, rows: Sequence[Encoded]) -> list[Document]:
        """Return these rows, in the same order, as `read_rows` would give them after a `put`.

        Override it if the system converts values, such as a date to text. It must not write.
        """
        return [row.document for row in rows]

    def fields_with_defaults(self) -> Collection[str]:
        """Return the fields to which the system gives a value of its own if a row lacks them."""
        return ()


class StateStore(Endpoint):
    """The place where a builder remembers its marks, its manifest and its failures.

    Those records are queried, so the way to implement this role is to subclass `Store`.
    """

    @abstractmethod
    def sibling(self, suffix: str, key: str) -> StateStore:
        """Return the store beside this one that holds one kind of record. Only a write creates it.

        It must last as long as this store's documents do, and be another one for each `suffix`.
        """

    @abstractmethod
    def replace_if(self, document: Document, condition: Document | None) -> bool:
        """Replace the document with this one's key if it matches `condition`, in one atomic step.

        With None for `condition`, insert it if there is no such document. Return whether it wrote.
        """

    @abstractmethod
    def check_as_target(self) -> None:
        """Raise `StoreConfigurationError` if a template's records would not be safe here."""
