"""Row conditions. They are parsed and compared here, and never run as Python code."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from datetime import datetime
from functools import reduce
from typing import Any, TypeAlias

import pandas as pd

from prefect_builders.dataflow.nodes.pandas.column_names import require_columns
from prefect_builders.dataflow.nodes.pandas.large_integers import has_large_integers
from prefect_builders.errors import ConfigurationError

MAX_LENGTH = 100_000
Mask: TypeAlias = "pd.Series[Any]"
Test = Callable[[pd.DataFrame], Any]

_TEXT = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_OPERATOR = r"&&?|\|\|?|~|[<>!=]?=|#"
_TOKEN = re.compile(rf"""(?:{_TEXT})(?P<second_text>\s*["'])?|`(?P<column>[^`]*)`|{_OPERATOR}""")
# These are spelled as Python has them. A "#" becomes a syntax error, or it would hide the rest.
_WORDS = {"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "~": " not ", "=": "==", "#": "?"}
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ISO_DATE = r"\s*\d{4}-\d\d-\d\d"
_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean")
_KINDS = {"string": "text", **dict.fromkeys(_NUMBERS, "a number")}
_ALLOWED = "Compare columns with values, as in: delay > 15 and origin in ['JFK', 'LGA']"


class Condition:
    """Comparisons joined by `and`, `or` and `not`. As in SQL, a missing value satisfies none."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ConfigurationError(f"a condition may have at most {MAX_LENGTH:,} characters.")
        self.text = text
        self._columns: dict[str, str] = {}
        try:
            python = _TOKEN.sub(self._as_python, text).strip()
            self._test = self._compile(ast.parse(python, mode="eval"))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._error(f"is not a condition. {_ALLOWED}") from None

    def rows(self, table: pd.DataFrame) -> Mask:
        """Return True for each row that meets the condition."""
        try:
            mask: Mask = self._test(table).fillna(False).astype(bool)
        except TypeError as error:
            raise self._error(f"cannot be applied: {error}") from None
        return mask

    def _error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.text[:200]!r} {problem}")

    def _as_python(self, token: re.Match[str]) -> str:
        """Respell one token so that Python's parser accepts it."""
        if token["second_text"]:  # Python would join them, as in ['JFK' 'LGA'] and 'O''Hare'.
            raise ValueError
        if token["column"] is None:
            return _WORDS.get(token.group(), token.group())
        placeholder = f"_column_{len(self._columns)}_"
        self._columns[placeholder] = token["column"]
        return f" {placeholder} "

    def _compile(self, node: ast.AST) -> Test:
        """Turn a syntax tree into a function of a table, or raise `ValueError`."""
        match node:
            case ast.Expression(body):
                return self._compile(body)
            case ast.BoolOp(op, parts):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return _joined(join, [self._compile(part) for part in parts])
            case ast.UnaryOp(ast.Not(), operand):
                inner = self._compile(operand)
                return lambda table: ~inner(table)
            case ast.Compare(left, ops, rights):
                links = zip([left, *rights], ops, rights, strict=False)
                return _joined(operator.and_, [self._comparison(*link) for link in links])
            case ast.Name():
                column = self._operand(node)
                return lambda table: _as_booleans(column(table))
        raise ValueError

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Test:
        one = self._operand(left)
        other = self._operand(right)
        negated = isinstance(op, ast.NotEq | ast.IsNot | ast.NotIn)
        match left, op, right:
            case ast.Name(), ast.Eq() | ast.NotEq() | ast.Is() | ast.IsNot(), ast.Constant(None):
                return lambda table: one(table).isna() ^ negated
            case ast.Name(), ast.In() | ast.NotIn(), ast.List() | ast.Tuple() | ast.Set():
                return lambda table: _among(one(table), other(table)) ^ negated
            case (ast.Constant(None), _, _) | (_, _, ast.Constant(None)):
                raise ValueError
        sides = (left, right)
        simple = not any(isinstance(side, ast.List | ast.Tuple | ast.Set) for side in sides)
        if type(op) not in _COMPARISONS or not simple or ast.Name not in map(type, sides):
            raise ValueError
        return lambda table: _compare(_COMPARISONS[type(op)], one(table), other(table))

    def _operand(self, node: ast.expr) -> Test:
        if not isinstance(node, ast.Name):
            value = _literal(node)
            return lambda table: value
        name = self._columns.get(node.id, node.id)

        def column(table: pd.DataFrame) -> Any:
            require_columns(table.columns, [name])
            cells = table[name]
            return pd.to_datetime(cells) if pd.api.types.infer_dtype(cells) == "date" else cells

        return column


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return list(map(_literal, items))
    raise ValueError


def _joined(join: Callable[[Any, Any], Any], tests: list[Test]) -> Test:
    return lambda table: reduce(join, (test(table) for test in tests))


def _as_booleans(column: Any) -> Any:
    if column.notna().any() and pd.api.types.infer_dtype(column) != "boolean":
        raise TypeError(f"{column.name} is not True or False, so it needs a comparison.")
    return column.astype("boolean")


def _compare(compare: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    one = _as_date(one, other)
    other = _as_date(other, one)
    _check_kinds(one, other)
    missing = pd.isna(one) | pd.isna(other)
    if has_large_integers(one) or has_large_integers(other):
        one = _as_objects(one)
        other = _as_objects(other)
    return compare(one, other).astype("boolean").mask(missing)


def _as_objects(value: Any) -> Any:
    """Convert a column to Python's numbers, which compare an integer with a float exactly."""
    is_column = isinstance(value, pd.Series)
    return value.astype(object).where(value.notna(), None) if is_column else value


def _among(column: Any, values: list[Any]) -> Any:
    present: Any = [_as_date(value, column) for value in values if value is not None]
    one_of_each_kind = {(type(value), getattr(value, "tz", None)): value for value in present}
    for value in one_of_each_kind.values():
        _check_kinds(column, value)
    missing = True if None in values else pd.NA
    if has_large_integers(column) or has_large_integers(present):
        column = _as_objects(column)
        present = pd.Series(present, dtype=object)
    return column.isin(present).astype("boolean").mask(column.isna(), missing)


def _as_date(value: Any, other: Any) -> Any:
    """Convert text that is compared with dates to a date. pandas would guess at 01/02/2013."""
    if not isinstance(value, str):
        return value
    if other.dtype.kind != "M":
        # The CSV loader leaves dates as text, which is in their order only if it is ISO 8601.
        is_text_date = re.match(_ISO_DATE, value) and _kind(other) == "text"
        if is_text_date and not other.str.match(_ISO_DATE).any():
            raise TypeError(f'{other.name} is text with no such dates. Load it as type "date".')
        return value
    try:
        date = pd.Timestamp(datetime.fromisoformat(value))
    except ValueError:
        raise TypeError(f"{value!r} is not a date like 2013-12-31.") from None
    return date if date.tz else date.tz_localize(other.dt.tz)


def _check_kinds(one: Any, other: Any) -> None:
    """Refuse a comparison such as that of "5" with 5, which would silently select no rows."""
    left = _kind(one)
    right = _kind(other)
    if left and right and left != right:
        raise TypeError(f"it compares {left} with {right}.")


def _kind(value: Any) -> str:
    """Name the kind of a column or a value. The name is empty if a column is empty or mixed."""
    column = value if isinstance(value, pd.Series) else pd.Series([value])
    if column.dtype.kind == "M":
        return "a date with a time zone" if column.dt.tz else "a date"
    values = column.cat.categories if column.dtype == "category" else column
    return _KINDS.get(pd.api.types.infer_dtype(values), "") if column.notna().any() else ""
