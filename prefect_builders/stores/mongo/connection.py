"""A live client, and cursors on it that outlast a slow reader."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pymongo
from pymongo.client_session import ClientSession
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import PyMongoError

from prefect_builders.stores.documents.decrypted import note_decrypting_connection
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo import replies
from prefect_builders.stores.mongo.current import FROM_PRIMARY, CurrentCollection
from prefect_builders.stores.mongo.errors import unless_refused
from prefect_builders.stores.mongo.shared_stream import SharedStreams

REFRESH_SECONDS = 300.0

Client = pymongo.MongoClient[Document]


class Connection:
    """A client that keeps its cursors' sessions alive, and calls `release` when closed or dropped.

    The server drops an idle cursor after 10 minutes, unless it belongs to a session, and an idle
    session after 30. `noCursorTimeout` does not prevent the latter, and Atlas may refuse it.

    Whoever makes it holds it, and others may `hold` it too. It closes when the last one lets go.
    """

    def __init__(
        self, client: Client, release: Callable[[], None], is_shared: bool = False
    ) -> None:
        self.client = client
        self.is_shared = is_shared
        self._holders = 1
        self._holders_lock = threading.Lock()
        self.decrypts = client.options.auto_encryption_opts is not None
        if self.decrypts:
            note_decrypting_connection()
        self.clear_fields: set[tuple[str, str]] = set()
        """The collections and paths that were found to hold no ciphertext."""
        self._databases: dict[str, Database[Document]] = {}
        self._clustered: dict[str, bool] = {}
        hello = replies.hello(client.admin)
        self._write_concern = _write_concern(client, hello)
        self.is_router = replies.is_router(hello)
        self.replicates = self.is_router or "setName" in hello
        # Behind mongos, each reading of a feed has to move the cluster's time on by itself.
        self.streams = SharedStreams() if is_shared and not self.is_router else None
        self._sessions: dict[int, Any] = {}
        closed = threading.Event()
        # Neither refers to `self`, so that a connection that nobody closed is still collected.
        self._close = weakref.finalize(self, _close, closed, release)
        arguments = (client, self._sessions, closed)
        threading.Thread(
            target=_refresh, args=arguments, name="mongo-sessions", daemon=True
        ).start()

    @property
    def sees_a_primary(self) -> bool:
        return self.client.topology_description.has_writable_server()

    def hold(self) -> None:
        with self._holders_lock:
            self._holders += 1

    def let_go(self) -> None:
        with self._holders_lock:
            self._holders -= 1
            was_last = not self._holders
        if was_last:
            self._close()

    def collection(self, database: str, name: str) -> Collection[Document]:
        if database not in self._databases:
            options = {"write_concern": self._write_concern, **FROM_PRIMARY}
            self._databases[database] = self.client.get_database(database, **options)
        return self._current(self._databases[database][name])

    def adopt(self, collection: Collection[Document]) -> Collection[Document]:
        """Take over a collection of the user's, with its codec and any write concern of its own."""
        concern = collection.write_concern
        kept = concern if concern.document and concern.acknowledged else self._write_concern
        return self._current(collection.with_options(write_concern=kept, **FROM_PRIMARY))

    def _current(self, collection: Collection[Document]) -> Collection[Document]:
        return CurrentCollection(collection) if self.is_router else collection

    def is_clustered(self, collection: Collection[Document]) -> bool:
        """Return whether a collection is clustered, with exact `_id`s.

        The answer is remembered, because an outdated one costs only time.
        """
        name = collection.full_name
        if name not in self._clustered:
            indexes = []
            with unless_refused():
                indexes = list(collection.list_indexes())
            self._clustered[name] = any(
                index.get("clustered") and "collation" not in index for index in indexes
            )
        return self._clustered[name]

    @contextmanager
    def session(self) -> Iterator[ClientSession]:
        """Give a session that is kept alive for as long as the block lasts."""
        with self.client.start_session(causal_consistency=False) as session:
            self._sessions[id(session)] = session.session_id
            try:
                yield session
            finally:
                del self._sessions[id(session)]


def _write_concern(client: Client, hello: Document) -> pymongo.WriteConcern:
    """Return a write concern that waits for the journal, so that a crash loses no finished work."""
    chosen = client.write_concern
    if chosen.document and chosen.acknowledged:
        return chosen
    # A server's default does so if it is "majority". A lone server's is not, nor is that of a set
    # whose majority needs all the members that hold data.
    members = len(hello.get("hosts", ()))
    arbiters = len(hello.get("arbiters", ()))
    by_majority = not arbiters or members > (members + arbiters) // 2 + 1
    if replies.is_router(hello) or (members and by_majority):
        return pymongo.WriteConcern()
    return pymongo.WriteConcern(j=True)


def _close(closed: threading.Event, release: Callable[[], None]) -> None:
    closed.set()
    release()


def _refresh(client: Client, sessions: dict[int, Any], closed: threading.Event) -> None:
    while not closed.wait(REFRESH_SECONDS):
        if ids := list(sessions.values()):
            with suppress(PyMongoError):  # The reader meets any lasting fault itself.
                client.admin.command("refreshSessions", ids)
