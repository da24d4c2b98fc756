"""A map-reduce's pairs, which its map phase writes and its reduce phase reads.

A pair holds what one source document emitted for one key:

    _id             text that spells out `source` and `key`, so that a change feed tells which key a
                    deleted pair had
    source          the key of the source document
    last_updated    its date, if it has one
    key             the key, as the target has it
    emitted         the key as the mapper gave it, if that differs
    values          the list of values

If a pair holds any decimal, it always has `emitted`, and that and `values` are each wrapped as
`{"exactly": ...}`, with the stand-ins of `decimals.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from prefect_builders.incremental import marks
from prefect_builders.incremental.group_key import group_key, values_in
from prefect_builders.incremental.target.flat import ORIGIN
from prefect_builders.mapreduce.decimals import holds_decimal, with_decimals, with_stand_ins
from prefect_builders.stores.documents.codec_options import recoded
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.paths import column
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document

PAIRS_PREFIX = "_pairs_"
BY_KEY = ["key", ORIGIN, marks.TAG, marks.WRITTEN]
"""An index that covers planning, and finds a key's pairs in the order in which they are reduced."""
_EXACTLY = "exactly"
_ID_FIELDS = ["source", "key"]

pair_id = group_key(_ID_FIELDS, "")
stored_key_of = group_key(["key"], "key")


class PairRun(NamedTuple):
    """Some pairs of one key, as one list for each of the parts that reducing needs.

    A common key has millions of pairs, and whole lists are handled several times quicker.
    `results` are as in `Checksum`, and `values` has each pair's stored `values`.
    """

    sources: Sequence[Any]
    ids: Sequence[Any]
    results: Sequence[str]
    dates: Sequence[Any]
    values: Sequence[Any]

    @classmethod
    def of(cls, documents: list[Document]) -> PairRun:
        pair_marks = column(documents, marks.FIELD)
        return cls(
            sources=column(pair_marks, "source"),
            ids=column(documents, "_id"),
            results=[mark.get("out") or mark["tag"] for mark in pair_marks],
            dates=column(documents, "last_updated"),
            values=column(documents, "values"),
        )

    def part(self, start: int, stop: int) -> PairRun:
        return PairRun(*[each[start:stop] for each in self])


class Codecs(NamedTuple):
    """The codec of the source, whose values the user's functions see, and that of the pairs."""

    as_read: Codec
    in_pairs: Codec

    def to_store(self, pair: Document, key: Any) -> Document:
        """Return a new pair as it is to be stored. `key` is its key as the mapper gave it."""
        codec = self.as_read
        has_decimal_key = type(key) not in (str, int) and holds_decimal(key, codec)
        if has_decimal_key or holds_decimal(pair["values"], codec):
            pair["values"] = {_EXACTLY: with_stand_ins(pair["values"], codec)}
            pair["emitted"] = {_EXACTLY: with_stand_ins(key, codec)}
        if codec is self.in_pairs or codec == self.in_pairs:
            return pair
        stored: Document = recoded(pair, codec, self.in_pairs)
        return stored

    def values_of(self, run: PairRun) -> list[Any]:
        """Return all the values of some pairs, as the user's functions are to see them."""
        values: list[Any] = []
        is_recoded = self.as_read is not CODEC or self.in_pairs is not CODEC
        for stored in run.values:
            seen = recoded(stored, self.in_pairs, self.as_read) if is_recoded else stored
            values += seen if type(seen) is list else with_decimals(seen[_EXACTLY])
        return values

    def key_of(self, pair: Document) -> Any:
        """Return a stored pair's key as the user's functions are to see it."""
        key = recoded(pair.get("emitted", pair["key"]), self.in_pairs, self.as_read)
        if type(pair["values"]) is not list:
            key = with_decimals(key[_EXACTLY])
        return with_tuples(key)


def with_tuples(key: Any) -> Any:
    """Return a key with tuples for its lists, as it was before it passed through BSON."""
    return tuple(map(with_tuples, key)) if isinstance(key, list) else key


def named_in(stored_id: Any) -> Document:
    """Return the `source` and the `key` in a pair's `_id`. One of format 1 names neither."""
    return values_in(stored_id, _ID_FIELDS, "")


def newest_of(dates: Iterable[Any]) -> datetime | None:
    """Return the latest of some dates, any of which may be None."""
    known = list(filter(None, dates))
    return to_datetime(max(known)) if known else None


def may_have_lost_decimals(pair: Document) -> bool:
    """Return whether an earlier release may have stored a `Decimal` here as a `Decimal128`."""
    if type(pair.get("values")) is not list:
        return False
    return holds_decimal([pair.get("emitted", pair["key"]), pair["values"]])
