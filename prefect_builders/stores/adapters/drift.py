"""Comparing all that a readable sink holds with the copies in its state. Nothing is written."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.adapters.mirror import Mirror, in_batches
from prefect_builders.stores.documents.disk_sort import sort_on_disk
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.values import Document, order_key


class Drift(NamedTuple):
    """A row that is not as its copy says. Both documents have the form that the sink gives.

    `held` is None if the sink lacks the row. `meant` is None if the row is a *stray*, which is one
    that has no copy.
    """

    key: Any
    held: Document | None
    meant: Document | None


class _Entry(NamedTuple):
    """A row of the sink or a copy, ready to be sorted by the key that the sink knows it by."""

    place: Any
    key: Any
    data: bytes
    is_copy: bool
    defaulted: list[str]
    """For a copy, the fields that it leaves to the sink."""


def row_surplus(mirror: Mirror) -> int:
    """Return how many more rows the sink has than the state, or 0 if the sink cannot tell."""
    count = mirror.sink.count_rows()
    return 0 if count is None else count - mirror.copies.count()


def find_drift(mirror: Mirror) -> Iterator[Drift]:
    """Yield the rows that differ. A sink that cannot be read has none."""
    rows = mirror.sink.read_rows()
    if rows is None:
        return
    held = _in_order(_entry(document, mirror.sink.key) for document in rows)
    meant = _in_order(_copies(mirror))
    place = attrgetter("place")
    for _, group in groupby(heapq.merge(held, meant, key=place), place):
        if drift := _compared(list(group), mirror.sink.name):
            yield drift


def _entry(document: Document, key_field: str) -> _Entry:
    data = to_bson(document, fallback=repr)
    key = get_path(from_bson(data), key_field)
    return _Entry(order_key(key), key, data, is_copy=False, defaulted=[])


def _copies(mirror: Mirror) -> Iterator[_Entry]:
    sink = mirror.sink
    with_defaults = sink.fields_with_defaults()
    for rows in in_batches(mirror.all_rows()):
        for row, document in zip(rows, sink.as_read(rows), strict=True):
            given = row.document
            defaulted = [name for name in with_defaults if name not in given]
            entry = _entry(document, sink.key)
            yield entry._replace(key=row.key, is_copy=True, defaulted=defaulted)


def _in_order(entries: Iterable[_Entry]) -> Iterator[_Entry]:
    return sort_on_disk(entries, attrgetter("place"), size=lambda entry: len(entry.data))


def _compared(entries: list[_Entry], sink_name: str) -> Drift | None:
    """Return how the sink's row differs from the copy, given all that both have under one key."""
    rows = [entry for entry in entries if not entry.is_copy]
    copies = [entry for entry in entries if entry.is_copy]
    if not copies:
        return Drift(rows[0].key, from_bson(rows[0].data), None)
    if len(copies) > 1:
        raise StoreConfigurationError(
            f"{sink_name} cannot tell the keys {copies[0].key!r} and {copies[1].key!r} apart, so "
            "one row has replaced the other. Give all keys the type that the sink's key has."
        )
    [copy] = copies
    meant = _without(from_bson(copy.data), copy.defaulted)
    if not rows:
        return Drift(copy.key, None, meant)
    held = _without(from_bson(rows[0].data), copy.defaulted)
    if _comparable(held) == _comparable(meant):
        return None
    return Drift(copy.key, held, meant)


def _without(document: Document, names: list[str]) -> Document:
    return {name: value for name, value in document.items() if name not in names}


def _comparable(value: Any) -> Any:
    """Return a form in which the order of fields does not count, and NaN equals itself."""
    if isinstance(value, dict):
        return {name: _comparable(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_comparable(member) for member in value]
    return order_key(value)
