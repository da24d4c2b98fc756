"""Describing SQLAlchemy's tables, columns and statements by what they declare.

Their private state holds addresses and caches, which differ in each process. So `values.py` digests
these descriptions instead.
"""

from __future__ import annotations

import sys
from typing import Any


def declared_contents(value: Any) -> list[Any] | None:
    """Return the parts that define a model's attribute, a table or a statement, or else None."""
    if not type(value).__module__.startswith("sqlalchemy."):
        return None
    sql = sys.modules["sqlalchemy"]
    if isinstance(value, sql.MetaData):
        return ["tables", value.schema]  # each table counts where the code uses it
    if isinstance(value, sql.Table):
        return ["table", value.fullname, list(value.columns)]
    if isinstance(value, sql.Column):
        return _column(value)
    if isinstance(value, sql.types.TypeEngine):
        return ["type", repr(value), getattr(value, "enum_class", None)]
    if isinstance(value, sql.sql.ClauseElement):
        compiled = value.compile()
        return ["statement", str(compiled), compiled.params]
    return _mapped_contents(value)


def _column(column: Any) -> list[Any]:
    defaults = [column.default, column.onupdate, column.server_default]
    references = sorted(key.target_fullname for key in column.foreign_keys)
    return [
        ["column", str(column.table), column.name, column.primary_key, column.nullable],
        column.type,
        [getattr(default, "arg", None) for default in defaults],
        references,
    ]


def _mapped_contents(value: Any) -> list[Any] | None:
    """Return the parts that define an object of SQLAlchemy's ORM, or else None."""
    orm = sys.modules.get("sqlalchemy.orm")
    if orm is None:
        return None
    if isinstance(value, orm.registry):
        return ["registry"]
    if isinstance(value, orm.ClassManager):
        return ["manager", value.class_]
    if not isinstance(value, orm.InstrumentedAttribute):
        return None
    mapped = value.property  # this resolves the names of related models, as a first query would
    if isinstance(mapped, orm.RelationshipProperty):
        joins = [mapped.primaryjoin, mapped.secondaryjoin, list(mapped.order_by or ())]
        return ["relationship", mapped.mapper.class_, mapped.uselist, joins]
    return ["attribute", value.class_, value.key, list(mapped.columns)]
