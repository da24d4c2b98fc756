"""The criteria, properties and sort that a store's methods take, each brought to one form."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import takewhile
from typing import Any

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreConfigurationError
from prefect_builders.stores.documents.conversion import CODEC, Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.paths import is_position
from prefect_builders.stores.documents.values import Document, equality_keys


class Sort(Enum):
    """The direction of one field in a sort. Plain 1 and -1 work as well."""

    Ascending = 1
    Descending = -1


Criteria = Mapping[str, Any] | None
Properties = Mapping[str, Any] | Sequence[str] | None
Order = Mapping[str, Sort | int] | None


def as_criteria(criteria: Criteria, codec: Codec = CODEC) -> Document:
    """Return criteria with the values that a database would see: UTC dates, no NumPy, no sets."""
    if criteria is None:
        return {}
    if not isinstance(criteria, Mapping):
        raise StoreConfigurationError(f"criteria must be a dict, not {type(criteria).__name__}")
    try:
        return from_bson(to_bson(criteria, codec=codec), codec)
    except InvalidDocument as error:
        raise StoreConfigurationError(f"bad criteria: {error}") from None


def as_fields(fields: str | Iterable[str]) -> list[str]:
    """Return one field name or several as a list. Refuse anything that is not a field name."""
    names = [fields] if isinstance(fields, str) else list(fields)
    for name in names:
        if not isinstance(name, str) or not all(name.split(".")) or name.startswith("$"):
            raise StoreConfigurationError(f"{name!r} is not a field name")
    return names


def as_projection(properties: Properties) -> Document | None:
    """Return the properties as a MongoDB projection, or None for whole documents."""
    if not properties:
        return None
    if isinstance(properties, Mapping):
        return dict(properties)
    return dict.fromkeys(outermost(as_fields(properties)), 1)


def as_order(sort: Order) -> list[tuple[str, int]]:
    """Return a sort as pairs of a field and 1 or -1."""
    try:
        order = []
        for field, direction in dict(sort or {}).items():
            number = getattr(direction, "value", direction)  # maggma has a `Sort` of its own.
            order.append((field, Sort(number).value))
        return order
    except (TypeError, ValueError):
        raise StoreConfigurationError(f"{sort!r} must map each field to 1 or -1") from None


def check_window(skip: int, limit: int) -> None:
    """Refuse a negative `skip` or `limit`."""
    if skip < 0 or limit < 0:
        raise StoreConfigurationError(f"skip ({skip}) and limit ({limit}) cannot be negative")


def _is_inside(path: str, other: str) -> bool:
    return path.startswith(f"{other}.")


def _overlap(path: str, other: str) -> bool:
    return path == other or _is_inside(path, other) or _is_inside(other, path)


def outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie inside no other. MongoDB refuses to project both `a` and `a.b`."""
    unique = dict.fromkeys(paths)
    return [path for path in unique if not any(_is_inside(path, other) for other in unique)]


def projectable(paths: Iterable[str]) -> list[str]:
    """Return properties that keep all of `paths`.

    A projection cannot index a list, so for "lines.0.sku" it keeps all of "lines".
    """
    shortened = []
    for path in paths:
        first, *rest = path.split(".")
        before_any_position = takewhile(lambda part: not is_position(part), rest)
        shortened.append(".".join([first, *before_any_position]))
    return outermost(shortened)


def keeping(properties: Properties, fields: list[str]) -> Properties:
    """Return `properties`, widened so that the documents still have `fields`."""
    projection = as_projection(properties)
    if projection is None:
        return None
    needed = projectable(fields)
    included = []
    widened = {}
    for path, rule in projection.items():
        if rule and not isinstance(rule, Mapping):
            included.append(path)
        elif not any(_overlap(path, field) for field in needed):
            widened[path] = rule  # It is an exclusion or an operator that spares the fields.
    if included:
        widened |= dict.fromkeys(outermost([*included, *needed]), 1)
    return widened


def key_lists(keys: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the distinct keys, in lists that are each far below MongoDB's 16 MB for one query."""
    distinct = dict(zip(equality_keys(keys), keys, strict=True))
    if distinct:
        yield from _halved_until_small(list(distinct.values()))


def _halved_until_small(keys: list[Any]) -> Iterator[list[Any]]:
    if len(keys) == 1 or _fits_one_query(keys):
        yield keys
        return
    middle = len(keys) // 2
    yield from _halved_until_small(keys[:middle])
    yield from _halved_until_small(keys[middle:])


def _fits_one_query(keys: list[Any]) -> bool:
    return len(keys) <= limits.KEY_LIST_LENGTH and len(to_bson({"": keys})) <= limits.KEY_LIST_BYTES
