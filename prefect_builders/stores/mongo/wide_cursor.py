"""A change stream on several collections of a replica set, read one reply at a time.

pymongo's own stream fixes how long the server waits for an event, and resumes after a fault
without saying so. This one is told the wait at each call, and any fault ends it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import pymongo
from bson import Int64, Timestamp
from pymongo.database import Database
from pymongo.errors import PyMongoError

from prefect_builders import limits
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo import replies
from prefect_builders.stores.mongo.write_log import Namespace

FIELDS = {"documentKey._id": 1, "operationType": 1, "clusterTime": 1, "ns": 1, "to": 1}
CLOSE_SECONDS = 1


class Reply(NamedTuple):
    """Some events, and the time that the server has got to. More may follow for that very time."""

    events: list[Document]
    at: Timestamp


class WideCursor:
    """A cursor on the changes of one database, or of all of them if that is `admin`.

    The database's codec decodes the events. One thread at a time may call `select` and `next`.
    """

    def __init__(self, database: Database[Document], start: Timestamp) -> None:
        self._database = database
        self._session = database.client.start_session(causal_consistency=False)
        self._start: Document = {"startAtOperationTime": start}
        self._id = Int64(0)
        self.at = start

    def select(self, namespaces: Collection[Namespace]) -> None:
        """Report these collections' changes from now on, going on from the last reply."""
        options = dict(self._start)
        if self._database.name == "admin":
            options["allChangesForCluster"] = True
        pipeline = [{"$changeStream": options}, {"$match": _any_of(namespaces)}]
        command = {
            "aggregate": 1,
            "pipeline": [*pipeline, {"$project": FIELDS}],
            "cursor": {"batchSize": 0},
        }
        self.kill()
        self._id = Int64(self._ask(command)["id"])

    def next(self, seconds: float) -> Reply:
        """Return the next events. If there are none, the server waits `seconds` for one."""
        command = {
            "getMore": self._id,
            "collection": "$cmd.aggregate",
            "batchSize": limits.SCAN_BATCH,
            "maxTimeMS": max(1, int(seconds * 1000)),
        }
        cursor = self._ask(command)
        if not cursor["id"]:
            raise EOFError("the server has ended the change stream")
        token = cursor.get("postBatchResumeToken")
        self.at = replies.time_of_token(token)
        self._start = {"resumeAfter": token}
        return Reply(cursor["nextBatch"], self.at)

    def _ask(self, command: Document) -> Document:
        codec = self._database.codec_options
        reply = self._database.command(command, session=self._session, codec_options=codec)
        cursor: Document = reply["cursor"]
        return cursor

    def kill(self) -> None:
        """Have the server drop the cursor. Any thread may call it, which interrupts `next`."""
        if self._id:
            with suppress(PyMongoError), pymongo.timeout(CLOSE_SECONDS):
                self._database.command("killCursors", "$cmd.aggregate", cursors=[self._id])


def _any_of(namespaces: Collection[Namespace]) -> Document:
    """Return the filter for these collections' events. Any rename may replace one of them."""
    by_database = defaultdict[str, list[str]](list)
    for database, collection in namespaces:
        by_database[database].append(collection)
    own = [{"ns.db": name, "ns.coll": {"$in": names}} for name, names in by_database.items()]
    return {"$or": [*own, {"operationType": "rename"}]}
