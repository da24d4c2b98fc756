"""Documents as Arrow tables, whose schema widens to hold them."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_builders.errors import InvalidDocument
from prefect_builders.stores.adapters.plain import plain_value
from prefect_builders.stores.documents.values import Document

_AS_THEY_ARE = {type(None), bool, int, float, str}


def arrow_value(value: Any) -> Any:
    """Return a document's value in types that Arrow knows. Identifiers become text."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, dict):
        return {name: arrow_value(member) for name, member in value.items()}
    if isinstance(value, list):
        return [arrow_value(member) for member in value]
    if isinstance(value, datetime):
        return value.replace(tzinfo=UTC)
    if isinstance(value, UUID):
        return str(value)
    return plain_value(value)


@contextmanager
def blaming_the_rows() -> Iterator[None]:
    """Turn Arrow's refusal of some value into `InvalidDocument`."""
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise InvalidDocument(f"it does not fit the Parquet columns: {error}") from None


def as_table(documents: list[Document], others: Iterable[pa.Schema]) -> pa.Table:
    """Return the documents with a schema that also holds any table with one of the `others`."""
    values = [arrow_value(document) for document in documents]
    names = dict.fromkeys(name for document in values for name in document)
    table = pa.table({name: [document.get(name) for document in values] for name in names})
    schema = widest([*others, table.schema])
    pq.write_table(schema.empty_table(), io.BytesIO())  # Parquet lacks some of Arrow's types.
    return conformed(table, schema)


def widest(schemas: list[pa.Schema]) -> pa.Schema:
    """Return the schema with every field of these, in which integers may have become floats."""
    return pa.unify_schemas(list(dict.fromkeys(schemas)), promote_options="permissive")


def narrowed(schema: pa.Schema, is_used: Callable[[str], bool]) -> pa.Schema:
    """Return the schema without the fields, at any depth, whose dotted paths are not in use."""
    return pa.schema(_used_fields(schema, "", is_used))


def _used_fields(
    fields: Iterable[pa.Field], prefix: str, is_used: Callable[[str], bool]
) -> list[pa.Field]:
    used = []
    for field in fields:
        path = prefix + field.name
        if not field.name or "." in field.name or field.name.startswith("$"):  # No path names it.
            used.append(field)
        elif is_used(path):
            used.append(field.with_type(_used_type(field.type, path, is_used)))
    return used


def _used_type(kind: pa.DataType, path: str, is_used: Callable[[str], bool]) -> pa.DataType:
    if pa.types.is_struct(kind):
        members = _used_fields(kind, f"{path}.", is_used)
        return pa.struct(members) if members else kind  # Parquet has no empty struct.
    if pa.types.is_list(kind) and pa.types.is_struct(kind.value_type):
        return pa.list_(kind.value_field.with_type(_used_type(kind.value_type, path, is_used)))
    return kind


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with another schema. Raise if a field that it keeps would lose a value."""
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif table[field.name].type == field.type:
            columns.append(table[field.name])
        else:  # Arrow's own cast cannot add a field to a struct in every version.
            columns.append(pa.array(table[field.name].to_pylist(), field.type))
    return pa.table(columns, schema=schema)
