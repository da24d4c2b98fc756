"""`Generations`: what a target must be able to do, so that releases can be staged and published.

A generation is a numbered collection beside the live one. A release is built in a generation, and
publishing puts that generation in the live collection's place.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

LIVE = 0
"""The number that stands for the live collection. Generations are numbered from 1."""
SHARED_SUFFIXES = frozenset({"_cache", "_calls", "_releases", "_removed"})
"""The side stores that all generations of a target share. Each has its own of any other kind."""
_NUMBERED = re.compile(r"(.*)\._release_([1-9][0-9]*)", re.DOTALL)

Opened = TypeVar("Opened", covariant=True)


class Generations(ABC, Generic[Opened]):
    """The generations of one collection, table or index.

    The process may be killed during any method. `create` is then never called with that number
    again, and the other methods are called again with the same arguments.
    """

    def check(self) -> None:
        """Raise `StoreConfigurationError` if a swap could not work. It is asked before a build."""

    @abstractmethod
    def numbers(self) -> list[int]:
        """Return the numbers of the generations that exist. The live collection is not one."""

    @abstractmethod
    def open(self, number: int) -> Opened:
        """Return a store or sink like the live one, which reads and writes a generation.

        It has the same `identity` as the live one, because it is to take that one's place.
        """

    @abstractmethod
    def create(self, number: int, *, empty: bool) -> None:
        """Make a generation with the live collection's settings and indexes.

        It gets the live documents too, unless it is to be `empty`. The live one may not exist.
        """

    def match_live(self, number: int) -> list[str]:
        """Give a generation the settings and indexes that the live collection has gained since.

        Return a sentence about each one that the generation's documents do not allow.
        """
        return []

    def keep_live(self, number: int) -> None:
        """Copy the live collection to a new generation, if `swap` is unable to move it there."""

    @abstractmethod
    def swap(self, incoming: int, outgoing: int) -> None:
        """Make a generation live in one quick step, so that readers never miss the live name.

        The former live collection becomes `outgoing`, or is discarded if that would take a copy.
        Afterwards `incoming` does not exist. If it did not exist before, nothing is done.
        """

    @abstractmethod
    def drop(self, number: int) -> None:
        """Remove a generation, if it exists."""


def generation_name(live_name: str, number: int) -> str:
    """Return the name of a collection's generation, such as `views._release_3`."""
    return live_name if number == LIVE else f"{live_name}._release_{number}"


def split_name(name: str) -> tuple[str, int]:
    """Return the live name and the generation that a collection's name stands for."""
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, LIVE)


def numbers_among(names: Iterable[str], live_name: str) -> list[int]:
    """Return the generations of one collection, given the names of all collections."""
    found = (number for base, number in map(split_name, names) if base == live_name)
    return sorted(number for number in found if number != LIVE)


def suffixes_among(names: Iterable[str], live_name: str) -> list[str]:
    """Return the suffixes of a collection's side stores, given the names of all collections."""
    bases = {base for base, _ in map(split_name, names)}
    beside = (base for base in bases if base.startswith(f"{live_name}._"))
    return sorted(base.removeprefix(f"{live_name}.") for base in beside)


def is_shared(suffix: str) -> bool:
    """Return whether all generations share a side store. A suffix may have several parts."""
    return not SHARED_SUFFIXES.isdisjoint(suffix.split("."))


def generation_of_side(suffix: str, number: int) -> int:
    """Return the generation of the side store that goes with a generation of its target."""
    return LIVE if is_shared(suffix) else number
