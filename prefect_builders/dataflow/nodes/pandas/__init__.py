"""Nodes for pandas DataFrames: CSV files, stores, and the transformations between them."""

from prefect_builders.dataflow.extras import require

require("pandas", "pandas")

from .column_nodes import (  # noqa: E402
    PandasGroupBy,
    PandasPivot,
    PandasRenameColumns,
    PandasSelectColumns,
)
from .csv_nodes import PandasCSVLoader, PandasCSVWriter  # noqa: E402
from .mongo_nodes import MongoCSVReader, MongoCSVWriter  # noqa: E402
from .row_nodes import PandasDropNan, PandasFilterRows, PandasNode, PandasSelectRows  # noqa: E402
from .store_nodes import StoreReader, StoreWriter  # noqa: E402

__all__ = [
    "MongoCSVReader",
    "MongoCSVWriter",
    "PandasCSVLoader",
    "PandasCSVWriter",
    "PandasDropNan",
    "PandasFilterRows",
    "PandasGroupBy",
    "PandasNode",
    "PandasPivot",
    "PandasRenameColumns",
    "PandasSelectColumns",
    "PandasSelectRows",
    "StoreReader",
    "StoreWriter",
]
