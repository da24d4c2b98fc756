"""The parts of MongoDB's replies on which a change feed rests, checked for their shape.

Other products speak MongoDB's protocol and fill these in differently. A feed that misread one
could miss a change, so any shape but MongoDB's own raises `UnknownReply`.
"""

import re
from typing import Any, NamedTuple, TypeVar

from bson import Timestamp
from pymongo.database import Database

from prefect_builders.stores.documents.paths import MISSING, get_path
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.errors import unless_refused

T = TypeVar("T")
# A resume token is hexadecimal text. It begins with the type byte of a timestamp, and its value.
TOKEN_START = re.compile(r"82([0-9A-F]{8})([0-9A-F]{8})", re.IGNORECASE)
EDITS = ("update", "replace")
WRITES = ("insert", *EDITS, "delete")


class UnknownReply(Exception):
    """A reply is not shaped like MongoDB's. The message is a reason for having no feed."""

    def __init__(self, part: str) -> None:
        super().__init__(f"its server's {part} is not like MongoDB's")


class LastWrite(NamedTuple):
    """The latest write of a replica set's member, as its reply to `hello` gives it."""

    time: Timestamp
    majority_time: Timestamp
    term: int
    process: Any


def hello(database: Database[Document]) -> Document:
    """Return the server's reply to `hello`. It is empty if the server lacks that command."""
    with unless_refused():
        return database.command("hello")
    return {}


def is_router(hello: Document) -> bool:
    """Return whether the reply to `hello` came from mongos."""
    return bool(hello.get("msg") == "isdbgrid")


def last_write(hello: Document) -> LastWrite:
    time = _field(hello, "lastWrite.opTime.ts", Timestamp, "hello")
    majority_time = time
    if "majorityOpTime" in hello["lastWrite"]:
        majority_time = _field(hello, "lastWrite.majorityOpTime.ts", Timestamp, "hello")
    term = _field(hello, "lastWrite.opTime.t", int, "hello")
    process = _field(hello, "topologyVersion.processId", object, "hello")
    return LastWrite(time, majority_time, term, process)


def time_of_token(token: Any) -> Timestamp:
    """Return the cluster time up to which a change stream has reported everything."""
    start = TOKEN_START.match(_field(token or {}, "_data", str, "resume token"))
    if start is None:
        raise UnknownReply("resume token")
    return Timestamp(int(start[1], 16), int(start[2], 16))


def time_of_event(event: Document) -> Timestamp:
    return _field(event, "clusterTime", Timestamp, "change event")


def kind_of_event(event: Document) -> str:
    return _field(event, "operationType", str, "change event")


def id_of_event(event: Document) -> Any:
    """Return the `_id` of the document that an event says was written."""
    return _field(event, "documentKey._id", object, "change event")


def _field(reply: Document, path: str, kind: type[T], part: str) -> T:
    value = get_path(reply, path, MISSING)
    if value is MISSING or not isinstance(value, kind):
        raise UnknownReply(part)
    return value
