"""`Store`: a collection of documents with a key and a time of last update."""

from __future__ import annotations

import logging
import threading
import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import groupby
from typing import Any, ClassVar, Self

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.bulk import BulkAccess
from prefect_builders.stores.documents.arguments import (
    Criteria,
    Order,
    Properties,
    as_fields,
    keeping,
    projectable,
)
from prefect_builders.stores.documents.codec_options import check_round_trip
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.paths import MISSING, get_path, reach, set_path
from prefect_builders.stores.documents.timestamps import to_datetime, to_exact_datetime
from prefect_builders.stores.documents.validation import check_validator
from prefect_builders.stores.documents.values import Document, both, order_key
from prefect_builders.stores.generations import LIVE
from prefect_builders.stores.last_updated import latest, newer_keys
from prefect_builders.stores.pins import Pin
from prefect_builders.stores.secrets import remember
from prefect_builders.stores.specs import from_spec, to_spec

# For each public method, the members of `BulkAccess` with which our back ends bypass it.
SHORTCUTS = {
    "query": (
        "scan",
        "columns",
        "with_bson",
        "sweep",
        "fetch_encoded",
        "encoded",
        "encoded_by_key",
        "feed",
    ),
    "update": ("put", "replace_if"),
    "remove_docs": ("delete",),
    "sibling": ("generations",),
}


class Store(BulkAccess):
    """A collection of documents, read with MongoDB's query language.

    A subclass implements `name`, `connect`, `close`, `count`, `query`, `update`, `remove_docs`
    and `ensure_index`. To be the target of a template, it implements `sibling` too.

    The public methods are the ones in this class. Those inherited from `BulkAccess` are the
    engine's, and may change between releases.

    Parameters
    ----------
    key
        The field that identifies a document. It may be dotted.
    last_updated_field
        The field that says when a document last changed.
    last_updated_type
        ``"datetime"``, or ``"isoformat"`` if that field holds text.
    validator
        A pydantic model class, or an object with ``is_valid`` and ``validation_errors``, that
        each document must satisfy to be written.
    """

    generation: int = LIVE
    """Which generation of the collection it reads and writes. See `Generations.open`."""
    live: Store | None = None
    """The store that it was opened as a generation of, if that gives its documents an `_id`."""

    _lock: threading.RLock
    _keywords: dict[str, Any]
    _siblings: dict[str, Store]
    _default_sibling: ClassVar[Callable[[str], Store]]  # Supplied by the back end for memory.

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        # These are not set in `__init__`, which unpickling skips and a subclass may call late.
        store = super().__new__(cls)
        store._lock = threading.RLock()
        store._token = uuid.uuid4().hex
        store._keywords = keywords
        store._siblings = {}
        remember(keywords)
        return store

    def __init__(
        self,
        key: str = "task_id",
        last_updated_field: str = "last_updated",
        last_updated_type: Any = "datetime",
        validator: Any = None,
    ) -> None:
        as_fields([key, last_updated_field])  # This refuses anything that is no field name.
        self.key = key
        self.last_updated_field = last_updated_field
        self.last_updated_type = getattr(last_updated_type, "value", last_updated_type)
        if self.last_updated_type not in ("datetime", "isoformat"):
            raise StoreConfigurationError(
                f"last_updated_type must be 'datetime' or 'isoformat', not {last_updated_type!r}"
            )
        check_validator(validator)
        self.validator = validator
        self.logger = logging.getLogger(f"{__package__}.{type(self).__name__}")

    def __init_subclass__(cls) -> None:
        # A user who overrides `query` expects builders to read through it.
        if not cls.__module__.startswith(f"{__package__}."):
            for method in SHORTCUTS.keys() & vars(cls):
                for shortcut in set(SHORTCUTS[method]) - set(vars(cls)):
                    setattr(cls, shortcut, getattr(BulkAccess, shortcut))

    @property
    @abstractmethod
    def name(self) -> str:
        """A short name for messages."""

    @abstractmethod
    def connect(self, force_reset: bool = False) -> None:
        """Connect, or with `force_reset` connect afresh."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the connection. The data stays."""

    @abstractmethod
    def count(self, criteria: Criteria = None) -> int:
        """Return the number of matching documents."""

    @abstractmethod
    def query(
        self,
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[Document]:
        """Yield the matching documents. `properties` is a list of fields or a projection."""

    @abstractmethod
    def update(self, docs: Any, key: str | Sequence[str] | None = None) -> None:
        """Replace or insert documents, matched on `key`: one field or several, or the store's."""

    @abstractmethod
    def remove_docs(self, criteria: Document) -> None:
        """Remove the matching documents."""

    @abstractmethod
    def ensure_index(self, key: str, unique: bool = False) -> bool:
        """Try to index a field, and say whether such an index now exists."""

    def connect_without_creating(self) -> None:
        """Connect, but leave a missing file missing, here and at `connect` until the next `close`.

        A run starts with this, so that a plan writes nothing and a mistyped source is noticed.
        """
        self.connect()

    def query_one(
        self, criteria: Criteria = None, properties: Properties = None, sort: Order = None
    ) -> Document | None:
        """Return the first matching document, or None."""
        docs = self.query(criteria=criteria, properties=properties, sort=sort, limit=1)
        return next(iter(docs), None)

    def distinct(self, field: str, criteria: Criteria = None, all_exist: bool = False) -> list[Any]:
        """Return the distinct values of a field, counting each item of a list as a value.

        With `all_exist`, a matching document that lacks the field is an error.
        """
        if all_exist:
            self._require(field, criteria)
        parts = as_fields([field])[0].split(".")
        values: dict[Any, Any] = {}
        for doc in self.query(criteria=criteria, properties=projectable([field])):
            for found in reach(doc, parts):
                members = found if isinstance(found, list) else [found]
                for value in members:
                    if value is not MISSING:
                        values.setdefault(order_key(value), value)
        return [values[key] for key in sorted(values)]

    def _require(self, field: str, criteria: Criteria) -> None:
        if lacking := self.count(both(criteria, {field: {"$exists": False}})):
            raise StoreConfigurationError(f"{self.name}: {lacking} documents lack {field!r}")

    def groupby(
        self,
        keys: str | Sequence[str],
        criteria: Criteria = None,
        properties: Properties = None,
        sort: Order = None,
        skip: int = 0,
        limit: int = 0,
    ) -> Iterator[tuple[Document, list[Document]]]:
        """Group what `query` gives for the same arguments, as pairs of shared values and members.

        Groups come in the order of their values, and members in the order of `sort`.
        """
        fields = as_fields(keys)

        def values(doc: Document) -> list[Any]:
            # A missing field sorts before null, and forms a group of its own.
            found = (get_path(doc, field, MISSING) for field in fields)
            return [() if value is MISSING else order_key(value) for value in found]

        docs = self.query(criteria, keeping(properties, fields), sort=sort, skip=skip, limit=limit)
        ordered = sort_on_disk(docs, values, size=lambda doc: len(to_bson(doc, repr, self.codec)))
        for _, group in groupby(ordered, values):
            members = list(group)
            shared: Document = {}
            for field in fields:
                if (value := get_path(members[0], field, MISSING)) is not MISSING:
                    set_path(shared, field, value)
            yield shared, members

    @property
    def last_updated(self) -> datetime:
        """The latest time of update in the store, or `datetime.min` if it is empty."""
        return latest(self)

    def newer_in(
        self, target: Any, criteria: Criteria = None, exhaustive: bool = False
    ) -> list[Any]:
        """Return the keys of the documents in `target` that match `criteria` and are newer.

        Newer than this store's `last_updated`; or, if `exhaustive`, than this store's document
        with the same key, or without one here.
        """
        return newer_keys(self, target, criteria, exhaustive)

    def sibling(self, suffix: str, key: str) -> Store:
        """Return a store beside this one, for bookkeeping. Only a write creates it.

        It must last as long as this store's documents do, and be another one for each `suffix`.
        """
        with self._lock:
            if suffix not in self._siblings:
                self._siblings[suffix] = self._new_sibling(suffix)
            self._siblings[suffix].key = key
            return self._siblings[suffix]

    def _new_sibling(self, suffix: str) -> Store:
        """Make a sibling. By default it is in memory, and lasts as long as this object."""
        return Store._default_sibling(suffix)

    def pin(self) -> Pin | None:
        """Return a pin for the collection that has this store's name now, if it can be pinned."""
        return None

    def side_suffixes(self) -> list[str]:
        """Return the suffix of each side store that exists beside a live store, in any generation.

        The side stores of side stores are listed too, with a dot between the parts of the suffix.
        """
        suffixes = []
        for suffix, side in self._siblings.items():
            suffixes.append(suffix)
            suffixes += [f"{suffix}.{inner}" for inner in side.side_suffixes()]
        return suffixes

    def side_store(self, suffix: str) -> Store:
        """Return the store for one of `side_suffixes`, to be copied or dropped as a whole."""
        store = self
        for part in suffix.split("."):
            store = store._siblings.get(part) or store.sibling(part, "_id")
        return store

    def check_as_target(self) -> None:
        """Raise `StoreConfigurationError` if a template's records would not be safe here."""
        check_round_trip(self.codec, self.name)
        if self.in_memory:
            return
        with closing(self.sibling("_manifest", "owner")) as records:
            if records.in_memory:
                raise StoreConfigurationError(
                    f"{self.name} has no place for a builder's records, so its failed items and "
                    "paid results would be forgotten when this process ends. Give its class the "
                    "method `def sibling(self, suffix, key): return SQLiteStore('records.db', "
                    "f'{self.name}.{suffix}', key=key)`, or one that returns a MongoStore. If its "
                    "own documents end with the process too, give it `in_memory = True`."
                )

    @property
    def _lu_func(self) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """The conversions from a stored time to a datetime and back, which maggma's code calls."""
        if self.last_updated_type == "isoformat":
            return to_datetime, lambda time: to_datetime(time).isoformat(timespec="milliseconds")
        return (lambda time: time), (lambda time: time)

    def _with_time(self, doc: Document) -> Document:
        """Turn the time of last update in a document that was read from JSON into a datetime."""
        stamp = get_path(doc, self.last_updated_field)
        if isinstance(stamp, str) and self.last_updated_type == "datetime":
            with suppress(ValueError):  # It stays text, for whoever needs the time to report.
                set_path(doc, self.last_updated_field, to_exact_datetime(stamp))
        return doc

    def as_dict(self) -> dict[str, Any]:
        """Return the store as a monty spec. Passwords are masked; references to them are kept."""
        return to_spec(self, self._keywords)

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        """Make the store that a spec describes."""
        return from_spec(cls, d)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_token")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        remember(self._keywords)

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Store):
            return NotImplemented
        same_field = self.last_updated_field == other.last_updated_field
        return same_field and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, key={self.key!r})"
