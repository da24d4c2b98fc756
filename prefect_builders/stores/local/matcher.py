"""MongoDB's query language for the local stores.

mongomock evaluates `$expr`. The rest is compiled here, because mongomock's matcher takes True for
1, differs on null and on lists, and walks a `$in` list for each document.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import bson

from prefect_builders.errors import StoreConfigurationError
from prefect_builders.stores.documents.encoding import to_bson
from prefect_builders.stores.documents.paths import MISSING, opened, reach, unwound
from prefect_builders.stores.documents.values import MAX_KEY, MIN_KEY, NAN, Document, order_key

Matcher = Callable[[Any], bool]
Test = Callable[[list[Any]], bool]
"""Judges all the values that a path reaches in one document."""

DBREF_FIELDS = ("$ref", "$id", "$db")
FIRST_TYPE_BYTE = 4
"""In BSON, the type of the first field follows the document's length."""
COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
LOGIC: dict[str, Callable[[Iterator[bool]], bool]] = {
    "$and": all,
    "$or": any,
    "$nor": lambda results: not any(results),
}
TYPES = {
    "double": [1],
    "string": [2],
    "object": [3],
    "array": [4],
    "binData": [5],
    "objectId": [7],
    "bool": [8],
    "date": [9],
    "null": [10],
    "regex": [11],
    "javascript": [13],
    "int": [16],
    "timestamp": [17],
    "long": [18],
    "decimal": [19],
    "minKey": [255],
    "maxKey": [127],
    "number": [1, 16, 18, 19],
}


def matcher(criteria: Any) -> Matcher:
    """Return a test of whether a document matches `criteria`, which come from `as_criteria`."""
    _require(isinstance(criteria, dict), f"{criteria!r} is not a dict of conditions")
    clauses = [_clause(name, value) for name, value in criteria.items() if name != "$comment"]
    return clauses[0] if len(clauses) == 1 else lambda doc: all(match(doc) for match in clauses)


def is_operators(condition: Any) -> bool:
    """Return whether a condition is a dict of operators, and not a value to be equal to."""
    return isinstance(condition, dict) and _is_operator(next(iter(condition), ""))


def _is_operator(name: str) -> bool:
    return name.startswith("$") and name not in DBREF_FIELDS


def _clause(name: str, condition: Any) -> Matcher:
    if name in LOGIC:
        _require(
            isinstance(condition, list) and condition, f"{name} needs a list that is not empty"
        )
        combine = LOGIC[name]
        branches = [matcher(branch) for branch in condition]
        return lambda doc: combine(match(doc) for match in branches)
    if name == "$expr":
        return _expression(condition)
    _require(not _is_operator(name), f"{name} is unknown, or works only on MongoDB")
    parts = name.split(".")
    test = _condition(condition)
    return lambda doc: test(reach(doc, parts))


def _condition(condition: Any, each: Callable[[list[Any]], Any] = unwound) -> Test:
    """Compile the condition on one field. `each` lists the values to try, opening lists."""
    if not is_operators(condition):
        return _one_of([condition], each)
    operators = dict(condition)
    if "$regex" in operators:
        operators["$regex"] = (operators["$regex"], operators.pop("$options", ""))
    tests = [_operator(name, operand, each) for name, operand in operators.items()]
    return tests[0] if len(tests) == 1 else lambda found: all(test(found) for test in tests)


def _operator(name: str, operand: Any, each: Callable[[list[Any]], Any]) -> Test:
    if name in ("$in", "$nin", "$all", "$mod"):
        _require(isinstance(operand, list), f"{name} needs a list")
    match name:
        case "$eq":
            key = order_key(operand)
            return lambda found: key in map(order_key, each(found))
        case "$in":
            _require(not any(map(is_operators, operand)), "$in cannot hold operators")
            return _one_of(operand, each)
        case "$ne" | "$nin":
            test = _operator("$eq" if name == "$ne" else "$in", operand, each)
            return lambda found: not test(found)
        case "$not":
            _require(
                is_operators(operand) or isinstance(operand, bson.Regex), "$not needs operators"
            )
            test = _condition(operand, each)
            return lambda found: not test(found)
        case "$all":
            tests = [_condition(item, each) for item in operand]
            return lambda found: bool(tests) and all(test(found) for test in tests)
        case "$exists":
            wanted = operand not in (False, None)
            return lambda found: any(value is not MISSING for value in found) == wanted
        case "$size":
            _require(type(operand) is not bool and _is_number(operand), "$size needs a number")
            return lambda found: any(isinstance(v, list) and len(v) == operand for v in found)
        case "$elemMatch":
            accepts = item_matcher(operand)
            return lambda found: any(isinstance(v, list) and any(map(accepts, v)) for v in found)
        case "$type" | "$mod" | "$regex":
            accepts = {"$type": _type, "$mod": _remainder, "$regex": _regex}[name](operand)
            return lambda found: any(map(accepts, each([v for v in found if v is not MISSING])))
    _require(name in COMPARISONS, f"{name} is unknown, or works only on MongoDB")
    accepts = _comparison(COMPARISONS[name], order_key(operand))
    return lambda found: any(map(accepts, each(found)))


def item_matcher(condition: Any) -> Matcher:
    """Compile the condition that `$elemMatch` sets for one item of a list."""
    condition = opened(condition)
    _require(isinstance(condition, dict), "$elemMatch needs a dict")
    if is_operators(condition) and next(iter(condition)) not in LOGIC:
        test = _condition(condition, each=iter)
        return lambda item: test([item])
    match = matcher(condition)

    def accepts(item: Any) -> bool:
        if type(item) is list:  # MongoDB takes it for a document whose fields are "0", "1"...
            return match({str(position): value for position, value in enumerate(item)})
        return type(opened(item)) is dict and match(item)

    return accepts


def _one_of(options: list[Any], each: Callable[[list[Any]], Any]) -> Test:
    keys = set(map(order_key, options))
    patterns = [_regex((option, "")) for option in options if isinstance(option, bson.Regex)]
    return lambda found: (
        not keys.isdisjoint(map(order_key, each(found)))
        or any(accepts(value) for accepts in patterns for value in each(found))
    )


def _comparison(compare: Callable[[Any, Any], bool], bound: Any) -> Matcher:
    def accepts(value: Any) -> bool:
        key = order_key(value)
        if bound[0] in (MIN_KEY, MAX_KEY):
            return compare(key, bound)
        # Only values of one kind are compared, and NaN only with itself.
        return key[0] == bound[0] and (key == NAN) == (bound == NAN) and compare(key, bound)

    return accepts


def _regex(operand: tuple[Any, Any]) -> Matcher:
    pattern, options = operand
    try:
        regex = pattern if isinstance(pattern, bson.Regex) else bson.Regex(pattern)
        search = re.compile(regex.pattern, regex.flags | bson.Regex("", options).flags).search
    except (re.error, TypeError, ValueError) as error:
        raise StoreConfigurationError(f"bad criteria: $regex {pattern!r}: {error}") from None
    return lambda value: type(value) is str and search(value) is not None


def _type(operand: Any) -> Matcher:
    codes: set[int] = set()
    for name in operand if isinstance(operand, list) else [operand]:
        _require(_is_number(name) or str(name) in TYPES, f"{name!r} is not a $type")
        codes.update(TYPES[name] if isinstance(name, str) else [int(name) % 256])
    return lambda value: to_bson({"": value})[FIRST_TYPE_BYTE] in codes


def _remainder(operand: list[Any]) -> Matcher:
    valid = len(operand) == 2 and all(map(_is_number, operand)) and int(operand[0])
    _require(valid, "$mod needs a divisor other than 0 and a remainder")
    divisor = abs(int(operand[0]))
    remainder = int(operand[1])

    def accepts(value: Any) -> bool:
        number = value.to_decimal() if isinstance(value, bson.Decimal128) else value
        if not _is_number(float(number) if number is not value else value):
            return False
        sign = -1 if number < 0 else 1  # Unlike Python's, MongoDB's remainder keeps the sign.
        return sign * (abs(int(number)) % divisor) == remainder

    return accepts


def _is_number(value: Any) -> bool:
    """Return whether a value is a finite int or float."""
    return type(value) in (int, float, bson.Int64) and math.isfinite(value)


def _expression(expression: Any) -> Matcher:
    import mongomock
    from mongomock.filtering import filter_applies

    def match(doc: Document) -> bool:
        try:
            return bool(filter_applies({"$expr": expression}, doc))  # type: ignore[no-untyped-call]
        except KeyError:  # How mongomock reports a missing field.
            return False
        except (mongomock.OperationFailure, NotImplementedError, TypeError, ValueError) as error:
            raise StoreConfigurationError(f"bad criteria: $expr: {error}") from None

    return match


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise StoreConfigurationError(f"bad criteria: {problem}")
