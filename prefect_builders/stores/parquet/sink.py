"""`ParquetSink`: a folder of Parquet files that a template keeps in step."""

from __future__ import annotations

import copy
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from prefect_builders import limits
from prefect_builders.errors import InvalidDocument, StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.adapters.endpoints import SavedEndpoint
from prefect_builders.stores.documents.encoding import Encoded
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.generations import LIVE, generation_name
from prefect_builders.stores.parquet import tables
from prefect_builders.stores.parquet.generations import FolderGenerations, folder_of
from prefect_builders.stores.parquet.parts import PartFile, Parts
from prefect_builders.stores.seams import BaseSink, StateStore


class ParquetSink(BaseSink, SavedEndpoint):
    """A folder of Parquet files as the target of a template.

    All files have the same columns, which are found from the rows. A new field, a field that no row
    has any more, or a float in a column of integers, has every file rewritten once. A value of any
    other type fails its item.

    Parameters
    ----------
    folder
        The folder, which must hold nothing else. The first run creates it.
    key
        The column that identifies a row.
    state
        The store in which the builder remembers what the folder holds. Each sink needs its own.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, key: str = "id", state: StateStore
    ) -> None:
        if "." in key:
            raise StoreConfigurationError(f"a ParquetSink's key is a column, and {key!r} is none.")
        # Resolved now, because a worker process may have another working directory.
        self.folder = Path(folder).expanduser().resolve()
        self.key = key
        self.state = state
        self._parts = Parts(self.folder, key)
        self._generation = LIVE

    @property
    def name(self) -> str:
        return generation_name(self.folder.name, self._generation)

    @property
    def identity(self) -> str:
        return f"parquet://{self.folder}"

    @property
    def shared(self) -> bool:
        return True

    def generations(self) -> FolderGenerations:
        return FolderGenerations(self.folder, self.key, self._on_generation)

    def _on_generation(self, number: int) -> Self:
        twin = copy.copy(self)
        twin._generation = number
        twin._parts = Parts(folder_of(self.folder, number), self.key)
        return twin

    @contextmanager
    def _locked(self, *, to_write: bool) -> Iterator[list[PartFile]]:
        try:
            with self._parts.locked(to_write=to_write) as parts:
                yield parts
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise StoreConfigurationError(f"cannot use {self.folder}: {error}") from None
        except OSError as error:
            raise StoreUnavailable(f"cannot use {self.folder}: {error}") from None

    # Writing

    def put(self, rows: Sequence[Encoded]) -> None:
        if any(isinstance(row.key, dict | None) for row in rows):
            raise InvalidDocument("its key is null or has several parts, which Parquet cannot sort")
        documents = [row.document for row in rows]
        with self._locked(to_write=True) as parts, tables.blaming_the_rows():
            table = tables.as_table(documents, _schemas_in_use(parts))
            parts = self._conform(parts, table.schema)
            # Of two keys that are the same as Parquet has them, the later one counts.
            waiting = {key: position for position, key in enumerate(table[self.key].to_pylist())}
            for part, keys in self._parts_with(parts, list(waiting)):
                replacements = table.take([waiting.pop(key) for key in keys if key in waiting])
                self._parts.save(
                    part.path, pa.concat_tables([self._without(part, keys), replacements])
                )
            if waiting:
                self._add(table.take(list(waiting.values())))

    def _conform(self, parts: list[PartFile], schema: pa.Schema) -> list[PartFile]:
        """Give every part the schema, unless one has a value that the schema cannot hold."""
        narrow = [part for part in parts if part.schema != schema]
        for part in narrow:
            tables.conformed(part.read(), schema)
        for part in narrow:
            self._parts.save(part.path, tables.conformed(part.read(), schema))
        return self._parts.listed()

    def _parts_with(
        self, parts: list[PartFile], keys: list[Any]
    ) -> Iterator[tuple[PartFile, set[Any]]]:
        """Yield each part that has some of these keys, with those keys."""
        places = sorted(map(_place, keys))
        wanted = set(keys)
        for part in parts:
            if not part.rows:
                continue
            first = bisect_left(places, _place(part.least))
            if first < len(places) and places[first] <= _place(part.greatest):
                held = part.read([self.key])[self.key].to_pylist()
                if found := wanted.intersection(held):
                    yield part, found

    def _without(self, part: PartFile, keys: set[Any]) -> pa.Table:
        table = part.read()
        return table.filter([key not in keys for key in table[self.key].to_pylist()])

    def _add(self, table: pa.Table) -> None:
        """Put new rows into the smallest part while that has room, and the rest into new parts."""
        row_bytes = table.nbytes // len(table) + 1
        most = max(1, min(limits.PARQUET_PART_ROWS, limits.PARQUET_PART_BYTES // row_bytes))
        start = 0
        smallest = min(self._parts.listed(), key=lambda part: part.rows, default=None)
        if smallest and smallest.rows < most and smallest.size < limits.PARQUET_PART_BYTES:
            start = most - smallest.rows
            self._parts.save(smallest.path, pa.concat_tables([smallest.read(), table[:start]]))
        for first in range(start, len(table), most):
            self._parts.save(self._parts.new_path(), table[first : first + most])

    def delete(self, keys: Sequence[Any]) -> None:
        held_keys = [tables.arrow_value(key) for key in keys if not isinstance(key, dict)]
        with self._locked(to_write=True) as parts:
            # An emptied part stays until new rows fill it, since a reader may have listed it.
            for part, found in self._parts_with(parts, held_keys):
                self._parts.save(part.path, self._without(part, found))

    def end_writing(self) -> None:
        """Finish a widening that a kill has cut short. Give a folder with no rows a part too."""
        with self._locked(to_write=True) as parts:
            if not parts:
                self._parts.save(self._parts.new_path(), pa.table({self.key: pa.nulls(0)}))
            elif schemas := _schemas_in_use(parts):
                self._conform(parts, tables.widest(schemas))

    def drop_unused_fields(self, is_used: Callable[[str], bool]) -> None:
        with self._locked(to_write=True) as parts:
            if schemas := _schemas_in_use(parts):
                filled = set[str]().union(*(part.filled for part in parts))
                schema = tables.narrowed(
                    tables.widest(schemas), lambda path: path in filled or is_used(path)
                )
                self._conform(parts, schema)

    # Reading

    def count_rows(self) -> int:
        with self._locked(to_write=False) as parts:
            return sum(part.rows for part in parts)

    def read_rows(self) -> Iterator[Document]:
        with self._locked(to_write=False) as parts:
            pass  # Writers need not wait, since no part is ever removed.
        for part in parts:
            yield from part.read().to_pylist()

    def as_read(self, rows: Sequence[Encoded]) -> list[Document]:
        documents = [row.document for row in rows]
        with self._locked(to_write=False) as parts, tables.blaming_the_rows():
            converted: list[Document] = tables.as_table(
                documents, _schemas_in_use(parts)
            ).to_pylist()
        return converted


def _schemas_in_use(parts: list[PartFile]) -> list[pa.Schema]:
    """Return the schemas of the parts that have rows. An empty part binds no column to a type."""
    return [part.schema for part in parts if part.rows]


def _place(key: Any) -> Any:
    """Return a value by which keys of any types can be sorted together."""
    if isinstance(key, Decimal):
        return order_key(float(key))
    if isinstance(key, bytes):  # Arrow sorts bytes as text is sorted, and MongoDB by length.
        return order_key(key.hex())
    return order_key(key)
