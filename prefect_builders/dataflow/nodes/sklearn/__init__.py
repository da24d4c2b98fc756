"""Nodes that split a table, fit any scikit-learn estimator to it, and predict."""

from prefect_builders.dataflow.extras import require

require("sklearn", "pandas", "sklearn")

from .model_nodes import SklearnFit, SklearnPredict, SklearnSplit  # noqa: E402

__all__ = ["SklearnFit", "SklearnPredict", "SklearnSplit"]
