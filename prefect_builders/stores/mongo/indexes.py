"""Finding and making the indexes of a MongoDB collection."""

from collections.abc import Sequence
from typing import Any

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.errors import TRANSIENT_CODES

SIMPLE = {"locale": "simple"}


class Indexes:
    """A collection's indexes as they are now. A view, or a login that may not look, has none."""

    def __init__(self, collection: Collection[Document]) -> None:
        self.collection = collection
        try:
            self.all: list[Any] = list(collection.list_indexes())
        except OperationFailure as error:
            _raise_if_transient(error)
            self.all = []

    @property
    def collation(self) -> Document | None:
        """What a write must ask for to match keys exactly; None when that is the default."""
        default = next((index for index in self.all if index["name"] == "_id_"), None)
        return None if default and _is_simple(default) else SIMPLE

    def starting_with(self, fields: Sequence[str], *, simple: bool = True) -> list[Any]:
        """The ordinary indexes that serve any lookup on `fields`."""
        return [
            index
            for index in self.all
            if list(index["key"])[: len(fields)] == list(fields)
            and all(way in (1, -1) for way in index["key"].values())
            and not any("$**" in field for field in index["key"])
            and not (index.get("hidden") or "partialFilterExpression" in index)
            and (not simple or _is_simple(index))
        ]

    def is_unique(self, field: str, *, simple: bool = True) -> bool:
        return any(
            len(index["key"]) == 1 and (index.get("unique") or field == "_id")
            for index in self.starting_with([field], simple=simple)
        )

    def complete(self, fields: Sequence[str]) -> list[Any]:
        """Those of `starting_with` that list every document."""
        return [index for index in self.starting_with(fields) if not index.get("sparse")]

    def ordering(self, by: str, paths: Sequence[str]) -> str | None:
        """The name of an index in order of whole values of `by`; if possible, one with `paths`."""
        candidates = self.complete([by])
        if not candidates:
            return None
        best = min(candidates, key=lambda i: (not set(paths) <= set(i["key"]), len(i["key"])))
        # An index has an entry for each item of a list, and only a query plan tells if it met one.
        find = {"find": self.collection.name, "hint": best["name"], "collation": SIMPLE}
        try:
            plan = self.collection.database.command("explain", find, verbosity="queryPlanner")
        except OperationFailure as error:  # Such as for an index that is still being built.
            _raise_if_transient(error)
            return None
        stages = list(_index_scans(plan.get("queryPlanner", {}).get("winningPlan")))
        lists = (s.get("multiKeyPaths", {}).get(by, s["isMultiKey"]) for s in stages)
        return best["name"] if stages and not any(lists) else None

    def create(self, fields: Sequence[str], **options: Any) -> bool:
        """Try to add an index, under another name if one with other options has the usual one."""
        name = "_".join(f"{field}_1" for field in fields)
        while name in (index["name"] for index in self.all):
            name += "_unique" if options.get("unique") else "_full"
        try:
            self.collection.create_index([(field, 1) for field in fields], name=name, **options)
        except OperationFailure as error:
            _raise_if_transient(error)
            return False
        self.all = Indexes(self.collection).all
        return True


def _is_simple(index: Document) -> bool:
    return bool(index.get("collation", SIMPLE)["locale"] == "simple")


def _index_scans(plan: Any) -> Any:
    if isinstance(plan, dict) and "isMultiKey" in plan:
        yield plan
    elif isinstance(plan, dict | list):
        for part in plan.values() if isinstance(plan, dict) else plan:
            yield from _index_scans(part)


def _raise_if_transient(error: OperationFailure) -> None:
    if error.code in TRANSIENT_CODES:
        raise error
