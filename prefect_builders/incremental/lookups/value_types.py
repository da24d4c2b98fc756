"""Refusing a look-up whose references can match nothing, because they have another type."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.lookups.lookup import Converter
from prefect_builders.incremental.lookups.references import references_at
from prefect_builders.stores import Store
from prefect_builders.stores.documents import values
from prefect_builders.stores.documents.arguments import projectable
from prefect_builders.stores.documents.values import Document, both, order_key

# For the rank of each type: its name in MongoDB's `$type`, and in a message.
_TYPES = {
    values.NUMBER: ("number", "a number"),
    values.TEXT: ("string", "text"),
    values.OBJECT: ("object", "a document or a DBRef"),
    values.BINARY: ("binData", "binary data or a UUID"),
    values.OBJECT_ID: ("objectId", "an ObjectId"),
    values.BOOLEAN: ("bool", "true or false"),
    values.DATE: ("date", "a date"),
}


class LookupEnd:
    """One path in the documents of a store that match a query."""

    def __init__(self, store: Store, query: Document | None, path: str) -> None:
        self.store = store
        self.path = path
        self.query = query

    def example(self) -> Any:
        """Return a value that some document has there, or None."""
        typed = {"$or": [{self.path: {"$type": name}} for name, _ in _TYPES.values()]}
        document = self.store.query_one(both(self.query, typed), projectable([self.path]))
        found = (value for (value,) in references_at([self.path])(document or {}).values())
        return _first_with_a_named_type(found)

    def has_type_of(self, value: Any) -> bool:
        """Return whether some document has a value of this value's type at the path."""
        name, _ = _TYPES[_rank(value)]
        typed = both(self.query, {self.path: {"$type": name}})
        return self.store.query_one(typed, [self.store.key]) is not None


def check_types(
    name: str, on: LookupEnd, to: LookupEnd, references: Iterable[Any], convert: Converter | None
) -> None:
    """Refuse the look-up if these references show that its two ends have no type in common."""
    if not isinstance(convert, type | None):  # A function may give other items another type.
        return
    reference = _first_with_a_named_type(references)
    if reference is None or to.has_type_of(reference):
        return
    wanted = to.example()
    if wanted is None or (convert is None and on.has_type_of(wanted)):
        return
    remedy = "Give a convert= that yields that type, or name other fields with on= and to=."
    if _rank(wanted) == values.OBJECT_ID and _rank(reference) == values.TEXT:
        remedy = "Give convert=ObjectId, or name other fields with on= and to=."
    verb = "is" if convert is None else "is converted to"
    if _rank(reference) == values.OBJECT:
        remedy = f'Name the field inside it, as in on="{on.path}.$id" for a DBRef.'
    raise ConfigurationError(
        f"the look-up {name!r} can find nothing: {on.path!r} in {on.store.name} {verb} "
        f"{_described(reference)}, and {to.path!r} in {to.store.name} is {_described(wanted)}. "
        f"{remedy}"
    )


def _rank(value: Any) -> Any:
    """Return the rank of a value's type in MongoDB's order."""
    return order_key(value)[0]


def _first_with_a_named_type(candidates: Iterable[Any]) -> Any:
    return next((value for value in candidates if _rank(value) in _TYPES), None)


def _described(value: Any) -> str:
    _, words = _TYPES[_rank(value)]
    return words
