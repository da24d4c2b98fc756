"""How the documents that a target has differ from those that a build gives, field by field.

`audit.py` uses this for `verify` and `plan --diff`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from prefect_builders.incremental import marks
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.drift import find_drift
from prefect_builders.stores.adapters.sink_store import SinkStore
from prefect_builders.stores.documents.codec_options import recoded, with_standard_uuids
from prefect_builders.stores.documents.conversion import CODEC
from prefect_builders.stores.documents.paths import MISSING, get_path, set_path
from prefect_builders.stores.documents.timestamps import to_datetime
from prefect_builders.stores.documents.values import Document, order_key

MAX_FIELDS = 20
GIVEN = f"{marks.FIELD}.given"


@dataclass(frozen=True)
class FieldChange:
    """One field, by its dotted path. A value that is absent is None, as `change` tells."""

    path: str
    change: Literal["changed", "added", "removed"]
    stored: Any
    built: Any


@dataclass(frozen=True)
class Difference:
    """One document that is not as a build gives it, or an item that could not be built.

    Attributes
    ----------
    kind : str
        "missing" if only the build has the document, and "extra" if only the target has.
    fields, more_fields
        The first fields that differ, and whether there are others.
    """

    key: Any
    kind: Literal["differs", "missing", "extra", "failed"]
    fields: Sequence[FieldChange] = ()
    more_fields: bool = False
    error: str = ""


def differences(
    store: Store, stored: Sequence[Document], built: Sequence[Document]
) -> Iterator[Difference]:
    """Yield the differences between one item's `stored` documents and its newly `built` ones."""
    unmatched = {order_key(get_path(document, store.key)): document for document in built}
    for old in stored:
        key = get_path(old, store.key)
        if (new := unmatched.pop(order_key(key), None)) is None:
            yield Difference(key, "extra")
        elif not _was_written_from(store, old, new):
            as_in_scratch = recoded(old, with_standard_uuids(store.codec), CODEC)
            found = _compared(key, "differs", _content(store, as_in_scratch), _content(store, new))
            if found:
                yield found
    for new in unmatched.values():
        key = get_path(new, store.key)
        yield _compared(key, "missing", {}, _content(store, new)) or Difference(key, "missing")


def differences_in_sink(store: Store) -> Iterator[Difference]:
    """Yield the differences between a readable sink's rows and the copies of them in its state."""
    if not isinstance(store, SinkStore):
        return
    for key, held, meant in find_drift(store.mirror):
        if meant is None:
            yield Difference(key, "extra")
        elif held is None:
            yield Difference(key, "missing")
        else:
            yield _compared(key, "differs", held, meant) or Difference(key, "differs")


def _was_written_from(store: Store, stored: Document, result: Document) -> bool:
    """Say whether the builder's `update_targets` made the stored document from an equal result."""
    given = get_path(stored, GIVEN)
    if not given or given != get_path(result, GIVEN):
        return False
    return marks.is_as_written(store.as_stored(stored))


def field_changes(store: Store, old: Document, new: Document) -> Iterator[FieldChange]:
    """Yield each field in which two of a store's documents differ, apart from the bookkeeping."""
    return _changes("", _content(store, old), _content(store, new))


def _compared(
    key: Any, kind: Literal["differs", "missing"], old: Document, new: Document
) -> Difference | None:
    """Return a difference that lists the first changed fields, or None if no field differs."""
    fields = list(islice(_changes("", old, new), MAX_FIELDS + 1))
    if not fields:
        return None
    return Difference(key, kind, fields[:MAX_FIELDS], more_fields=len(fields) > MAX_FIELDS)


def _content(store: Store, document: Document) -> Document:
    """Return a document without its key and bookkeeping, for comparing.

    Some stores hand the date back in another form.
    """
    if (date := get_path(document, store.last_updated_field)) is not None:
        with suppress(ValueError):
            set_path(document, store.last_updated_field, to_datetime(date))
    return {
        name: value
        for name, value in document.items()
        if name not in marks.NOT_CONTENT and name != store.key
    }


def _changes(path: str, old: Any, new: Any) -> Iterator[FieldChange]:
    """Yield each change between two values, going into dicts and into lists of equal length."""
    # Most values are the same, and this is much quicker than going into them. Equality alone would
    # take 1 for 1.0 or True.
    if old == new and repr(old) == repr(new):
        return
    prefix = f"{path}." if path else ""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from _changes(prefix + name, old.get(name, MISSING), new.get(name, MISSING))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{prefix}{position}", *pair)
    elif old is MISSING:
        yield FieldChange(path, "added", None, new)
    elif new is MISSING:
        yield FieldChange(path, "removed", old, None)
    elif order_key(old) != order_key(new) or isinstance(old, float) != isinstance(new, float):
        yield FieldChange(path, "changed", old, new)
