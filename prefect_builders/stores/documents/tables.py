"""The rows of a table as documents. A table is a DataFrame of pandas, or an Arrow table."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from prefect_builders.stores.documents.values import Document

if TYPE_CHECKING:
    import pandas as pd


def table_rows(value: Any) -> list[Document] | None:
    """Return a table's rows, with None for each missing value. Return None for anything else."""
    # A value cannot come from a library that was never imported, so none is imported here.
    pandas = sys.modules.get("pandas")
    pyarrow = sys.modules.get("pyarrow")
    if pandas and isinstance(value, pandas.DataFrame):
        return dataframe_rows(_with_named_index_as_columns(value))
    if pyarrow and isinstance(value, pyarrow.Table | pyarrow.RecordBatch):
        _check_distinct(value.schema.names)
        return list(value.to_pylist())
    return None


def dataframe_rows(table: pd.DataFrame) -> list[Document]:
    """Return a DataFrame's rows without its index, with None for each missing value."""
    names = [str(name) for name in table.columns]
    _check_distinct(names)
    cells = table.astype(object)
    rows = cells.where(cells.notna(), None).to_numpy().tolist()
    return [dict(zip(names, row, strict=True)) for row in rows]


def has_shuffled_rows(value: Any) -> bool:
    """Return whether the value is a DataFrame whose row numbers show that it has been sorted."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(value, pandas.DataFrame)):
        return False
    are_row_numbers = value.index.name is None and value.index.dtype.kind == "i"
    return are_row_numbers and not value.index.is_monotonic_increasing and value.index.is_unique


def _with_named_index_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Keep a named index, which holds data after `set_index` or `groupby`."""
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(level=named) if named else table


def _check_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the table has {count} columns named {name!r}. Rename or drop one")
