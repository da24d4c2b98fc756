"""A live client, and cursors on it that outlast a slow reader."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pymongo
from pymongo.client_session import ClientSession
from pymongo.errors import PyMongoError

from prefect_builders.stores.documents.values import Document

REFRESH_SECONDS = 300.0

Client = pymongo.MongoClient[Document]


class Connection:
    """Keeps the sessions of open cursors alive, and calls `release` when closed or dropped.

    The server drops an idle cursor after 10 minutes, unless it belongs to a session, and an idle
    session after 30. `noCursorTimeout` does not prevent the latter, and Atlas may refuse it.
    """

    def __init__(self, client: Client, release: Callable[[], None]) -> None:
        self.client = client
        # A lone server confirms a write before it is on disk, so a crash could lose work that a
        # run has reported as done. Replica sets wait for the journal by default.
        servers = client.topology_description.server_descriptions().values()
        alone = any(server.server_type_name == "Standalone" for server in servers)
        self.write_concern = (
            pymongo.WriteConcern(j=True) if alone and not client.write_concern.document else None
        )
        self._sessions: dict[int, Any] = {}
        closed = threading.Event()
        # Neither refers to `self`, so that a connection that nobody closed is still collected.
        self.close = weakref.finalize(self, _close, closed, release)
        arguments = (client, self._sessions, closed)
        threading.Thread(
            target=_refresh, args=arguments, name="mongo-sessions", daemon=True
        ).start()

    @contextmanager
    def session(self) -> Iterator[ClientSession]:
        with self.client.start_session(causal_consistency=False) as session:
            self._sessions[id(session)] = session.session_id
            try:
                yield session
            finally:
                del self._sessions[id(session)]


def _close(closed: threading.Event, release: Callable[[], None]) -> None:
    closed.set()
    release()


def _refresh(client: Client, sessions: dict[int, Any], closed: threading.Event) -> None:
    while not closed.wait(REFRESH_SECONDS):
        if ids := list(sessions.values()):
            with suppress(PyMongoError):  # The reader meets any lasting fault itself.
                client.admin.command("refreshSessions", ids)
