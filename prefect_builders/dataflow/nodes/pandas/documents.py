"""Between a DataFrame's rows and a store's documents."""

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
from prefect_builders.stores.documents.values import Document, get_path, order_key

PAGE = 5_000


def as_documents(table: pd.DataFrame) -> Iterator[Document]:
    """Each row, with None for each missing value."""
    require_distinct(map(str, table.columns))
    for start in range(0, len(table), PAGE):
        page = table.iloc[start : start + PAGE].astype(object)
        for row in page.where(page.notna(), None).to_numpy().tolist():
            yield dict(zip(map(str, table.columns), row, strict=True))


def as_table(documents: Iterable[Document], columns: list[str] | None) -> pd.DataFrame:
    """The documents as rows. `columns` may be dotted, and by default are all their fields."""
    rows = list(documents)
    if columns:
        values = {name: [get_path(row, name) for row in rows] for name in columns}
    else:
        fields = dict.fromkeys(name for row in rows for name in row)
        values = {name: [row.get(name) for row in rows] for name in fields}
    return pd.DataFrame({name: exact_column(cells) for name, cells in values.items()})


def check_keys(table: pd.DataFrame, key: str) -> None:
    """A row with no key, or with another's, would be lost without a word."""
    require_columns(table.columns, [key])
    keys = table[key]
    if missing := int(keys.isna().sum()):
        raise ConfigurationError(f"{missing:,} rows have no {key!r}, which is the store's key.")
    for repeated in keys[keys.duplicated()].head(1).tolist():
        raise ConfigurationError(
            f"several rows have {key} {repeated!r}, but the store's key must be unique."
        )


def synchronize(store: Store, documents: Iterable[Document], delete_missing: bool) -> int:
    """Write the documents that differ from the stored ones, and return their number.

    The others keep their `last_updated`, so the builders that read them have nothing to redo.
    """
    written, seen, stamp = 0, set(), store.last_updated_field
    store.prepare([store.key])
    for page in grouper(documents, PAGE):
        keys = [document[store.key] for document in page]
        stored = {order_key(doc[store.key]): doc for doc, _ in store.fetch(keys)}
        now = datetime.now(UTC)
        fresh = {stamp: now.isoformat() if store.last_updated_type == "isoformat" else now}
        changed = []
        for document in page:
            try:
                # As the store will hold it.
                given = from_bson(to_bson(document, codec=store.codec), store.codec)
                seen.add(key := order_key(given[store.key]))
                old = stored.get(key, {})
                # A row's own time counts only if it is later. With one that the document has had
                # before, a builder would take the changed row for the one that it has built.
                if order_key(given.get(stamp)) > order_key(old.get(stamp)):
                    changed.append(store.encode(given))
                elif not _same(given, old, stamp, store.codec):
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


def _same(given: Document, stored: Document, stamp: str, codec: Codec) -> bool:
    ours = [stamp, "_id"] if given.get("_id") is None else [stamp]
    one, other = ({n: doc[n] for n in sorted(doc) if n not in ours} for doc in (given, stored))
    # As BSON, because Python finds 1 equal to True.
    return to_bson(one, codec=codec) == to_bson(other, repr, codec)
