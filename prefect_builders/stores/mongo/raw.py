"""BSON that passes through pymongo without being looked at."""

from typing import Any

from bson.raw_bson import RawBSONDocument


class Raw(RawBSONDocument):
    """A raw document that is cheap to make, because it sets up its base class only when needed."""

    __slots__ = ("_options", "raw")
    raw: Any

    def __init__(self, data: bytes | memoryview, options: Any = None) -> None:
        self.raw = data
        self._options = options

    def __getattr__(self, name: str) -> Any:
        """Set up the base class at its first use, as when pymongo opens a server's reply."""
        super().__init__(self.raw, self._options)
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Raw, (bytes(self.raw),)

    def __bool__(self) -> bool:
        # pymongo asks this of each replacement, and the inherited answer decodes the document.
        return True
