"""The little that a login with the `read` role can learn of the shards behind mongos."""

from contextlib import suppress
from typing import Any

from bson import ObjectId
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.current import MajorityAfter
from prefect_builders.stores.mongo.errors import raise_if_transient

NO_DATABASE = 26
PROCESS_BYTES = slice(4, 9)
"""These bytes of an ObjectId are the same in all that one process makes."""
NEW_ID: Document = {"$createObjectId": {}}  # since MongoDB 8.3
NEW_ID_BY_SCRIPT: Document = {
    "$function": {"body": "function() { return ObjectId(); }", "args": [], "lang": "js"}
}


def advance_cluster_time(collection: Collection[Document], seconds: float) -> None:
    """Have every shard write a no-op, so that an idle change stream reaches the current time.

    A stream yields nothing until all shards and the config servers have passed an event's time,
    which takes an idle cluster 10 s. A server that is asked to read after a time that it has not
    reached writes a no-op to its oplog, and opening a new stream asks each of them.
    """
    database = collection.database
    name = collection.name
    limit = int(seconds * 1000)
    with suppress(OperationFailure):  # The stream meets any lasting fault itself.
        # This read writes a no-op too, so its time is later than that of any write so far.
        read = database.command(
            "count", name, limit=1, readConcern={"level": "linearizable"}, maxTimeMS=limit
        )
        wait = MajorityAfter(read.get("operationTime")).document
        stream = {
            "aggregate": name,
            "pipeline": [{"$changeStream": {}}],
            "cursor": {"batchSize": 0},
        }
        database.cursor_command(stream | {"readConcern": wait, "maxTimeMS": limit}).close()


def processes(collection: Collection[Document]) -> list[str] | None:
    """Name each mongod process that now leads a shard of the collection, or return None if refused.

    No disk is restored under a running process, so the same names mean the same history. Nothing
    that we may read has them, but each process draws five random bytes when it starts, and puts
    them in the middle of every ObjectId that it makes.
    """
    for new_id in (NEW_ID, NEW_ID_BY_SCRIPT):
        try:
            shards = collection.aggregate([{"$collStats": {}}, {"$project": {"id": new_id}}])
            ids: list[Any] = [shard.get("id") for shard in shards]
        except OperationFailure as error:
            raise_if_transient(error)
            if error.code == NO_DATABASE:
                return []
        else:
            if all(isinstance(each, ObjectId) for each in ids):
                return sorted(each.binary[PROCESS_BYTES].hex() for each in ids)
    return None
