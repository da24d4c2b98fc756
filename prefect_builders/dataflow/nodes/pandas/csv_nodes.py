"""Nodes that read and write CSV files."""

from __future__ import annotations

import uuid
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
from pydantic import AfterValidator, Field, NonNegativeInt

from prefect_builders.dataflow.node import InputNode, OutputNode
from prefect_builders.dataflow.nodes.pandas.column_names import (
    require_columns,
    with_index_as_columns,
)
from prefect_builders.dataflow.nodes.pandas.csv_cells import as_cells
from prefect_builders.dataflow.nodes.pandas.csv_rows import read_rows
from prefect_builders.dataflow.nodes.pandas.csv_table import text_table
from prefect_builders.dataflow.nodes.pandas.csv_values import ColumnType, ValueRules, typed_table
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.errors import ConfigurationError


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(error) from None
    return name


Delimiter = Annotated[str, Field(pattern=r'^[^"\r\n]$')]
Encoding = Annotated[str, AfterValidator(_known_encoding)]


class PandasCSVLoader(InputNode):
    """Read a CSV file as a spreadsheet saves it, or say why it cannot be read.

    A column holds numbers only if all its cells are written as numbers, so codes such as `NA`,
    `0E8` and `007` stay text. Titles above the header and empty rows are passed over.

    Parameters
    ----------
    node_id : str
        The node's id.
    path : str or Path
        The file, of at most 1 GB. It may be packed as `.gz` or `.zip`.
    delimiter : str, optional
        By default it is found: a comma, a semicolon, a tab or a bar.
    decimal : "." or ",", optional
        The decimal mark. It is needed if all of a column's numbers could be read both ways.
    encoding : str
        The file's encoding.
    skip_rows : int
        The number of lines above the header, if it is not found by itself.
    skip_footer : int, optional
        The number of rows to leave out at the end. A last row of totals is refused without it.
    types : dict, optional
        For any column, `"text"`, `"number"`, `"boolean"` or `"date"`. Dates are otherwise text.
    date_format : str, optional
        A `strptime` format for the date columns. By default they are ISO 8601.
    na_values : list of str, optional
        Texts that mean a missing value in every column, as an empty cell does.
    header_rows : int, optional
        The number of rows that the header has. The first gives the names, and the others are left
        out. With 0, the columns are `column_1`, `column_2` and so on. Without it, a header that
        looks like data is refused, and so is a row of units under the names.

    Output
    ------
    dataset : pandas.DataFrame
        The table.
    """

    _output_vars = {"dataset": pd.DataFrame}

    def __init__(
        self,
        node_id: str,
        path: str | Path,
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str = "utf-8-sig",
        skip_rows: int = 0,
        skip_footer: int | None = None,
        types: dict[str, ColumnType] | None = None,
        date_format: str | None = None,
        na_values: list[str] | None = None,
        header_rows: int | None = None,
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            path=KeyValueParameter("path", Path, path, is_mandatory=True),
            delimiter=KeyValueParameter("delimiter", Delimiter, delimiter),
            encoding=KeyValueParameter("encoding", Encoding, encoding, is_mandatory=True),
            skip_rows=KeyValueParameter("skip_rows", NonNegativeInt, skip_rows, is_mandatory=True),
            skip_footer=KeyValueParameter("skip_footer", NonNegativeInt, skip_footer),
            types=KeyValueParameter("types", dict[str, ColumnType], types or {}),
            na_values=KeyValueParameter("na_values", list[str], na_values or []),
            decimal=KeyValueParameter("decimal", Literal[".", ","], decimal),
            date_format=KeyValueParameter("date_format", str, date_format),
            header_rows=KeyValueParameter("header_rows", NonNegativeInt, header_rows),
        )
        self.parameters.add_group("rows", ["delimiter", "encoding", "skip_rows"])
        self.parameters.add_group("values", ["types", "na_values", "decimal", "date_format"])

    def _reads_files(self) -> list[Path]:
        return [self.parameters.path.value]

    def execute(self) -> None:
        path = self.parameters.path.value
        try:
            self.dataset = self._load(path)
        except ConfigurationError as error:
            raise ConfigurationError(f"{path}: {error}") from None

    def _load(self, path: Path) -> pd.DataFrame:
        parameters = self.parameters
        header_rows = parameters.header_rows.value
        rows, delimiter = read_rows(path.expanduser(), **parameters.get_dict_from_group("rows"))
        table = text_table(rows, parameters.skip_footer.value, header_rows)
        del rows  # They take as much memory as the table.
        require_columns(table.columns, parameters.types.value)
        warn = partial(self.logger.warning, "%s: %s", path)
        rules = ValueRules(warn, **parameters.get_dict_from_group("values"))
        return typed_table(table, rules, delimiter, may_have_units=header_rows is None)

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.PANDAS, TypeTag.INPUT)


class PandasCSVWriter(OutputNode):
    """Write a CSV file. It replaces the old one only once it is complete.

    Lists and sub-documents are written as JSON, and ids as text. Text that a spreadsheet would run
    as a formula gets an apostrophe in front.

    Parameters
    ----------
    node_id : str
        The node's id.
    path : str or Path
        The file. A name that ends in `.gz` or `.zip` is packed.
    delimiter : str
        What goes between the cells.
    encoding : str
        Excel needs `"utf-8-sig"` to show accents.

    Input
    -----
    dataset : pandas.DataFrame
        The table. Its index is written too, unless it is of integers and has no name.
    """

    _input_vars = {"dataset": pd.DataFrame}
    dataset: pd.DataFrame

    def __init__(
        self, node_id: str, path: str | Path, delimiter: str = ",", encoding: str = "utf-8"
    ) -> None:
        super().__init__(node_id)
        self.parameters = Parameters(
            path=KeyValueParameter("path", Path, path, is_mandatory=True),
            delimiter=KeyValueParameter("delimiter", Delimiter, delimiter, is_mandatory=True),
            encoding=KeyValueParameter("encoding", Encoding, encoding, is_mandatory=True),
        )

    def _writes_files(self) -> list[Path]:
        return [self.parameters.path.value]

    def execute(self) -> None:
        given = self.parameters.get_dict()
        path = given["path"].expanduser().resolve()
        table = with_index_as_columns(self.dataset)
        # The draft has the final name in another folder, because a packed file records its name.
        draft = path.parent / f".draft-{uuid.uuid4().hex}" / path.name
        try:
            draft.parent.mkdir(parents=True)
            try:
                as_cells(table).to_csv(
                    draft,
                    index=False,
                    sep=given["delimiter"],
                    encoding=given["encoding"],
                    lineterminator="\r\n",  # or a lone \r in a cell would not be quoted
                )
                if path.is_file():
                    draft.chmod(path.stat().st_mode)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
                draft.parent.rmdir()
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(f"cannot write {path}: {error}") from None

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.PANDAS, TypeTag.OUTPUT)
