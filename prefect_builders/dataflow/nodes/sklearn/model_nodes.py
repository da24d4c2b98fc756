"""The scikit-learn nodes. The target travels as a column of the table."""

from __future__ import annotations

from typing import Annotated, Any

import pandas as pd
from pydantic import Field
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import train_test_split

from prefect_builders.dataflow.node import ComputationalNode
from prefect_builders.dataflow.nodes.pandas.column_names import require_columns, require_distinct
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.errors import ConfigurationError

Share = Annotated[float, Field(gt=0, lt=1)]


class SklearnSplit(ComputationalNode):
    """Split the rows at random into a training set and a test set.

    Parameters
    ----------
    node_id : str
        The node's id.
    test_size : float
        The share of the rows that go to the test set.
    stratify : str, optional
        A column whose values keep their proportions in both sets.
    random_state : int or None
        The seed. With None, each run and each retry splits differently.

    Input
    -----
    dataset : pandas.DataFrame
        The table.

    Output
    ------
    train : pandas.DataFrame
        The rows to fit to.
    test : pandas.DataFrame
        The others.
    """

    _input_vars = {"dataset": pd.DataFrame}
    _output_vars = {"train": pd.DataFrame, "test": pd.DataFrame}
    dataset: pd.DataFrame

    def __init__(
        self,
        node_id: str,
        test_size: float = 0.25,
        stratify: str | None = None,
        random_state: int | None = 0,
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            test_size=KeyValueParameter("test_size", Share, test_size),
            stratify=KeyValueParameter("stratify", str, stratify),
            random_state=KeyValueParameter("random_state", int, random_state),
        )

    def execute(self) -> None:
        options = self.parameters.get_dict()
        if column := options["stratify"]:
            require_columns(self.dataset.columns, [column])
            options["stratify"] = self.dataset[column]
        self.train, self.test = train_test_split(self.dataset, **options)

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.SKLEARN, TypeTag.TRANSFORMER)


class SklearnFit(ComputationalNode):
    """Fit a copy of any estimator or pipeline.

    Parameters
    ----------
    node_id : str
        The node's id.
    estimator : sklearn.base.BaseEstimator
        It is left as it is.
    target : str, optional
        The column to predict. Unsupervised estimators need none.
    features : list of str, optional
        The columns to learn from. By default, all but the target.

    Input
    -----
    dataset : pandas.DataFrame
        The training set.

    Output
    ------
    model : sklearn.base.BaseEstimator
        The fitted estimator.
    """

    _input_vars = {"dataset": pd.DataFrame}
    _output_vars = {"model": BaseEstimator}
    dataset: pd.DataFrame

    def __init__(
        self,
        node_id: str,
        estimator: Any,
        target: str | None = None,
        features: list[str] | None = None,
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            estimator=KeyValueParameter("estimator", BaseEstimator, estimator, is_mandatory=True),
            target=KeyValueParameter("target", str, target),
            features=KeyValueParameter("features", list[str], features),
        )
        if target in (features or ()):
            raise ConfigurationError(f"node {node_id!r}: the target {target!r} is also a feature.")

    def execute(self) -> None:
        target = self.parameters.target.value
        features = self.parameters.features.value
        if not features:
            features = [name for name in self.dataset.columns if name != target]
        require_columns(self.dataset.columns, [*features, target] if target else features)
        self.model = clone(self.parameters.estimator.value)
        self.model.fit(self.dataset[features], self.dataset[target] if target else None)

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.SKLEARN, TypeTag.ESTIMATOR)


class SklearnPredict(ComputationalNode):
    """Add a column with a fitted model's predictions.

    Parameters
    ----------
    node_id : str
        The node's id.
    column : str
        The new column's name.

    Input
    -----
    model : sklearn.base.BaseEstimator
        A fitted estimator.
    dataset : pandas.DataFrame
        Rows that have the columns that it was fitted to.

    Output
    ------
    dataset : pandas.DataFrame
        The same rows, with the predictions.
    """

    _input_vars = {"model": BaseEstimator, "dataset": pd.DataFrame}
    _output_vars = {"dataset": pd.DataFrame}
    model: Any
    dataset: pd.DataFrame

    def __init__(self, node_id: str, column: str = "prediction") -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            column=KeyValueParameter("column", str, column, is_mandatory=True)
        )

    def execute(self) -> None:
        if not hasattr(self.model, "predict"):
            raise ConfigurationError(f"a {type(self.model).__name__} cannot predict.")
        column = self.parameters.column.value
        features = list(getattr(self.model, "feature_names_in_", self.dataset.columns))
        require_columns(self.dataset.columns, features)
        require_distinct([*self.dataset.columns, column])
        self.dataset[column] = self.model.predict(self.dataset[features])

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.SKLEARN, TypeTag.ESTIMATOR)
