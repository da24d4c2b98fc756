"""Nodes that change a DataFrame's columns or its shape."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Literal

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.column_names import require_columns, require_distinct
from prefect_builders.dataflow.nodes.pandas.large_integers import (
    INT64_LIMIT,
    exact_column,
    has_large_integers,
)
from prefect_builders.dataflow.nodes.pandas.row_nodes import PandasNode
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.errors import ConfigurationError

Aggregate = Literal[
    "count", "size", "nunique", "sum", "mean", "median", "std", "min", "max", "first", "last"
]
_ARITHMETIC = ("sum", "mean", "median", "std")
_EXACT = ("sum", "min", "max", "first", "last")


class PandasSelectColumns(PandasNode):
    """Keep some columns.

    Parameters
    ----------
    node_id : str
        The node's id.
    columns : list of str
        Their names, in the order wanted.
    """

    def __init__(self, node_id: str, columns: list[str]) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            columns=KeyValueParameter("columns", list[str], columns, is_mandatory=True)
        )
        require_distinct(self.parameters.columns.value)

    def execute(self) -> None:
        require_columns(self.dataset.columns, self.parameters.columns.value)
        self.dataset = self.dataset[self.parameters.columns.value]


class PandasRenameColumns(PandasNode):
    """Rename some columns.

    Parameters
    ----------
    node_id : str
        The node's id.
    columns : dict
        The new name for each old one.
    """

    def __init__(self, node_id: str, columns: dict[str, str]) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            columns=KeyValueParameter("columns", dict[str, str], columns, is_mandatory=True)
        )

    def execute(self) -> None:
        require_columns(self.dataset.columns, self.parameters.columns.value)
        self.dataset = self.dataset.rename(**self.parameters.get_dict())
        require_distinct(self.dataset.columns)


class PandasGroupBy(PandasNode):
    """Make one row for each group. Rows that lack a grouping value form a group too.

    Parameters
    ----------
    node_id : str
        The node's id.
    by : list of str
        The columns whose values a group shares.
    aggregates : dict
        For each new column, a column and a function: `{"worst": ("delay", "max")}`. The functions
        are count, size, nunique, sum, mean, median, std, min, max, first and last.
    """

    def __init__(
        self, node_id: str, by: list[str], aggregates: dict[str, tuple[str, Aggregate]]
    ) -> None:
        super().__init__(node_id)
        kind = dict[str, tuple[str, Aggregate]]
        self.parameters = Parameters(
            by=KeyValueParameter("by", list[str], by or None, is_mandatory=True),
            aggregates=KeyValueParameter("aggregates", kind, aggregates or None, is_mandatory=True),
        )
        require_distinct([*by, *aggregates])

    def execute(self) -> None:
        aggregates = self.parameters.aggregates.value
        groups = _groups(self.dataset, self.parameters.by.value, aggregates.values())
        columns = {name: groups[column].agg(how) for name, (column, how) in aggregates.items()}
        self.dataset = pd.DataFrame(columns).reset_index()


class PandasPivot(PandasNode):
    """Make a row for each value of `index`, and a column for each value of `columns`.

    Parameters
    ----------
    node_id : str
        The node's id.
    index : list of str
        The columns whose values name the rows.
    columns : str
        The column whose values name the new columns.
    values : str
        The column that fills the cells.
    aggregate : str
        How the values of one cell are combined. Any function of `PandasGroupBy`.
    """

    def __init__(
        self,
        node_id: str,
        index: list[str],
        columns: str,
        values: str,
        aggregate: Aggregate = "mean",
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            index=KeyValueParameter("index", list[str], index or None, is_mandatory=True),
            columns=KeyValueParameter("columns", str, columns, is_mandatory=True),
            values=KeyValueParameter("values", str, values, is_mandatory=True),
            aggregate=KeyValueParameter("aggregate", Aggregate, aggregate, is_mandatory=True),
        )
        require_distinct([*index, columns])

    def execute(self) -> None:
        index = self.parameters.index.value
        columns = self.parameters.columns.value
        values = self.parameters.values.value
        aggregate = self.parameters.aggregate.value
        # `pivot_table` would drop the rows that lack an index value.
        groups = _groups(self.dataset, [*index, columns], [(values, aggregate)])
        cells = groups[values].agg(aggregate)
        if has_large_integers(cells):
            cells = cells.convert_dtypes()  # or an empty cell would make floats of them
        table = cells.unstack(columns)
        table.columns = ["missing" if pd.isna(name) else str(name) for name in table.columns]
        require_distinct([*index, *table.columns])
        self.dataset = table.reset_index()


def _groups(table: pd.DataFrame, by: list[str], aggregates: Collection[tuple[str, str]]) -> Any:
    """Group the rows, and refuse an aggregate that pandas would compute wrongly."""
    require_columns(table.columns, by)
    exact = list(by)
    for column, how in aggregates:
        require_columns(table.columns, [column])
        if how in _EXACT:
            exact.append(column)
        if how in _ARITHMETIC and pd.api.types.infer_dtype(table[column]) == "string":
            raise ConfigurationError(f"column {column!r} holds text, which has no {how}.")
    for name in exact:
        if table[name].dtype == object and has_large_integers(table[name]):
            table = table.assign(**{name: _as_integers(table[name])})
    groups = table.groupby(by, dropna=False, observed=True)
    for column, how in aggregates:
        if how == "sum" and table[column].dtype.kind in "iu":  # numpy would wrap around
            sums = groups[column].mean() * groups[column].count()
            if (sums.abs() >= float(INT64_LIMIT)).any():
                raise ConfigurationError(f"a sum of column {column!r} does not fit in 64 bits.")
    return groups


def _as_integers(column: pd.Series[Any]) -> Any:
    """Give a column an integer dtype, so that pandas makes no floats of its groups' values."""
    exact = exact_column(column.tolist())
    if pd.api.types.infer_dtype(exact) == "mixed-integer-float":
        raise ConfigurationError(
            f"column {column.name!r} has both floats and integers above 2^53, which would lose "
            "digits. Convert it to text, to integers or to floats first."
        )
    return exact.set_axis(column.index)
