"""The `indexes` that a builder declares for the readers of its target.

`Builder.__init__` checks them with `as_indexes`, and every run creates the missing ones with
`ensure_indexes`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.incremental.definition import Definition, Index
from prefect_builders.stores import Store
from prefect_builders.stores.adapters.enriched.store import whole_collection
from prefect_builders.stores.seams import BaseSink

GivenIndex = str | Sequence[str | tuple[str, int]] | Mapping[str, int]
"""A field, a list of fields, or fields with directions: 1 is ascending and -1 is descending."""

_EXAMPLE = 'indexes=["customer_id", ["shop", "day"], {"shop": 1, "total": -1}]'


def as_indexes(given: Any, targets: Sequence[Any]) -> tuple[Index, ...]:
    """Return the user's `indexes` in one form. Raise `ConfigurationError` for a mistake."""
    if not isinstance(given, list | tuple):
        raise ConfigurationError(f"indexes must be a list, not {given!r}. Write {_EXAMPLE}.")
    if given and len(targets) != 1:
        raise ConfigurationError(
            f"indexes are for a builder with one target, and this one has {len(targets)}. "
            "Call ensure_index on each target instead."
        )
    if given and isinstance(targets[0], BaseSink) and not isinstance(targets[0], Store):
        raise ConfigurationError(
            f"indexes are for a store, and a {type(targets[0]).__name__} is a sink. Make them in "
            "the system that it writes to."
        )
    return tuple(map(_as_index, given))


def _as_index(given: Any) -> Index:
    """Return one index as pairs of a field and a direction, as in `(("shop", 1),)`."""
    entries = [given]
    if isinstance(given, Mapping):
        entries = list(given.items())
    elif isinstance(given, list | tuple):
        entries = list(given)
    index = []
    for entry in entries:
        match entry:
            case str(field):
                index.append((field, 1))
            case (str(field), 1 | -1 as direction):
                index.append((field, int(direction)))
    # An entry that is malformed or repeated adds no field, so the count below shows it.
    fields = {field for field, _ in index if all(field.split(".")) and not field.startswith("$")}
    if not entries or len(fields) < len(entries):
        raise ConfigurationError(f"{given!r} is not an index. Write {_EXAMPLE}.")
    return tuple(index)


def ensure_indexes(definition: Definition) -> None:
    """Make those of the builder's `indexes` that its target lacks."""
    for target, index in product(map(whole_collection, definition.targets), definition.indexes):
        if refusal := target.ensure_readers_index(index):
            raise StoreConfigurationError(
                f"{definition.name} could not make the index {dict(index)} on "
                f"{target.name}: {refusal}. Mend that, or take it out of indexes."
            )
