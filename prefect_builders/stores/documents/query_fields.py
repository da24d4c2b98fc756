"""Which top-level fields of a document a query looks at."""

from collections.abc import Iterator, Mapping
from typing import Any

_LOGICAL_OPERATORS = ("$and", "$or", "$nor")
_WHOLE_DOCUMENT = ("$$ROOT", "$$CURRENT")
_FIELD_BY_NAME = "$getField"


def fields_tested_by(query: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield the names of the top-level fields that a query tests.

    An operator that may test any field, such as `$where`, is yielded too. A caller can tell it from
    a field by its dollar sign.
    """
    for name, condition in (query or {}).items():
        if name in _LOGICAL_OPERATORS:
            for inner in condition:
                yield from fields_tested_by(inner)
        elif name == "$expr":
            yield from _fields_in_expression(condition)
        elif name != "$comment":
            yield name.partition(".")[0]


def _fields_in_expression(expression: Any) -> Iterator[str]:
    if isinstance(expression, Mapping):
        for operator, argument in expression.items():
            if operator == _FIELD_BY_NAME:
                yield operator
            elif operator != "$literal":
                yield from _fields_in_expression(argument)
    elif isinstance(expression, list | tuple):
        for argument in expression:
            yield from _fields_in_expression(argument)
    elif isinstance(expression, str) and expression.startswith("$"):
        start, _, _ = expression.partition(".")
        if start in _WHOLE_DOCUMENT:
            yield start
        elif not start.startswith("$$"):
            yield start.removeprefix("$")
