"""Comparing stores by their documents' times of last update."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.arguments import Criteria, projectable
from prefect_builders.stores.documents.paths import MISSING, get_path
from prefect_builders.stores.documents.timestamps import remainder, to_datetime
from prefect_builders.stores.documents.values import both, order_key


class DatedStore(Protocol):
    """The members that these functions need of a store, which may be another library's."""

    key: str
    last_updated_field: str
    last_updated_type: Any

    @property
    def name(self) -> str: ...

    @property
    def last_updated(self) -> datetime: ...

    def count(self, criteria: Criteria = None) -> int: ...

    def query(self, criteria: Criteria = None, properties: Any = None) -> Iterator[Any]: ...

    def query_one(self, *, properties: Any = None, sort: Any = None) -> Any: ...


class _Dated(NamedTuple):
    """A document's key and its time of last update, both as a datetime and as it is stored."""

    key: Any
    time: datetime | None
    stored: Any


def latest(store: DatedStore) -> datetime:
    """Return the latest time of update in the store, or `datetime.min` if it is empty."""
    field = store.last_updated_field
    top = store.query_one(properties=[field], sort={field: -1})
    if top is None:
        return datetime.min
    value = get_path(top, field, MISSING)
    if value is MISSING and not store.count({field: {"$exists": True}}):
        raise StoreConfigurationError(
            f"{store.name}: no document has the field {field!r}. "
            "Set last_updated_field= on the store."
        )
    if isinstance(value, datetime) and store.last_updated_type == "datetime":
        return to_datetime(value)
    # Text with offsets or without padding does not sort in order of time.
    times = (dated.time for dated in _dated(store, None) if dated.time)
    return max(times, default=datetime.min)


def newer_keys(
    store: DatedStore, other: DatedStore, criteria: Criteria, exhaustive: bool
) -> list[Any]:
    """Return the distinct keys of the documents in `other` that are newer, for `Store.newer_in`."""
    if exhaustive:
        newer = _newer_than_their_copies(store, other, criteria)
    else:
        newer = _newer_than(store.last_updated, other, criteria)
    distinct = {order_key(dated.key): dated.key for dated in newer if dated.key is not None}
    return list(distinct.values())


def _newer_than(since: datetime, store: DatedStore, criteria: Criteria) -> Iterator[_Dated]:
    kind = getattr(store.last_updated_type, "value", store.last_updated_type)
    if kind == "datetime":
        # The database leaves out the old dates. Times in other forms are compared below.
        criteria = both(criteria, {store.last_updated_field: {"$not": {"$lte": since}}})
    return (dated for dated in _dated(store, criteria) if dated.time and dated.time > since)


def _newer_than_their_copies(
    copies: DatedStore, store: DatedStore, criteria: Criteria
) -> Iterator[_Dated]:
    by_key = {order_key(copy.key): copy for copy in _dated(copies, None)}
    for dated in _dated(store, criteria):
        copy = by_key.get(order_key(dated.key))
        if copy is None or _is_later(dated, copy):
            yield dated


def _is_later(one: _Dated, other: _Dated) -> bool:
    if one.time is None or other.time is None:
        return False
    # A copy in another form, such as a date made from text, may have lost its remainder.
    if one.time == other.time and type(one.stored) is type(other.stored):
        return remainder(one.stored) > remainder(other.stored)
    return one.time > other.time


def _dated(store: DatedStore, criteria: Criteria) -> Iterator[_Dated]:
    field = store.last_updated_field
    for doc in store.query(criteria=criteria, properties=projectable([store.key, field])):
        key = get_path(doc, store.key)
        stored = get_path(doc, field)
        try:
            time = None if stored is None else to_datetime(stored)
        except ValueError as error:
            raise StoreConfigurationError(f"{store.name}: {field} of {key!r}: {error}") from None
        yield _Dated(key, time, stored)
