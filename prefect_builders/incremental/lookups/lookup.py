"""`Lookup`: the declaration that items refer to the documents of another store."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self, cast

from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.stores import Source, is_store
from prefect_builders.stores.documents.arguments import Order, as_fields, as_order
from prefect_builders.stores.documents.values import Document

Converter = Callable[[Any], Any]
_COUNTED_ONLY_IF_SET = ("via", "sort", "limit", "convert", "required")


@dataclass(frozen=True)
class Lookup:
    """Gives a builder's function the documents that its item refers to in another store.

    An item is rebuilt whenever its answer changes.

    Parameters
    ----------
    store : Store or Source
        Where to look.
    on : str or list of str
        The path of the reference in the item, or in the answer of `via`. It may pass through lists.
    to : str or list of str, optional
        The field to match, one for each path of `on`. By default it is the store's key.
    many : bool
        Answer with a list of all the matches, by default in key order. Otherwise the answer is a
        document or None, and several matches fail the item.
    projection : list of str, optional
        Give only these fields, beside the key. An edit to any other then rebuilds nothing.
    query : dict, optional
        Look only at the documents that match.
    via : str, optional
        The name of another of the builder's look-ups, whose answer holds the reference.
    sort : dict, optional
        The order of the matches, such as `{"at": -1}`. Ties are in key order.
    limit : int, optional
        Give only the first matches. Without `many`, `limit=1` gives the first as a document.
    convert : callable or list, optional
        Turns a reference into the value to match, as `ObjectId` does. For several paths, give a
        list with a function or None for each.
    required : bool
        Fail the item if it has no reference, or has one that matches nothing.
    """

    store: Source
    on: str | Sequence[str]
    _: KW_ONLY
    to: str | Sequence[str] | None = None
    many: bool = False
    projection: Sequence[str] | None = None
    query: Document | None = None
    via: str | None = None
    sort: Order = None
    limit: int | None = None
    convert: Converter | Sequence[Converter | None] | None = None
    required: bool = False

    def __post_init__(self) -> None:
        if not is_store(self.store):
            raise ConfigurationError(
                f"a Lookup takes a store first, not a {type(self.store).__name__}."
            )
        if len(self.on_paths) != len(self.to_paths):
            raise ConfigurationError(
                f"a Lookup needs one field in to= for each in on=, and has on={self.on_paths} "
                f"and to={self.to_paths}."
            )
        if self.projection is not None and not isinstance(self.projection, list | tuple):
            raise ConfigurationError(
                f"a Lookup's projection must list the fields to give, not {self.projection!r}."
            )
        if self.projection:
            _paths("projection", self.projection)
        if not isinstance(self.query, Mapping | None):
            raise ConfigurationError(f"a Lookup's query must be a dict, not {self.query!r}.")
        if not isinstance(self.via, str | None):
            raise ConfigurationError(
                f"a Lookup's via must be the name of another look-up, not {self.via!r}."
            )
        self._check_sort_and_limit()
        self._check_converters()

    def _check_sort_and_limit(self) -> None:
        if self.order:
            _paths("sort", [path for path, _ in self.order])
        if self.limit is not None and not (type(self.limit) is int and self.limit >= 1):
            raise ConfigurationError(
                f"a Lookup's limit must be a whole number above 0, not {self.limit!r}."
            )
        if (self.sort or self.limit) and not (self.many or self.limit == 1):
            raise ConfigurationError(
                "a Lookup with sort= or limit= needs many=True. For the first match alone, give "
                "limit=1."
            )

    def _check_converters(self) -> None:
        converters = self.converters
        are_functions = all(each is None or callable(each) for each in converters)
        if not are_functions or len(converters) != len(self.on_paths):
            raise ConfigurationError(
                "a Lookup's convert must be a function, such as ObjectId. With several fields in "
                f"on=, it must list a function or None for each. It is {self.convert!r}."
            )

    @property
    def order(self) -> list[tuple[str, int]]:
        """The sort, as pairs of a path and 1 or -1."""
        try:
            return as_order(self.sort)
        except StoreConfigurationError as error:
            raise ConfigurationError(f"a Lookup's sort: {error}.") from None

    @property
    def converters(self) -> list[Converter | None]:
        """The function for each path of `on`, or None where its value is matched as it is."""
        if self.convert is None:
            return [None] * len(self.on_paths)
        if isinstance(self.convert, list | tuple):
            return list(self.convert)
        return [cast(Converter, self.convert)]

    @property
    def on_paths(self) -> list[str]:
        return _paths("on", self.on)

    @property
    def to_paths(self) -> list[str]:
        return _paths("to", self.store.key if self.to is None else self.to)

    def arguments(self) -> Document:
        """Return the look-up's arguments by name.

        Some are left out while they are not set, so that a look-up which does not use them has the
        fingerprint that is stored for it.
        """
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        for name in _COUNTED_ONLY_IF_SET:
            if given[name] is None or given[name] is False:
                del given[name]
        return given

    def as_dict(self) -> Document:
        """Return the look-up in monty's form, for a builder's spec."""
        spec = {"@module": "prefect_builders", "@class": "Lookup", **self.arguments()}
        store: Any = self.store  # It may be maggma's, or a source that monty can save.
        return spec | {"store": store.as_dict()}

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        from monty.json import MontyDecoder

        decode = MontyDecoder().process_decoded
        return cls(**{name: decode(value) for name, value in d.items() if not name.startswith("@")})


def _paths(argument: str, given: Any) -> list[str]:
    """Return one of a look-up's arguments as a list of paths, or refuse it."""
    if not (given and isinstance(given, str | list | tuple)):
        raise ConfigurationError(
            f"a Lookup's {argument} must be a field or a list of fields, not {given!r}."
        )
    try:
        return as_fields(given)
    except StoreConfigurationError as error:
        raise ConfigurationError(f"a Lookup's {argument}: {error}.") from None


def check_lookups(given: Any) -> None:
    """Refuse a `lookups` argument that is not a dict from keywords to `Lookup`s."""
    example = 'such as {"customer": Lookup(customers, on="customer_id")}'
    if not (isinstance(given, Mapping) and all(isinstance(v, Lookup) for v in given.values())):
        raise ConfigurationError(f"lookups must be a dict of Lookups, {example}.")
    for name in given:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ConfigurationError(
                f"the function gets each look-up as a keyword, and {name!r} cannot be one."
            )
    in_order_of_need(given)


def in_order_of_need(lookups: Mapping[str, Lookup]) -> list[str]:
    """Return the names, each after that of its `via`. Refuse a `via` that leads nowhere."""
    return sorted(lookups, key=lambda name: len(_path_to_the_item(name, lookups)))


def _path_to_the_item(name: str, lookups: Mapping[str, Lookup]) -> list[str]:
    """Follow `via` from one look-up, and return the names of all those on the way."""
    path = [name]
    while (via := lookups[path[-1]].via) is not None:
        if via not in lookups:
            raise ConfigurationError(
                f"the look-up {path[-1]!r} has via={via!r}, and the builder has no look-up of "
                f"that name. It has: {', '.join(lookups)}."
            )
        if via in path:
            circle = " via ".join(map(repr, [*path, via]))
            raise ConfigurationError(
                f"the look-ups go in a circle: {circle}. Leave out the via= of the one whose "
                "reference is in the item."
            )
        path.append(via)
    return path


def lookups_of(builder: object) -> dict[str, Lookup]:
    """Return a builder's look-ups, sorted by name. Its `lookups` may hold other things too."""
    given = getattr(builder, "build_staged_lookups", None) or getattr(builder, "lookups", None)
    if not isinstance(given, Mapping):
        return {}
    lookups = {name: value for name, value in given.items() if isinstance(value, Lookup)}
    return {name: lookups[name] for name in sorted(lookups)}
