"""Conversion between a DataFrame's rows and a store's documents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import pandas as pd

from prefect_builders.builders import grouper
from prefect_builders.dataflow.nodes.pandas.column_names import require_columns, require_distinct
from prefect_builders.dataflow.nodes.pandas.large_integers import exact_column
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.stores import Store
from prefect_builders.stores.documents.conversion import Codec
from prefect_builders.stores.documents.encoding import from_bson, to_bson
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.tables import dataframe_rows
from prefect_builders.stores.documents.values import Document, order_key

PAGE = 5_000


def as_documents(table: pd.DataFrame) -> Iterator[Document]:
    """Yield each row as a document, with None for each missing value."""
    require_distinct(map(str, table.columns))
    for start in range(0, len(table), PAGE):
        yield from dataframe_rows(table.iloc[start : start + PAGE])


def as_table(documents: Iterable[Document], columns: list[str] | None) -> pd.DataFrame:
    """Return the documents as rows. `columns` may be dotted, and by default are all the fields."""
    rows = list(documents)
    if columns:
        values = {name: [get_path(row, name) for row in rows] for name in columns}
    else:
        fields = dict.fromkeys(name for row in rows for name in row)
        values = {name: [row.get(name) for row in rows] for name in fields}
    return pd.DataFrame({name: exact_column(cells) for name, cells in values.items()})


def check_keys(table: pd.DataFrame, key: str) -> None:
    """Refuse a row with no key or with another row's key, which writing would lose."""
    require_columns(table.columns, [key])
    keys = table[key]
    if missing := int(keys.isna().sum()):
        raise ConfigurationError(f"{missing:,} rows have no {key!r}, which is the store's key.")
    if repeated := keys[keys.duplicated()].tolist():
        raise ConfigurationError(
            f"several rows have {key} {repeated[0]!r}, but the store's key must be unique."
        )


def synchronize(store: Store, documents: Iterable[Document], delete_missing: bool) -> int:
    """Write the documents that differ from the stored ones, and return their number.

    The others keep their `last_updated`, so the builders that read them have nothing to redo.
    """
    written = 0
    seen = set()
    time_field = store.last_updated_field
    store.prepare([store.key])
    for page in grouper(documents, PAGE):
        keys = [document[store.key] for document in page]
        stored = {order_key(doc[store.key]): doc for doc, _ in store.fetch(keys)}
        now = datetime.now(UTC)
        fresh = {time_field: now.isoformat() if store.last_updated_type == "isoformat" else now}
        changed = []
        for document in page:
            try:
                # The round trip gives the row the types that it will have in the store.
                given = from_bson(to_bson(document, codec=store.codec), store.codec)
                key = order_key(given[store.key])
                seen.add(key)
                old = stored.get(key, {})
                # A row's own time counts only if it is later. With one that the document has had
                # before, a builder would take the changed row for the one that it has built.
                if order_key(given.get(time_field)) > order_key(old.get(time_field)):
                    changed.append(store.encode(given))
                elif not _same(given, old, time_field, store.codec):
                    changed.append(store.encode(given | fresh))
            except InvalidDocument as error:
                row = f"{store.key} {document[store.key]!r}"
                raise InvalidDocument(f"cannot write the row with {row}: {error}") from None
        store.put(changed, new=not stored)
        written += len(changed)
    if delete_missing:
        present = (get_path(doc, store.key) for doc in store.scan(store.key, []))
        store.delete([key for key in present if order_key(key) not in seen])
    return written


def _same(given: Document, stored: Document, time_field: str, codec: Codec) -> bool:
    """Return whether a row equals a stored document, apart from the fields that writing adds."""
    added = [time_field, "_id"] if given.get("_id") is None else [time_field]

    def content(document: Document) -> Document:
        return {name: document[name] for name in sorted(document) if name not in added}

    # They are compared as BSON, because Python finds 1 equal to True.
    return to_bson(content(given), codec=codec) == to_bson(content(stored), repr, codec)
