"""Nodes that choose a DataFrame's rows."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any, Literal

import pandas as pd

from prefect_builders.dataflow.node import ComputationalNode
from prefect_builders.dataflow.nodes.pandas.column_names import require_columns
from prefect_builders.dataflow.nodes.pandas.conditions import Condition
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.errors import ConfigurationError


class PandasNode(ComputationalNode):
    """The base of the nodes that take a DataFrame and give one.

    Input
    -----
    dataset : pandas.DataFrame
        The table.

    Output
    ------
    dataset : pandas.DataFrame
        The table as the node leaves it.
    """

    _input_vars = {"dataset": pd.DataFrame}
    _output_vars = {"dataset": pd.DataFrame}
    dataset: pd.DataFrame

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.PANDAS, TypeTag.TRANSFORMER)


class PandasSelectRows(PandasNode):
    """Mark the rows that meet some conditions. `PandasFilterRows` then keeps them.

    Parameters
    ----------
    node_id : str
        The node's id.
    select_nan : bool
        Add the condition that the row has a missing value.
    conditions : list of str, optional
        Each like `delay > 15 and origin in ['JFK', 'LGA']`. They are never run as Python code.
    match : "all" or "any"
        How many of the conditions a row must meet.

    Output
    ------
    selection : pandas.Series
        True for each row that is selected.
    """

    _output_vars = {"selection": pd.Series}

    def __init__(
        self,
        node_id: str,
        select_nan: bool = False,
        conditions: list[str] | None = None,
        match: Literal["all", "any"] = "all",
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            select_nan=KeyValueParameter("select_nan", bool, select_nan),
            conditions=KeyValueParameter("conditions", list[str], conditions or []),
            match=KeyValueParameter("match", Literal["all", "any"], match, is_mandatory=True),
        )
        if not (self._conditions() or select_nan):
            raise ConfigurationError(f"node {node_id!r} needs conditions, or select_nan=True.")

    def _conditions(self) -> list[Condition]:
        return list(map(Condition, self.parameters.conditions.value))

    def execute(self) -> None:
        masks = [condition.rows(self.dataset) for condition in self._conditions()]
        if self.parameters.select_nan.value:
            masks.append(self.dataset.isna().any(axis=1))
        join = operator.and_ if self.parameters.match.value == "all" else operator.or_
        self.selection = reduce(join, masks)


class PandasFilterRows(PandasNode):
    """Keep the selected rows.

    Parameters
    ----------
    node_id : str
        The node's id.

    Input
    -----
    selection : pandas.Series
        True for each row to keep, as `PandasSelectRows` gives it.
    """

    _input_vars = {"selection": pd.Series}
    selection: pd.Series[Any]

    def execute(self) -> None:
        if self.selection.dtype.kind != "b" or not self.selection.index.equals(self.dataset.index):
            raise ConfigurationError("selection must be True or False for each row of dataset.")
        self.dataset = self.dataset[self.selection]


class PandasDropNan(PandasNode):
    """Drop the rows, or the columns, that have missing values.

    Parameters
    ----------
    node_id : str
        The node's id.
    axis : "rows" or "columns"
        What to drop.
    how : "any" or "all"
        How many of its values must be missing.
    subset : list of str, optional
        Drop rows by these columns alone.
    """

    def __init__(
        self,
        node_id: str,
        axis: Literal["rows", "columns"] = "rows",
        how: Literal["any", "all"] = "any",
        subset: list[str] | None = None,
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            axis=KeyValueParameter("axis", Literal["rows", "columns"], axis, is_mandatory=True),
            how=KeyValueParameter("how", Literal["any", "all"], how, is_mandatory=True),
            subset=KeyValueParameter("subset", list[str], subset or None),
        )
        if subset and axis == "columns":
            raise ConfigurationError(f"node {node_id!r}: subset is for dropping rows.")

    def execute(self) -> None:
        require_columns(self.dataset.columns, self.parameters.subset.value or ())
        self.dataset = self.dataset.dropna(**self.parameters.get_dict())
