"""Nodes that move a DataFrame into and out of any store."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from prefect_builders.dataflow.node import InputNode, OutputNode
from prefect_builders.dataflow.nodes.pandas.column_names import with_index_as_columns
from prefect_builders.dataflow.nodes.pandas.documents import (
    as_documents,
    as_table,
    check_keys,
    synchronize,
)
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.engine.checks import hold_back
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental import marks
from prefect_builders.stores import Store, as_store
from prefect_builders.stores.documents.paths import MISSING, get_path
from prefect_builders.stores.documents.values import Document, order_key


class StoreReader(InputNode):
    """Read a store's documents, in key order, without a builder's failure records and orphans.

    Parameters
    ----------
    node_id : str
        The node's id.
    store : Store
        One of ours or of maggma's.
    query : dict, optional
        Read only the documents that match.
    columns : list of str, optional
        The fields to read, dotted or not. By default, all but `_id` and a builder's bookkeeping.

    Output
    ------
    dataset : pandas.DataFrame
        A row for each document.
    """

    _output_vars = {"dataset": pd.DataFrame}
    _keeps_id = True  # The table has an `_id` column if that is the store's key.

    def __init__(
        self,
        node_id: str,
        store: Store,
        query: Document | None = None,
        columns: list[str] | None = None,
    ) -> None:
        super().__init__(node_id)
        as_store(store)
        self.store = store
        self.parameters = Parameters(
            query=KeyValueParameter("query", dict[str, Any], query),
            columns=KeyValueParameter("columns", list[str], columns),
        )

    def execute(self) -> None:
        store = as_store(self.store)
        columns = self.parameters.columns.value
        store.connect_without_creating()
        if not store.exists():
            raise ConfigurationError(
                f"{store.name} does not exist. Check its name, and that it has been written to."
            )
        hold_back(self.node_id, [store])
        needed = [store.key, marks.FIELD, "_bt", "state", "error", *(columns or ())]
        fields = sorted({name.partition(".")[0] for name in needed}) if columns else None
        found = list(store.query(criteria=self.parameters.query.value, properties=fields))
        rows = list(filter(marks.is_live, found))
        if failures := sum(map(marks.is_failure, found)):
            self.logger.warning("%s: %d failure records left out.", store.name, failures)
        if orphans := len(found) - len(rows) - failures:
            self.logger.info("%s: %d orphans left out.", store.name, orphans)
        rows.sort(key=lambda document: order_key(get_path(document, store.key)))
        for name in columns or ():
            if rows and all(get_path(row, name, MISSING) is MISSING for row in rows):
                self.logger.warning("%s: no document has the field %r.", store.name, name)
        hidden = list(marks.BOOKKEEPING)
        if not (self._keeps_id and store.key == "_id"):
            hidden.append("_id")
        table = as_table(rows, columns)
        self.dataset = table if columns else table.drop(columns=hidden, errors="ignore")

    def _reads(self) -> Iterable[Any]:
        return [self.store]

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.PANDAS, TypeTag.INPUT)


class StoreWriter(OutputNode):
    """Write each row as the document with its key, so that writing twice duplicates nothing.

    Only rows that differ are written and get a new `last_updated`, so builders redo only those.

    Parameters
    ----------
    node_id : str
        The node's id.
    store : Store
        One of ours or of maggma's. Its key must be a column with no gaps and no repeats.
    delete_missing : bool
        Remove the documents that no row has the key of. An empty table is then refused.

    Input
    -----
    dataset : pandas.DataFrame
        The rows. A missing value is stored as null.
    """

    _input_vars = {"dataset": pd.DataFrame}
    dataset: pd.DataFrame

    def __init__(self, node_id: str, store: Store, delete_missing: bool = False) -> None:
        super().__init__(node_id)
        as_store(store)
        self.store = store
        self.parameters = Parameters(
            delete_missing=KeyValueParameter("delete_missing", bool, delete_missing)
        )

    def execute(self) -> None:
        store = as_store(self.store)
        table = with_index_as_columns(self.dataset)
        delete_missing = self.parameters.delete_missing.value
        if delete_missing and table.empty:
            raise ConfigurationError(f"there are no rows, so all of {store.name} would be deleted.")
        check_keys(table, store.key)
        store.connect()
        with store.deferred():
            written = synchronize(store, as_documents(table), delete_missing)
        self.logger.info("%s: %d of %d rows were new or changed.", store.name, written, len(table))

    def _writes(self) -> Iterable[Any]:
        return [self.store]

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.PANDAS, TypeTag.OUTPUT)
