"""Comparing stores by their documents' times of last update."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Protocol

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.arguments import Criteria, projectable
from prefect_builders.stores.documents.paths import MISSING, get_path
from prefect_builders.stores.documents.timestamps import remainder, to_datetime
from prefect_builders.stores.documents.values import both, order_key


class DatedStore(Protocol):
    """What is needed of a store, which may be another library's."""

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


def latest(store: DatedStore) -> datetime:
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
    return max((time for _, time, _ in _times(store, None) if time), default=datetime.min)


def newer_keys(
    store: DatedStore, other: DatedStore, criteria: Criteria, exhaustive: bool
) -> list[Any]:
    if exhaustive:
        known = {order_key(key): (time, value) for key, time, value in _times(store, None)}
        keys = (
            key
            for key, time, value in _times(other, criteria)
            if order_key(key) not in known or _is_later(time, value, *known[order_key(key)])
        )
    else:
        since, field = store.last_updated, other.last_updated_field
        if getattr(other.last_updated_type, "value", other.last_updated_type) == "datetime":
            # The database leaves out the old dates. Times in other forms are compared here.
            criteria = both(criteria, {field: {"$not": {"$lte": since}}})
        keys = (key for key, time, _ in _times(other, criteria) if time and time > since)
    return list({order_key(key): key for key in keys if key is not None}.values())


def _is_later(time: datetime | None, value: Any, known: datetime | None, known_value: Any) -> bool:
    if time is None or known is None:
        return False
    # A copy in another form, such as a date made from text, may have lost its remainder.
    if time == known and type(value) is type(known_value):
        return remainder(value) > remainder(known_value)
    return time > known


def _times(store: DatedStore, criteria: Criteria) -> Iterator[tuple[Any, datetime | None, Any]]:
    """Each document's key, its time, and that time as it is stored."""
    field = store.last_updated_field
    for doc in store.query(criteria=criteria, properties=projectable([store.key, field])):
        key, value = get_path(doc, store.key), get_path(doc, field)
        try:
            time = None if value is None else to_datetime(value)
        except ValueError as error:
            raise StoreConfigurationError(f"{store.name}: {field} of {key!r}: {error}") from None
        yield key, time, value
