"""What our own sources and sinks have in common, such as being saved as specs like stores."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, Self

from prefect_builders.stores.generations import split_name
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


class Server(Protocol):
    """The connections to one server."""

    @property
    def address(self) -> str:
        """Where the server is, without the login."""

    def close(self) -> None: ...


class ServerEndpoint(SavedEndpoint):
    """A source or a sink on a server, which any process on any machine can reach."""

    @property
    @abstractmethod
    def _server(self) -> Server: ...

    @property
    def identity(self) -> str:
        live_name, _ = split_name(self.name)
        return f"{self._server.address}/{live_name}"

    @property
    def shared(self) -> bool:
        return True

    @property
    def networked(self) -> bool:
        return True

    def close(self) -> None:
        self._server.close()
