"""What the ready-made checks have in common: reading a target, and naming its bad documents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.incremental.plan import show_key
from prefect_builders.stores import Store
from prefect_builders.stores.documents.arguments import key_lists, projectable
from prefect_builders.stores.documents.paths import MISSING, get_path, reach
from prefect_builders.stores.documents.values import Document, among, equality_key

SAMPLE_KEYS = 5


class CheckFailed(AssertionError):
    """A ready-made check has failed. Its message has keys, and never a document's other values."""


def require_fields(check: str, fields: Sequence[Any]) -> None:
    """Raise `ConfigurationError` unless there is at least one field, and each is a field's name."""
    if not fields:
        raise ConfigurationError(f'{check} needs the name of a field, as in {check}("email").')
    for field in fields:
        is_name = isinstance(field, str) and all(field.split(".")) and not field.startswith("$")
        if not is_name:
            raise ConfigurationError(f"{check} takes the names of fields, not {field!r}.")


def live_documents(
    store: Store, fields: Sequence[str], ids: list[Any] | None
) -> Iterator[Document]:
    """Yield the key and these fields of the live documents with these `_id`s, or of all."""
    paths = _paths(store, fields)
    found = store.query(properties=paths) if ids is None else store.by_id(ids, None, paths)
    return filter(marks.is_live, found)


def live_documents_with(store: Store, field: str, values: list[Any]) -> Iterator[Document]:
    """Yield the live documents that have one of these values in a field. Some may come twice."""
    for some in key_lists(values):
        yield from live_matches(store, [field], among(field, some))


def live_matches(store: Store, fields: Sequence[str], criteria: Document) -> Iterator[Document]:
    """Yield the key and these fields of the live documents that match."""
    return filter(marks.is_live, store.query(criteria, _paths(store, fields)))


def _paths(store: Store, fields: Sequence[str]) -> list[str]:
    return projectable(["_id", store.key, *fields, *marks.STATE_FIELDS])


def values_at(document: Document, field: str) -> list[Any]:
    """Return a field's value, or each value if there are lists. A missing one is None."""
    values = []
    for found in reach(document, field.split(".")):
        if isinstance(found, list):
            values += found
        else:
            values.append(None if found is MISSING else found)
    return values


def fail_for(keys: Iterable[Any], target: Store, problem: str) -> None:
    """Raise `CheckFailed` if there are any keys. `problem` says what their documents have."""
    count = 0
    samples: list[Any] = []
    for key in keys:
        count += 1
        if len(samples) < SAMPLE_KEYS:
            samples.append(key)
    if count:
        subject = "1 document has" if count == 1 else f"{count:,} documents have"
        raise CheckFailed(f"{subject} {problem}: {listed(samples, count, target)}")


def listed(samples: list[Any], count: int, target: Store) -> str:
    """Return the first few of `count` keys as text, such as "id 3, 7, and 12 more"."""
    text = f"{target.key} {', '.join(map(show_key, samples))}"
    return f"{text}, and {count - len(samples):,} more" if count > len(samples) else text


def keys_of(documents: Iterable[Document], target: Store) -> Iterator[Any]:
    return (get_path(document, target.key) for document in documents)


def distinct(values: Iterable[Any]) -> dict[Any, Any]:
    """Return the values without repeats and without None, each under its `equality_key`."""
    return {equality_key(value): value for value in values if value is not None}
