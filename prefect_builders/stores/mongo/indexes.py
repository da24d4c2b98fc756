"""Finding and making the indexes of a MongoDB collection.

Keys are exact, so they are ordered and written under the simple collation. Queries are not: they
use the collection's own. A collection that has one therefore gets an index of each kind.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from pymongo import IndexModel
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.mongo.connection import Connection
from prefect_builders.stores.mongo.errors import OUTSIDE_STABLE_API, TRANSIENT_CODES, unless_refused

SIMPLE = {"locale": "simple"}
UNKNOWN: Document = {"locale": None}


class Indexes:
    """A collection's indexes as they are now. A view, or a login that may not look, has none."""

    def __init__(self, collection: Collection[Document], connection: Connection) -> None:
        self.collection, self.connection = collection, connection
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
        """The ordinary indexes that serve any lookup on `fields`, under one collation or any."""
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

    def complete(self, fields: Sequence[str]) -> list[Any]:
        """Those of `starting_with` that list every document."""
        found = self.starting_with(fields)
        return [i for i in found if not (i.get("sparse") or "partialFilterExpression" in i)]

    def ordering(self, by: str, paths: Sequence[str]) -> str | None:
        """The name of an index in order of whole values of `by`; if possible, one with `paths`."""
        candidates = self.complete([by])
        if not candidates:
            return None
        best = min(candidates, key=lambda i: (not set(paths) <= set(i["key"]), len(i["key"])))
        # An index has an entry for each item of a list, and only a query plan tells if it met one.
        scans = [stage for stage in self.plan(hint=best["name"]) if "isMultiKey" in stage]
        lists = (scan.get("multiKeyPaths", {}).get(by, scan["isMultiKey"]) for scan in scans)
        return best["name"] if scans and not any(lists) else None

    def plan(self, **options: Any) -> list[Document]:
        """The stages of a `find`. There are none if, say, its index is still being built."""
        find = {"find": self.collection.name, **options}
        with unless_refused():
            plan = self.collection.database.command("explain", find, verbosity="queryPlanner")
            return list(_stages(plan.get("queryPlanner", {}).get("winningPlan")))
        return []

    def ensure(self, field: str, unique: bool = False) -> bool:
        """Try to have an index that serves queries, which use the collection's collation."""
        if unique:
            return self.is_unique(field, None) or self._create([field], unique=True)
        return bool(self.starting_with([field], self.default_collation)) or self._create([field])

    def create_exact(self, fields: Sequence[str], **options: Any) -> bool:
        return self._create(fields, **options, **({"collation": SIMPLE} if self.exact else {}))

    def create_unique(self, field: str) -> bool:
        """Try to make a key unique. Documents without it do not count as duplicates."""
        return self.create_exact([field], unique=True, sparse=True)

    def _create(self, fields: Sequence[str], **options: Any) -> bool:
        """Try to add an index, under another name if one with other options has the usual one."""
        name = "_".join(f"{field}_1" for field in fields)
        while name in (index["name"] for index in self.all):
            name += "_unique" if options.get("unique") else "_full"
        model = IndexModel([(field, 1) for field in fields], name=name, **options)
        try:
            self._send(model)
        except OperationFailure as error:
            if error.code in TRANSIENT_CODES:
                raise
            if error.code == OUTSIDE_STABLE_API and options.pop("sparse", False):
                return self._create(fields, **options, partialFilterExpression=_having(fields[0]))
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
