"""What mongos lets a login with the `read` role know of the shards behind it."""

from contextlib import suppress
from typing import Any

from bson import ObjectId
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.current import MajorityAfter
from prefect_builders.stores.mongo.errors import raise_if_transient

NO_DATABASE = 26
NEW_ID: Document = {"$createObjectId": {}}  # since MongoDB 8.3
NEW_ID_BY_SCRIPT: Document = {
    "$function": {"body": "function() { return ObjectId(); }", "args": [], "lang": "js"}
}


def hurry(collection: Collection[Document], seconds: float) -> None:
    """Have every shard and the config servers pass the present, which when idle takes them 10 s.

    A change stream yields nothing until all have. A server that is asked to read after a time that
    it has not reached writes an empty entry to its oplog, and a new stream asks each of them.
    """
    database, name, limit = collection.database, collection.name, int(seconds * 1000)
    with suppress(OperationFailure):  # The stream meets any lasting fault itself.
        # This read writes such an entry too, so its time is later than that of any write so far.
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
    """A name for each mongod process that now leads a shard of the collection. None if refused.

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
                return sorted(each.binary[4:9].hex() for each in ids)
    return None
