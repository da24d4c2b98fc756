"""Creating a table from a pydantic model."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

from bson import ObjectId
from psycopg import sql

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.postgres.database import Connection

if TYPE_CHECKING:
    from pydantic import BaseModel

# A subclass comes before its base.
_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "bigint",
    float: "double precision",
    str: "text",
    bytes: "bytea",
    datetime: "timestamptz",
    date: "date",
    time: "time",
    Decimal: "numeric",
    UUID: "uuid",
    ObjectId: "text",
    PurePath: "text",
}
_JSON = "jsonb"
_OF_PGVECTOR = ("vector", "halfvec", "sparsevec")


def check_model(model: Any, key: str, column_types: Mapping[str, str]) -> None:
    """Raise `StoreConfigurationError` unless these arguments of a sink describe a table."""
    if model is None:
        if column_types:
            raise StoreConfigurationError("column_types is for a table that model= creates.")
        return
    if not (isinstance(model, type) and hasattr(model, "model_fields")):
        raise StoreConfigurationError(f"model must be a pydantic model class, not {model!r}.")
    for name in (key, *column_types):
        if name not in model.model_fields:
            raise StoreConfigurationError(
                f"{model.__name__} has no field {name!r} (its fields: "
                f"{', '.join(model.model_fields)}). The key and each of column_types must be one."
            )


def create_table(
    connection: Connection,
    table: sql.Identifier,
    model: type[BaseModel],
    key: str,
    column_types: Mapping[str, str],
) -> None:
    """Create the table unless it exists, with a column for each of the model's fields."""
    # Two runs may both find it missing, and IF NOT EXISTS does not make one wait for the other.
    connection.execute("SELECT pg_advisory_xact_lock(hashtext('prefect-builders'))")
    definitions = []
    for name, field in model.model_fields.items():
        column_type = column_types.get(name) or _column_type(field.annotation)
        _check_type(connection, name, column_type)
        definition = sql.SQL("{} {}").format(sql.Identifier(name), sql.SQL(column_type))
        takes_none = not {NoneType, Any}.isdisjoint(_alternatives(field.annotation))
        if name == key:
            definition += sql.SQL(" PRIMARY KEY")
        elif field.is_required() and not takes_none:
            definition += sql.SQL(" NOT NULL")
        definitions.append(definition)
    statement = sql.SQL("CREATE TABLE IF NOT EXISTS {} ({})")
    connection.execute(statement.format(table, sql.SQL(", ").join(definitions)))


def _check_type(connection: Connection, name: str, column_type: str) -> None:
    """Have the server confirm that the text is the name of a type, and nothing more."""
    if column_type.partition("(")[0].strip() in _OF_PGVECTOR:
        connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
    [(found,)] = connection.execute("SELECT to_regtype($1)", [column_type])
    if found is None:
        raise StoreConfigurationError(f"the database has no type {column_type!r} for {name!r}.")


def _alternatives(annotation: Any) -> list[Any]:
    """Return the types that a value with this annotation may have."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in _alternatives(member)]
    if origin is Literal:
        return [type(value) for value in get_args(annotation)]
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [type(member.value) for member in annotation]
    return [origin or annotation]


def _column_type(annotation: Any) -> str:
    """Return the type that holds all of a field's values. Lists, models and mixtures are JSON."""
    found = {_type_for(kind) for kind in _alternatives(annotation) if kind is not NoneType}
    if found == {_TYPES[int], _TYPES[float]}:
        return _TYPES[float]
    return found.pop() if len(found) == 1 else _JSON


def _type_for(kind: Any) -> str:
    for base, column_type in _TYPES.items():
        if isinstance(kind, type) and issubclass(kind, base):
            return column_type
    return _JSON
