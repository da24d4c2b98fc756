"""`Lookup`: the declaration that items refer to the documents of another store."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Self

from prefect_builders.errors import ConfigurationError, StoreConfigurationError
from prefect_builders.stores import Source, is_store
from prefect_builders.stores.documents.arguments import as_fields
from prefect_builders.stores.documents.values import Document


@dataclass(frozen=True)
class Lookup:
    """Gives a builder's function the documents that its item refers to in another store.

    An item is rebuilt whenever its answer changes.

    Parameters
    ----------
    store : Store or Source
        Where to look.
    on : str or list of str
        The path of the reference in the item. It may pass through lists.
    to : str or list of str, optional
        The field to match, one for each path of `on`. By default it is the store's key.
    many : bool
        Answer with a list of all the matches, in key order. Otherwise the answer is a document or
        None, and several matches fail the item.
    projection : list of str, optional
        Give only these fields, beside the key. An edit to any other then rebuilds nothing.
    query : dict, optional
        Look only at the documents that match.
    """

    store: Source
    on: str | Sequence[str]
    _: KW_ONLY
    to: str | Sequence[str] | None = None
    many: bool = False
    projection: Sequence[str] | None = None
    query: Document | None = None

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

    @property
    def on_paths(self) -> list[str]:
        return _paths("on", self.on)

    @property
    def to_paths(self) -> list[str]:
        return _paths("to", self.store.key if self.to is None else self.to)

    def as_dict(self) -> Document:
        """Return the look-up in monty's form, for a builder's spec."""
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        spec = {"@module": "prefect_builders", "@class": "Lookup", **given}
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


def lookups_of(builder: Any) -> dict[str, Lookup]:
    """Return a builder's look-ups, sorted by name. Its `lookups` may hold other things too."""
    given = getattr(builder, "lookups", None)
    if not isinstance(given, Mapping):
        return {}
    lookups = {name: value for name, value in given.items() if isinstance(value, Lookup)}
    return {name: lookups[name] for name in sorted(lookups)}
