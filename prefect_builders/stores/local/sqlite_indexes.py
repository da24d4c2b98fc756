"""Indexes for equality lookups, and for ranges of dates, on BSON documents kept in SQLite."""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Context, Decimal
from typing import Any, NamedTuple

import bson

from prefect_builders.stores.documents.paths import column, get_path, reach, unwound
from prefect_builders.stores.documents.values import NUMBER, OBJECT_ID, TEXT, Document, order_key
from prefect_builders.stores.local.matcher import is_operators

Token = int | str | bytes
MAX_TOKEN_LENGTH = 100
"""Longer text is indexed by its digest. This is part of the file's format."""
DECIMAL128_DIGITS = 34
DATES = "$dates"
"""As an index's second field, it says that the index has the first field's dates, in order."""
_SINGLE_VALUES = {int, bson.Int64, str, bson.ObjectId}


class Index(NamedTuple):
    """An index of one collection.

    On one field, it lists each value that a query could match. On several, it lists whole values.
    """

    id: int
    fields: tuple[str, ...]
    unique: bool

    def tokens(self, doc: Document) -> set[Token]:
        """Return the tokens under which the index lists a document."""
        if self.fields[1:] == (DATES,):
            held = unwound(reach(doc, self.fields[0].split(".")))
            return {milliseconds(value) for value in held if isinstance(value, datetime)}
        values = [get_path(doc, field) for field in self.fields]
        if len(values) > 1 or (type(values[0]) is not list and "." not in self.fields[0]):
            return {token_of(values)}
        found = unwound(reach(doc, self.fields[0].split(".")))
        return {token_of(values), *map(token, found)}

    def entries(self, docs: list[Document]) -> list[tuple[Token, int]]:
        """Return the tokens of all the documents, each with its document's position."""
        if len(self.fields) == 1:
            values = column(docs, self.fields[0])
            if _SINGLE_VALUES.issuperset(map(type, values)):  # the usual case, which is quicker
                return list(zip(map(token, values), range(len(docs)), strict=True))
        return [(each, at) for at, doc in enumerate(docs) for each in self.tokens(doc)]


def token_of(values: Sequence[Any]) -> Token:
    """Return the token for a document's whole values in an index's fields."""
    return token(values[0] if len(values) == 1 else list(values))


def token(value: Any) -> Token:
    """Return a value's entry in an index. Values that MongoDB holds equal have the same token."""
    kind = type(value)
    if kind is bson.ObjectId:
        return value.binary  # type: ignore[no-any-return]
    if (kind is int or kind is bson.Int64) and abs(value) < 2**63:
        return int(value)
    key = order_key(value)
    rank = key[0]
    plain = key[-1]
    if rank == NUMBER and len(key) == 2 and type(plain) is int and abs(plain) < 2**63:
        return plain
    if rank == OBJECT_ID or (rank == TEXT and len(plain) <= MAX_TOKEN_LENGTH):
        return plain  # type: ignore[no-any-return]
    return hashlib.blake2b(_spell(key).encode(), digest_size=16).digest()


def _spell(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({','.join(map(_spell, key))})"
    return (
        str(key.normalize(Context(prec=DECIMAL128_DIGITS)))
        if isinstance(key, Decimal)
        else ascii(key)
    )


def milliseconds(date: datetime) -> int:
    return int(bson.DatetimeMS(date))


def date_ranges(criteria: Document) -> Iterator[tuple[str, int, int]]:
    """Fields, each with the first and last millisecond between which the criteria want a date.

    Where a field has a list, each bound may be met by another member. So this suits only a field
    that never has one.
    """
    for field, condition in criteria.items():
        operators = condition if is_operators(condition) else {}
        dates = {name: date for name, date in operators.items() if isinstance(date, datetime)}
        first = dates.get("$gt") or dates.get("$gte")
        last = dates.get("$lt") or dates.get("$lte")
        if first or last:
            yield field, milliseconds(first or datetime.min), milliseconds(last or datetime.max)


def lookups(criteria: Document) -> Iterator[tuple[str, list[Any]]]:
    """Yield fields, each with a list of values, one of which it has in every matching document."""
    for field, condition in criteria.items():
        if field == "$and":
            for branch in condition:
                yield from lookups(branch)
        elif field == "$or":
            branches = [dict(lookups(branch)) for branch in condition]
            for common in set(branches[0]).intersection(*branches):
                yield common, [value for branch in branches for value in branch[common]]
        elif not field.startswith("$"):
            operators = condition if is_operators(condition) else {"$in": [condition]}
            if "$eq" in operators:
                yield field, [operators["$eq"]]
            elif "$in" in operators and bson.Regex not in map(type, operators["$in"]):
                yield field, operators["$in"]
