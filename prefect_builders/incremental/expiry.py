"""The `expires=` setting, by which an item is built again after some time.

When a result is written, its moment of expiry goes into the document's mark. Each plan then asks
`expired_keys` for the items whose moment has passed.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta
from itertools import chain, groupby
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks, present
from prefect_builders.incremental.marks import State
from prefect_builders.incremental.target.keyed import Target
from prefect_builders.pages import pages
from prefect_builders.stores import SQLiteStore, Store
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, order_key

Expires = timedelta | Callable[[Any, Any], datetime | date | None]
FIELD = "expires"
PATH = f"{marks.FIELD}.{FIELD}"


def check_expires(expires: Any) -> None:
    """Raise `ConfigurationError` unless `expires` is None, a positive duration or a function."""
    is_a_duration = isinstance(expires, timedelta) and expires > timedelta(0)
    if not (expires is None or is_a_duration or callable(expires)):
        raise ConfigurationError(
            "expires must be a positive timedelta, or a function of (item, result) that gives a "
            f"datetime or None, not {expires!r}."
        )


def moment_of_expiry(expires: Expires | None, item: Any, result: Any) -> datetime | None:
    """Return when a result that was built just now expires, in UTC without a zone."""
    if expires is None:
        return None
    if isinstance(expires, timedelta):
        return as_stored(present.now() + expires)
    moment = expires(item, result)
    if moment is None:
        return None
    if isinstance(moment, datetime):
        return as_stored(moment)
    if isinstance(moment, date):
        return datetime.combine(moment, time())
    raise TypeError(f"expires must give a datetime, a date or None, and it gave {moment!r}")


def as_stored(moment: datetime) -> datetime:
    """Return a time in UTC without a zone, as stores keep it. One without a zone is in UTC."""
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


def note_expiry(stamp: Document, moment: datetime | None) -> None:
    """Record a moment of expiry in an item's stamp, unless the stamp has an earlier one."""
    if moment:
        stamp[FIELD] = min(moment, stamp.get(FIELD, moment))


def expired_keys(target: Target, now: datetime, after: datetime | None = None) -> Iterator[Any]:
    """Yield the keys of the items whose documents have expired, once each, in order.

    `after` is an earlier time at which no item had expired, and older moments are not searched.
    That saves work: when an item is rebuilt with an equal result, its new moment is stored in the
    renewals, and its document keeps the old one, which every later search would find again.
    """
    period = {"$lte": as_stored(now)}
    if after:
        period["$gt"] = as_stored(after)
    criteria = {PATH: period, **marks.owned_by(target.owner, State.OK)}
    field = target.item_field
    stores = _stores(target)
    found = [store.scan(field, [field], criteria, few=True) for store in stores]
    keys = heapq.merge(*(map(target.item_of, documents) for documents in found), key=order_key)
    distinct = (next(same) for _, same in groupby(keys, order_key))
    if target.renewals.store not in stores:
        return distinct
    return chain.from_iterable(_still_expired(target, page, now) for page in pages(distinct))


def unexpired_as_of(target: Target, built: Iterable[Any], now: datetime) -> datetime | None:
    """Return the time that the next run may give to `expired_keys` as `after`.

    `built` has the keys of all items that had expired by `now`, which this run has rebuilt. The
    time is None if the target has no renewals, or if one of those items has expired again already.
    """
    if not target.renewals.exists():
        return None
    if any(_still_expired(target, page, now) for page in pages(built)):
        return None
    return to_datetime(now)


def _stores(target: Target) -> list[Store]:
    """Return the stores whose marks may have a moment of expiry."""
    if target.renewals.exists():
        return [*target.stores(), target.renewals.store]
    return target.stores()


def _still_expired(target: Target, keys: list[Any], now: datetime) -> list[Any]:
    """Return those of the keys that have expired when their renewals are taken into account."""
    expired = set()
    for key, document in target.renewed_documents(keys, [marks.TAG, PATH]):
        moment = get_path(document, PATH)
        if moment and as_stored(moment) <= as_stored(now):
            expired.add(order_key(key))
    return [key for key in keys if order_key(key) in expired]


def next_expiry(target: Target, now: datetime, horizon: timedelta) -> datetime | None:
    """Return when a document next expires, if one does within the horizon."""
    soon = {"$gt": as_stored(now), "$lte": as_stored(now + horizon)}
    criteria = {PATH: soon, **marks.owned_by(target.owner, State.OK)}
    moments = [
        as_stored(get_path(document, PATH)).replace(tzinfo=UTC)
        for store in _stores(target)
        for document in store.query(criteria, [PATH], sort={PATH: 1}, limit=1)
    ]
    return min(moments, default=None)


def prepare_for_expiry(target: Target) -> None:
    """Make the index by which a plan finds the expired documents without a scan."""
    for store in _stores(target):
        if store.exists() and isinstance(store, SQLiteStore):
            store.prepare_date_ranges(PATH)
        elif store.exists():
            store.prepare([PATH], unique=False)
