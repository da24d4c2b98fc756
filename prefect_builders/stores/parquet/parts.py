"""The files of a Parquet folder, which are called parts.

A row stays in the part that it was first written to. So an edit replaces one file, and a reader
never finds a row twice or not at all.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefect_builders.errors import StoreConfigurationError

_PART = re.compile(r"part-(\d{6,})\.parquet")
_UNFINISHED = ".unfinished"  # Readers pass over a name that starts with a dot.


class PartFile(NamedTuple):
    """What one file holds. `least` and `greatest` are keys, and None if it has no rows.

    `filled` has the dotted path of each field that is not null in every row.
    """

    path: Path
    schema: pa.Schema
    rows: int
    size: int
    least: Any
    greatest: Any
    filled: frozenset[str]

    def read(self, columns: list[str] | None = None) -> pa.Table:
        with pq.ParquetFile(self.path) as file:
            return file.read(columns, use_threads=False)


class Parts:
    """Lists, replaces and removes the parts in one folder."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder = folder
        self._key = key
        self._known: dict[tuple[str, int, int, int], PartFile] = {}
        """The parts that were listed last, by name, inode, size and time of change."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self._folder, self._key)

    @contextmanager
    def locked(self, *, to_write: bool) -> Iterator[list[PartFile]]:
        """Give the parts, and keep other writers out. The lock ends with its process."""
        if to_write:
            self._folder.mkdir(parents=True, exist_ok=True)
        elif not self._folder.exists():
            yield []
            return
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            yield self.listed()
            if to_write:  # The state is about to rely on the new names, even after a power cut.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def listed(self) -> list[PartFile]:
        """Return the parts in order. Only a file that has changed is opened."""
        known = {}
        for path in sorted(self._folder.iterdir()):
            if path.name.startswith((".", "_")):
                continue
            if not _PART.fullmatch(path.name):
                raise StoreConfigurationError(
                    f"{self._folder} has {path.name!r}, which readers would take for a part of "
                    "the data. Give the ParquetSink a folder of its own."
                )
            status = path.stat()
            version = (path.name, status.st_ino, status.st_size, status.st_ctime_ns)
            known[version] = self._known.get(version) or self._describe(path, status.st_size)
        self._known = known
        return list(known.values())

    def _describe(self, path: Path, size: int) -> PartFile:
        try:
            with pq.ParquetFile(path) as file:
                schema = file.schema_arrow
                filled = frozenset(_filled_paths(file))
                keys = file.read([self._key], use_threads=False)[self._key]
        except (pa.ArrowInvalid, KeyError):
            raise StoreConfigurationError(
                f"{path} is not a Parquet file with the column {self._key!r}. Delete it, and the "
                "next run writes its rows again."
            ) from None
        if not len(keys):
            return PartFile(path, schema, 0, size, None, None, filled)
        least = pc.min(keys).as_py()
        greatest = pc.max(keys).as_py()
        return PartFile(path, schema, len(keys), size, least, greatest, filled)

    def new_path(self) -> Path:
        """Return the path for one more part."""
        matches = map(_PART.fullmatch, os.listdir(self._folder))  # noqa: PTH208
        number = max((int(match[1]) for match in matches if match), default=0) + 1
        return self._folder / f"part-{number:06}.parquet"

    def save(self, path: Path, table: pa.Table) -> None:
        """Put a whole file in the path's place, in one step."""
        unfinished = self._folder / _UNFINISHED
        with unfinished.open("wb") as file:
            pq.write_table(table, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        # A file system may give the new file the inode and the times of an earlier one.
        self._known = {version: part for version, part in self._known.items() if part.path != path}


def _filled_paths(file: pq.ParquetFile) -> Iterator[str]:
    """Yield the paths that the file's statistics show to have values, and the paths above them."""
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if column.is_stats_set and column.statistics.num_values:
                names = column.path_in_schema.replace(".list.element", "").split(".")
                yield from accumulate(names, "{}.{}".format)
