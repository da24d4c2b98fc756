"""The checks that look at each document by itself: `not_null` and `between`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from prefect_builders.checks.documents import (
    fail_for,
    keys_of,
    live_documents,
    require_fields,
    values_at,
)
from prefect_builders.engine.ready_checks import CheckHistory, ReadyCheck
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.stores import Store
from prefect_builders.stores.documents.values import DATE, NAN, NUMBER, TEXT, Document, order_key


def not_null(*fields: str) -> ReadyCheck:
    """Return a check that every document has these fields, and that none of them is null.

    A field may be dotted. In a list, each value counts.
    """
    require_fields("not_null", fields)
    return _NotNull(fields)


def between(field: str, low: Any = None, high: Any = None) -> ReadyCheck:
    """Return a check that a field's values are at least `low` and at most `high`.

    The bounds are numbers, dates or text, and either may be left out. A value of another kind
    fails, and so does NaN. A missing or null value passes: add `not_null` to refuse it.
    """
    require_fields("between", [field])
    return _Between(field, low, high)


class _ValueCheck(ReadyCheck):
    """A check that each value in some fields must pass. `problem` describes one that does not."""

    def __init__(self, name: str, fields: Sequence[str], settings: list[Any], problem: str) -> None:
        super().__init__(f"{name}({', '.join(fields)})", settings)
        self._fields = fields
        self._problem = problem

    @abstractmethod
    def _allows(self, value: Any) -> bool: ...

    def _is_bad(self, document: Document) -> bool:
        return not all(
            self._allows(value) for field in self._fields for value in values_at(document, field)
        )

    def examine(self, target: Store, history: CheckHistory) -> None:
        documents = live_documents(target, self._fields, history.changed_ids(target))
        fail_for(keys_of(filter(self._is_bad, documents), target), target, self._problem)


class _NotNull(_ValueCheck):
    def __init__(self, fields: Sequence[str]) -> None:
        super().__init__("not_null", fields, [], f"no {' or no '.join(fields)}")

    def _allows(self, value: Any) -> bool:
        return value is not None


class _Between(_ValueCheck):
    def __init__(self, field: str, low: Any, high: Any) -> None:
        self._kind = _kind_of_bounds(low, high)
        self._low = None if low is None else order_key(low)
        self._high = None if high is None else order_key(high)
        if self._low and self._high and self._low > self._high:
            raise ConfigurationError(f"between needs the lower bound first, not {low} and {high}.")
        wanted = []
        if low is not None:
            wanted.append(f"at least {low}")
        if high is not None:
            wanted.append(f"at most {high}")
        problem = f"a value in {field} that is not {' and '.join(wanted)}"
        super().__init__("between", [field], [repr(self._low), repr(self._high)], problem)

    def _allows(self, value: Any) -> bool:
        if value is None:
            return True
        place = order_key(value)
        if place[0] != self._kind or place == NAN:
            return False
        is_too_low = self._low and place < self._low
        is_too_high = self._high and place > self._high
        return not (is_too_low or is_too_high)


def _kind_of_bounds(low: Any, high: Any) -> int:
    """Return the rank of the bounds' type, as in `order_key`."""
    try:
        places = [order_key(bound) for bound in (low, high) if bound is not None]
    except InvalidDocument:
        places = []
    kinds: set[int] = {place[0] for place in places}
    if kinds not in ({NUMBER}, {DATE}, {TEXT}) or NAN in places:
        raise ConfigurationError(
            "between needs a bound, or two of one kind: numbers, dates or text. It was given "
            f"low={low!r} and high={high!r}."
        )
    return kinds.pop()
