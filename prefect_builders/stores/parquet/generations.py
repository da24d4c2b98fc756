"""A Parquet folder's generations, which are hidden folders beside it.

No part is ever changed in place, so a copy of a folder consists of hard links. A swap exchanges two
folders in one step. Each generation has its number in the file `.release`. If the live folder has
the number 3, then generation 3 was swapped in, and a folder with its name holds the old live parts.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.generations import Generations, generation_name, numbers_among
from prefect_builders.stores.parquet.parts import Parts
from prefect_builders.stores.seams import BaseSink

_NUMBER_FILE = ".release"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def folder_of(live: Path, number: int) -> Path:
    """Return the folder of one generation."""
    return live.with_name(f".{generation_name(live.name, number)}")


class FolderGenerations(Generations[BaseSink]):
    """The generations of the folder `live`, whose rows have the key field `key`.

    `opener` takes a generation's number, and returns a sink that writes that generation.
    """

    def __init__(self, live: Path, key: str, opener: Callable[[int], BaseSink]) -> None:
        self._live = live
        self._parts = Parts(live, key)
        self._opener = opener

    def check(self) -> None:
        try:
            if self._live.is_mount():
                raise OSError("it is a mount point")
            self._live.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=self._live.parent) as temporary:
                first = Path(temporary, "first")
                first.touch()
                Path(temporary, "second").hardlink_to(first)
                Path(temporary, "third").mkdir()
                _exchange(first, Path(temporary, "third"))
        except OSError as error:
            raise StoreConfigurationError(
                f"{self._live} cannot be staged, because it cannot be exchanged with a folder "
                f"beside it: {error}. Use a local disk on Linux, or run without staging."
            ) from None

    def numbers(self) -> list[int]:
        names = (path.name.removeprefix(".") for path in self._live.parent.glob(".*"))
        return [
            each for each in numbers_among(names, self._live.name) if not self._is_swapped(each)
        ]

    def _is_swapped(self, number: int) -> bool:
        file = self._live / _NUMBER_FILE
        return file.exists() and file.read_text() == str(number)

    def open(self, number: int) -> BaseSink:
        return self._opener(number)

    def create(self, number: int, *, empty: bool) -> None:
        folder = folder_of(self._live, number)
        folder.mkdir(parents=True)
        # A new state counts from 1 again, so the live folder may have this very number.
        if self._is_swapped(number):
            (self._live / _NUMBER_FILE).unlink()
        (folder / _NUMBER_FILE).write_text(str(number))
        if self._live.exists():
            shutil.copymode(self._live, folder)
        with self._parts.locked(to_write=False) as parts:
            for part in [] if empty else parts:
                (folder / part.path.name).hardlink_to(part.path)

    def keep_live(self, number: int) -> None:
        if self._live.exists():
            self.create(number, empty=False)

    def swap(self, incoming: int, outgoing: int) -> None:
        if incoming in self.numbers():
            with self._parts.locked(to_write=True):
                _exchange(folder_of(self._live, incoming), self._live)
        self.drop(incoming)

    def drop(self, number: int) -> None:
        folder = folder_of(self._live, number)
        if folder.exists():
            shutil.rmtree(folder)


def _exchange(first: Path, second: Path) -> None:
    """Give each of two paths what the other had, in one step. Python has no function for this."""
    try:
        rename = ctypes.CDLL(None, use_errno=True).renameat2
    except AttributeError:
        raise OSError("this system lacks renameat2") from None
    if rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
