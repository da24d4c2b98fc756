"""The types of the user's own object, for the code that calls, fingerprints or copies it.

They are protocols, because maggma's builders do not inherit from any class of ours.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, Protocol


class UserBuilder(Protocol):
    """The user's own object, with the members that maggma gives every builder."""

    sources: list[Any]
    targets: list[Any]
    chunk_size: int
    total: int | None

    def connect(self) -> None: ...

    def get_items(self) -> Iterable[Any]: ...

    def process_item(self, item: Any) -> Any: ...

    def update_targets(self, items: list[Any]) -> None: ...

    def finalize(self) -> Any: ...


class FileReader(Protocol):
    """Code whose reads of files are recorded beside a target: a template, or a cached helper."""

    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Any: ...


class UserTemplate(UserBuilder, FileReader, Protocol):
    """The user's own object, when it is one of our templates or a phase of a map-reduce."""

    @property
    def logger(self) -> logging.Logger: ...

    def ensure_indexes(self) -> None: ...
