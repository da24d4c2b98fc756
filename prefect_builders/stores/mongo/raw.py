"""BSON that passes through pymongo without being looked at."""

from typing import Any

from bson.raw_bson import RawBSONDocument


class Raw(RawBSONDocument):
    """One is made for every document read or written, so it puts off the checks of its base."""

    __slots__ = ("_options", "raw")
    raw: Any

    def __init__(self, data: bytes | memoryview, options: Any = None) -> None:
        self.raw, self._options = data, options

    def __getattr__(self, name: str) -> Any:
        """The base class misses its attributes, as when pymongo opens a server's reply."""
        super().__init__(self.raw, self._options)
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Raw, (bytes(self.raw),)

    def __bool__(self) -> bool:
        # pymongo asks this of each replacement, and the inherited answer decodes the document.
        return True
