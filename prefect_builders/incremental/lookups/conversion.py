"""`convert=`: turning an item's references into the values that the other store has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect_builders.incremental.lookups.lookup import Converter
from prefect_builders.incremental.lookups.references import References
from prefect_builders.incremental.plan import show_key
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.values import order_key


class Unconvertible(Exception):
    """A converter has refused a reference. The message names the reference and the error."""


def converted(
    references: References, converters: Sequence[Converter | None], codec: Codec
) -> References:
    """Return the converted references, without those for which a converter gives None."""
    results = {}
    for given in references.values():
        pairs = zip(given, converters, strict=True)
        values = tuple(_converted_value(value, convert, codec) for value, convert in pairs)
        if not any(value is None for value in values):
            results[tuple(map(order_key, values))] = values
    return results


def _converted_value(value: Any, convert: Converter | None, codec: Codec) -> Any:
    if convert is None:
        return value
    try:
        # The round trip gives the value the form in which the store's documents have it.
        return from_bson(to_bson({"value": convert(value)}, codec=codec), codec)["value"]
    except Exception as error:  # noqa: BLE001 - the user's function may raise anything
        raise Unconvertible(f"{show_key(value)} ({type(error).__name__}: {error})") from None
