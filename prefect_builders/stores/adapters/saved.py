"""Saving our own sources and sinks as specs, in the way that stores are saved."""

from collections.abc import Mapping
from typing import Any, Self

from prefect_builders.stores.seams import Endpoint
from prefect_builders.stores.specs import from_spec, to_spec


class SavedEndpoint(Endpoint):
    """A source or a sink that keeps each argument of its constructor as an attribute."""

    def as_dict(self) -> dict[str, Any]:
        """Return the object as a monty spec. Passwords are masked; references to them are kept."""
        return to_spec(self, {})

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        """Make the object that a spec describes."""
        return from_spec(cls, d)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, key={self.key!r})"
