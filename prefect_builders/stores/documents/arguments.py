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
    """Criteria with the values that the database would see: UTC dates, no NumPy, no sets."""
    if criteria is None:
        return {}
    if not isinstance(criteria, Mapping):
        raise StoreConfigurationError(f"criteria must be a dict, not {type(criteria).__name__}")
    try:
        return from_bson(to_bson(criteria, codec=codec), codec)
    except InvalidDocument as error:
        raise StoreConfigurationError(f"bad criteria: {error}") from None


def as_fields(fields: str | Iterable[str]) -> list[str]:
    """One field name or several, as a list."""
    names = [fields] if isinstance(fields, str) else list(fields)
    for name in names:
        if not isinstance(name, str) or not all(name.split(".")) or name.startswith("$"):
            raise StoreConfigurationError(f"{name!r} is not a field name")
    return names


def as_projection(properties: Properties) -> Document | None:
    """A MongoDB projection, or None for whole documents."""
    if not properties:
        return None
    if isinstance(properties, Mapping):
        return dict(properties)
    return dict.fromkeys(outermost(as_fields(properties)), 1)


def as_order(sort: Order) -> list[tuple[str, int]]:
    """A sort as pairs of a field and 1 or -1."""
    try:
        # By value, so that maggma's own `Sort` works too.
        return [(f, Sort(getattr(way, "value", way)).value) for f, way in dict(sort or {}).items()]
    except (TypeError, ValueError):
        raise StoreConfigurationError(f"{sort!r} must map each field to 1 or -1") from None


def check_window(skip: int, limit: int) -> None:
    if skip < 0 or limit < 0:
        raise StoreConfigurationError(f"skip ({skip}) and limit ({limit}) cannot be negative")


def outermost(paths: Iterable[str]) -> list[str]:
    """The paths that lie inside no other. MongoDB refuses a projection of both `a` and `a.b`."""
    unique = dict.fromkeys(paths)
    return [path for path in unique if not any(path.startswith(f"{other}.") for other in unique)]


def projectable(paths: Iterable[str]) -> list[str]:
    """Properties that keep all of `paths`. A projection cannot index a list, so it keeps it all."""
    split = (path.split(".") for path in paths)
    return outermost(
        ".".join([first, *takewhile(lambda part: not is_position(part), rest)])
        for first, *rest in split
    )


def keeping(properties: Properties, fields: list[str]) -> Properties:
    """`properties`, widened so that documents still have `fields`."""
    if (projection := as_projection(properties)) is None:
        return None
    needed = projectable(fields)
    shown = [path for path, show in projection.items() if show and not isinstance(show, Mapping)]
    rest = {
        path: show
        for path, show in projection.items()
        if path not in shown and all(len(outermost([path, field])) == 2 for field in needed)
    }
    return rest | dict.fromkeys(outermost([*shown, *needed]) if shown else (), 1)


def key_lists(keys: Sequence[Any]) -> Iterator[list[Any]]:
    """The distinct keys, in lists that are each far below MongoDB's 16 MB for one query."""
    pending = [list(dict(zip(equality_keys(keys), keys, strict=True)).values())]
    while pending:
        some = pending.pop()
        if len(some) > limits.KEY_LIST_LENGTH or (
            len(some) > 1 and len(to_bson({"": some})) > limits.KEY_LIST_BYTES
        ):
            pending += [some[len(some) // 2 :], some[: len(some) // 2]]
        elif some:
            yield some
