"""Finding and making the indexes of a MongoDB collection.

Keys are exact, so they are ordered and written under the simple collation. Queries are not: they
use the collection's own. A collection that has one therefore gets an index of each kind.

MongoDB refuses an index that differs from another only in its name, or that has another's name.
So an index that nobody asked for has a name and a form that the application is not likely to use.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from pymongo import IndexModel
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.errors import (
    OUTSIDE_STABLE_API,
    raise_if_transient,
    unless_refused,
)

SIMPLE = {"locale": "simple"}
UNKNOWN: Document = {"locale": None}
OUR_PREFIX = "builders_"
OUR_FIELDS = "_build."


class Indexes:
    """A collection's indexes as they are now. A view, or a login that may not look, has none."""

    def __init__(self, collection: Collection[Document], connection: Connection) -> None:
        self.collection = collection
        self.connection = connection
        self.all = self._list()
        self.refusal = ""
        """What the server said when it last refused to create an index."""

    def _list(self) -> list[Any]:
        with unless_refused():
            return list(self.collection.list_indexes())
        return []

    @cached_property
    def default_collation(self) -> Document:
        for index in self.all:
            if index["name"] == "_id_":
                return _collation(index)
        with unless_refused():
            found = self.collection.database.list_collections(filter={"name": self.collection.name})
            return _collation(next(found, {}).get("options", {}))
        return UNKNOWN

    @property
    def exact(self) -> Document | None:
        """The collation to ask for to match keys exactly, or None if that is the default."""
        return None if self.default_collation == SIMPLE else SIMPLE

    def starting_with(
        self, fields: Sequence[str], collation: Document | None = SIMPLE
    ) -> list[Any]:
        """Return the ordinary indexes that serve searches on `fields`, in one collation or any."""
        return [
            index
            for index in self.all
            if list(index["key"])[: len(fields)] == list(fields)
            and all(way in (1, -1) for way in index["key"].values())
            and not any("$**" in field for field in index["key"])
            and not index.get("hidden")
            and index.get("partialFilterExpression") in (None, _having(fields[0]))
            and collation in (None, _collation(index))
        ]

    def is_unique(self, field: str, collation: Document | None = SIMPLE) -> bool:
        return any(
            len(index["key"]) == 1 and (index.get("unique") or field == "_id")
            for index in self.starting_with([field], collation)
        )

    def listing_all_documents(self, fields: Sequence[str]) -> list[Any]:
        """Return the indexes that start with `fields` and list every document."""
        return [
            index
            for index in self.starting_with(fields)
            if not index.get("sparse") and "partialFilterExpression" not in index
        ]

    def ordering(self, by: str, paths: Sequence[str]) -> str | None:
        """Name an index in the order of whole values of `by`, if possible one with `paths`."""
        candidates = self.listing_all_documents([by])
        if not candidates:
            return None
        covering = [index for index in candidates if set(paths) <= set(index["key"])]
        best = min(covering or candidates, key=lambda index: len(index["key"]))
        # An index has an entry for each item of a list, and only a query plan tells if it met one.
        scans = [stage for stage in self.plan(hint=best["name"]) if "isMultiKey" in stage]
        lists = (scan.get("multiKeyPaths", {}).get(by, scan["isMultiKey"]) for scan in scans)
        return best["name"] if scans and not any(lists) else None

    def plan(self, **options: Any) -> list[Document]:
        """Return the stages of a `find`. There are none if, say, its index is still being built."""
        find = {"find": self.collection.name, **options}
        with unless_refused():
            plan = self.collection.database.command("explain", find, verbosity="queryPlanner")
            return list(_stages(plan.get("queryPlanner", {}).get("winningPlan")))
        return []

    def would_scan(self, fields: Sequence[str]) -> bool:
        """Say whether the server plans to read every document to find values of these fields."""
        stages = self.plan(filter={field: {"$in": ["a", "b"]} for field in fields})
        return any(stage["stage"] == "COLLSCAN" for stage in stages)

    def belong_to_a_target(self) -> bool:
        """Say whether a builder has indexed its marks here, so that the collection is ours."""
        return any(field.startswith(OUR_FIELDS) for index in self.all for field in index["key"])

    def belong_to_an_application(self) -> bool:
        """Whether this is an ordinary collection, in which no builder has indexed its marks."""
        has_id_index = any(index["name"] == "_id_" for index in self.all)
        return has_id_index and not self.belong_to_a_target()

    def ensure(self, field: str, unique: bool = False) -> bool:
        """Try to have the index that a user asks for, under its usual name."""
        if unique:
            return self.is_unique(field, None) or self._create([field], unique=True)
        found = self.starting_with([field], self.default_collation)
        if any(not index["name"].startswith(OUR_PREFIX) for index in found):
            return True
        return self._create([field])

    def ensure_for_readers(self, pattern: Sequence[tuple[str, int]]) -> str:
        """Try to have an index with just these fields and directions. Return any refusal.

        One that the application has made will do, whatever its options.
        """
        for index in self.all:
            is_alike = list(index["key"].items()) == list(pattern)
            if is_alike and not index["name"].startswith(OUR_PREFIX):
                return ""
        try:
            self._send(IndexModel(list(pattern)))
        except OperationFailure as error:
            raise_if_transient(error)
            return str((error.details or {}).get("errmsg", error))
        return ""

    def ensure_for_queries(self, field: str) -> None:
        """Try to have an index that serves queries, which use the collection's collation."""
        if not self.starting_with([field], self.default_collation):
            self._create_unasked([field])

    def create_exact(self, fields: Sequence[str], **options: Any) -> bool:
        """Try to add an index that serves exact matches."""
        if self.exact:
            options["collation"] = SIMPLE
        return self._create_unasked(fields, **options)

    def create_unique(self, field: str) -> bool:
        """Try to make a key unique. Documents without it do not count as duplicates."""
        return self.create_exact([field], unique=True, sparse=True)

    def _create_unasked(self, fields: Sequence[str], **options: Any) -> bool:
        """Try to add an index in a form that will not conflict with one of the application's."""
        if any(field.startswith(OUR_FIELDS) for field in fields):
            return self._create(fields, **options)
        if not options.get("unique"):  # A unique index stands apart by being sparse.
            fields = with_id(fields)
        return self._create(fields, OUR_PREFIX, **options)

    def _create(self, fields: Sequence[str], prefix: str = "", **options: Any) -> bool:
        """Try to add an index, under another name if one with other options has the usual one."""
        name = prefix + "_".join(f"{field}_1" for field in fields)
        while name in (index["name"] for index in self.all):
            name += "_unique" if options.get("unique") else "_full"
        model = IndexModel([(field, 1) for field in fields], name=name, **options)
        try:
            self._send(model)
        except OperationFailure as error:
            raise_if_transient(error)
            if error.code == OUTSIDE_STABLE_API and options.pop("sparse", False):
                options["partialFilterExpression"] = _having(fields[0])
                return self._create(fields, prefix, **options)
            self.refusal = (error.details or {}).get("errmsg", "")
            return False
        self.all = self._list()
        return True

    def _send(self, model: IndexModel) -> None:
        if self.connection.replicates:
            try:  # By default the primary waits for every member, even one that is down.
                self.collection.create_indexes([model], commitQuorum=1)
                return
            except OperationFailure as error:  # Imitations of MongoDB lack the option.
                if "commitQuorum" not in str(error):
                    raise
        self.collection.create_indexes([model])


def with_id(fields: Sequence[str]) -> list[str]:
    """Return the fields of an index that can exist beside one on `fields`, and does its work."""
    return list(dict.fromkeys([*fields, "_id"]))


def _collation(options: Any) -> Document:
    collation = options.get("collation", SIMPLE)
    return SIMPLE if collation["locale"] == "simple" else dict(collation)


def _having(field: str) -> Document:
    return {field: {"$exists": True}}


def _stages(plan: Any) -> Iterator[Document]:
    if isinstance(plan, dict) and "stage" in plan:
        yield plan
    if isinstance(plan, dict | list):
        for part in plan.values() if isinstance(plan, dict) else plan:
            yield from _stages(part)
