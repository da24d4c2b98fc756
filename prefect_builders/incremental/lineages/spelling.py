"""Helping the user to notice a field name that is misspelled."""

from collections.abc import Iterable

from prefect_builders.incremental import marks
from prefect_builders.stores import Store

_FIELDS_SHOWN = 20


def fields_instead_of(store: Store, path: str) -> str:
    """If no document of the store has this path, return the fields of one, for a message.

    The text is empty if some document has the path, or if the store has no documents.
    """
    if store.query_one({path: {"$exists": True}}, [store.key]):
        return ""
    example = store.query_one() or {}
    return listed_fields(name for name in example if name not in marks.BOOKKEEPING)


def listed_fields(names: Iterable[str]) -> str:
    """Return the first of these field names as text."""
    return ", ".join(list(names)[:_FIELDS_SHOWN])
