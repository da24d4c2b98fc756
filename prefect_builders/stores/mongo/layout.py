"""All that a MongoDB collection has beside its documents: options, indexes and shard key."""

from __future__ import annotations

from functools import cached_property

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.current import plain
from prefect_builders.stores.mongo.errors import UNAUTHORIZED, raise_if_transient, unless_refused
from prefect_builders.stores.mongo.indexes import OUR_FIELDS, OUR_PREFIX, SIMPLE

NO_VALIDATION = {"validator": {}, "validationLevel": "strict", "validationAction": "error"}
NO_PRE_IMAGES = {"changeStreamPreAndPostImages": {"enabled": False}}
_CHANGEABLE = NO_VALIDATION | NO_PRE_IMAGES
"""The options that a collection's owner can change later, with their defaults."""
_UNCOPYABLE = {
    "capped": "it is capped",
    "encryptedFields": "it has encrypted fields",
    "timeseries": "it is a time series",
    "viewOn": "it is a view",
}
_NOT_OF_A_DEFINITION = ("v", "ns", "background")


class Layout:
    """A collection's layout as it is now. One that does not exist has no options and no indexes."""

    def __init__(self, collection: Collection[Document], connection: Connection) -> None:
        self.collection = collection
        self._connection = connection
        self._database = collection.database
        entry = next(self._database.list_collections(filter={"name": collection.name}), None)
        self.exists = entry is not None
        self.options: Document = dict(entry["options"]) if entry else {}

    @property
    def validation(self) -> Document:
        """The collection's validator, or an empty query if it has none."""
        return dict(self.options.get("validator", {}))

    @cached_property
    def indexes(self) -> list[Document]:
        """The definition of each index but that of `_id`, as `createIndexes` takes it."""
        definitions = []
        for index in self.collection.list_indexes():
            if index["name"] == "_id_" or index.get("clustered"):
                continue
            definition = {name: index[name] for name in index if name not in _NOT_OF_A_DEFINITION}
            if "collation" in self.options:  # or the new index would take the collection's
                definition.setdefault("collation", SIMPLE)
            definitions.append(definition)
        return definitions

    @cached_property
    def sharding(self) -> Document | None:
        """The `key` and `unique` with which the collection is sharded, or None if it is not."""
        if not (self.exists and self._connection.is_router):
            return None
        if not self._database.command("collStats", self.collection.name).get("sharded"):
            return None
        entry = self._database.client["config"]["collections"].find_one(self.collection.full_name)
        assert entry is not None, "the config servers list every sharded collection"
        return {"key": entry["key"], "unique": entry.get("unique", False)}

    def obstacle(self) -> str:
        """Return why another collection could not take this one's place, or empty text."""
        for option, reason in _UNCOPYABLE.items():
            if self.options.get(option):
                return reason
        with unless_refused():  # Only a server with Atlas Search knows the command.
            if self.exists and list(plain(self.collection).list_search_indexes()):
                return "it has search indexes, which would be empty after the swap"
        try:
            tags = self._database.client["config"]["tags"]
            if self.sharding and tags.find_one({"ns": self.collection.full_name}):
                return "it is sharded into zones"
        except OperationFailure as error:
            if error.code != UNAUTHORIZED:
                raise
            return "the login may not read its shard key, which the clusterManager role allows"
        return ""

    def create(self, new: Collection[Document], indexes: list[Document]) -> Layout:
        """Make an empty collection with the same options and shard key, and return its layout.

        A sharded one gets these indexes at once, as one of them may be that of the shard key.
        """
        self._database.command("create", new.name, **self.options)
        layout = Layout(new, self._connection)
        if self.sharding:
            layout.add_indexes(indexes)
            admin = self._database.client.admin
            admin.command("shardCollection", new.full_name, **self.sharding, collation=SIMPLE)
        return layout

    def add_indexes(self, indexes: list[Document]) -> None:
        """Build those of the indexes that the collection lacks, in one pass over its documents."""
        if not indexes:
            return
        # By default the primary waits for every member, even one that is down.
        quorum: Document = {"commitQuorum": 1} if self._connection.replicates else {}
        self._database.command("createIndexes", self.collection.name, indexes=indexes, **quorum)

    def catch_up_with(self, live: Layout) -> list[str]:
        """Take on the owner's indexes and options from `live`. Return what could not be taken."""
        if not live.exists:
            return []
        problems = []
        if obstacle := live.obstacle():
            problems.append(f"{obstacle}.")
        if live.options.get("collation") != self.options.get("collation"):
            problems.append("it has another collation now.")
        if live.sharding != self.sharding:
            problems.append("it is sharded in another way now.")
        for index in live.indexes:
            if not (is_ours(index) or index in self.indexes):
                problems += self._take_index(index)
        return problems + self._take_options(live)

    def _take_index(self, index: Document) -> list[str]:
        try:
            for own in self.indexes:
                if own["name"] == index["name"]:  # Its owner has changed it.
                    self.collection.drop_index(own["name"])
            self.add_indexes([index])
        except OperationFailure as error:
            raise_if_transient(error)
            reason = (error.details or {}).get("codeName", error.code)
            return [f"its index {index['name']} cannot be built ({reason})."]
        return []

    def _take_options(self, live: Layout) -> list[str]:
        wanted = {name: live.options.get(name, default) for name, default in _CHANGEABLE.items()}
        changes = {
            name: value
            for name, value in wanted.items()
            if value != self.options.get(name, _CHANGEABLE[name])
        }
        if not changes:
            return []
        is_enforced = wanted["validationAction"] != "warn" and wanted["validationLevel"] != "off"
        if live.validation and is_enforced and self._has_invalid(live.validation):
            return ["some documents do not satisfy its new validator."]
        try:
            self._database.command("collMod", self.collection.name, **changes)
        except OperationFailure as error:
            if error.code != UNAUTHORIZED:
                raise
            return [f"its {', '.join(changes)} has changed, and the login may not use collMod."]
        return []

    def _has_invalid(self, validator: Document) -> bool:
        return self.collection.find_one({"$nor": [validator]}, ["_id"]) is not None


def has_marks(index: Document) -> bool:
    """Return whether an index is one of those that runs keep on the documents' marks."""
    return any(field.startswith(OUR_FIELDS) for field in index["key"])


def is_ours(index: Document) -> bool:
    """Return whether a run made an index, and not the collection's owner."""
    return has_marks(index) or index["name"].startswith(OUR_PREFIX)
