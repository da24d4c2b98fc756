"""Reading a collection as it was at one cluster time, which a replica set can for some minutes."""

from __future__ import annotations

from bson import Timestamp
from pymongo.collection import Collection
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from prefect_builders.stores.documents.values import Document

MAJORITY_WAIT_MILLISECONDS = 5_000


class _SnapshotConcern(ReadConcern):
    """pymongo's own snapshots belong to one session, and a run's workers have to share theirs."""

    def __init__(self, moment: Timestamp) -> None:
        super().__init__("snapshot")
        self._moment = moment

    @property
    def document(self) -> Document:
        return {"level": "snapshot", "atClusterTime": self._moment}


def as_of(collection: Collection[Document], moment: Timestamp) -> Collection[Document]:
    """Return the collection with reads that see it as it was at `moment`."""
    return collection.with_options(read_concern=_SnapshotConcern(moment))


def present_moment(collection: Collection[Document]) -> Timestamp | None:
    """Return a time that follows every write so far, or None if the server cannot read at it."""
    try:
        # A count goes to every shard, so its answer has the time of the latest of them.
        answer = collection.database.command("count", collection.name, limit=1)
        moment: Timestamp | None = answer.get("operationTime")
        if moment:
            as_of(collection, moment).find_one({}, ["_id"], max_time_ms=MAJORITY_WAIT_MILLISECONDS)
    except OperationFailure:  # as for a capped collection, or a set that has lost its majority
        return None
    return moment
