"""A template's function, and how it is to be called.

`Template.build_function` makes a `Function`, and the processors call it. For a `batch_function`,
this file also checks that there is one result for each item, in the order of the items.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from prefect_builders.calls.event_loop import awaited, wait_for
from prefect_builders.copies import copy_result
from prefect_builders.errors import ConfigurationError, InvalidDocument
from prefect_builders.stores.documents.arguments import as_fields, projectable
from prefect_builders.stores.documents.paths import get_path
from prefect_builders.stores.documents.tables import has_shuffled_rows, table_rows
from prefect_builders.stores.documents.values import Document, order_key
from prefect_builders.stores.local.projection import projector

BATCH_SIZE = 100
MAX_BATCH_SIZE = 1_000_000
MAX_CONCURRENCY = 10_000
IN_ORDER = "Return the results in the order of the items, and leave their keys out"


class Input(NamedTuple):
    """The function's input for one item: the item, and each look-up's answer by its name."""

    item: Any
    answers: Document


@dataclass(frozen=True, kw_only=True)
class Function:
    """`unary_function` or `batch_function`, with the builder's settings for calling it.

    Attributes
    ----------
    batch_size : int, optional
        None if the function takes one item.
    key_fields : sequence of str
        The key fields of the source and of the target, by which a batch's results are checked.
    """

    call: Callable[..., Any]
    is_async: bool = False
    batch_size: int | None = None
    concurrency: int | None = None
    rate_limit: float | None = None
    cache_on: Sequence[str] | None = None
    key_fields: Sequence[str] = ()

    def check(self) -> None:
        """Refuse settings that are out of range."""
        _check_count("batch_size", self.batch_size, MAX_BATCH_SIZE)
        _check_count("concurrency", self.concurrency, MAX_CONCURRENCY)
        rate = self.rate_limit
        if rate is not None and not (type(rate) in (int, float) and 0 < rate < math.inf):
            raise ConfigurationError(
                f"rate_limit must be a number of calls a second, above 0, not {rate!r}."
            )
        if self.cache_on is not None:
            if not (isinstance(self.cache_on, list | tuple) and self.cache_on):
                raise ConfigurationError(
                    f'cache_on must list fields, such as ["text"], not {self.cache_on!r}.'
                )
            as_fields(self.cache_on)  # It raises unless each is the name of a field.

    @property
    def is_plain(self) -> bool:
        """Whether the function is simply called for one item after another."""
        return not (self.is_async or self.batch_size or self.needs_shared_state)

    @property
    def needs_shared_state(self) -> bool:
        """Whether the run's workers need a store in common, for their limits or their cache."""
        return bool(self.concurrency or self.rate_limit or self.cache_on)

    def visible(self, item: Any) -> Any:
        """Return the part of an item that the function may see."""
        if not self.cache_on:
            return item
        return dict(sorted(self._project(item).items()))

    @cached_property
    def _project(self) -> Callable[[Document], Document]:
        paths = projectable(self.cache_on or ())
        projection = dict.fromkeys(paths, 1)
        if not any(path == "_id" or path.startswith("_id.") for path in paths):
            projection["_id"] = 0  # A projection includes it unless it is told not to.
        return projector(projection)

    def result_for(self, item: Any, answers: Document) -> Any:
        """Call the function for one item, here and now, with no limit and no cache."""
        [result] = self.results([Input(self.visible(item), answers)])
        if isinstance(result, Exception):
            raise result
        return result

    def results(self, inputs: Sequence[Input]) -> list[Any]:
        """Make one call, and return a result or an exception for each input."""
        call = _Invocation(self, inputs)
        return call.results(wait_for(call.begin()))

    async def results_async(self, inputs: Sequence[Input]) -> list[Any]:
        """Do what `results` does, on the event loop."""
        call = _Invocation(self, inputs)
        return call.results(await awaited(call.begin()))


class _Invocation:
    """One call of the function. It remembers the items, since the function may alter its list."""

    def __init__(self, function: Function, inputs: Sequence[Input]) -> None:
        self._function = function
        self._inputs = inputs
        self._given = [item for item, _ in inputs]
        source_key = function.key_fields[:1]
        self._keys = [_key_at(item, source_key) for item in self._given]

    def begin(self) -> Any:
        """Call the function. If it is async, what this returns has yet to be awaited."""
        item, answers = self._inputs[0]
        if not self._function.batch_size:
            return self._function.call(item, **answers)
        lists = {name: [each[name] for _, each in self._inputs] for name in answers}
        return self._function.call(self._given, **lists)

    def results(self, returned: Any) -> list[Any]:
        """Turn what the function returned into one result for each item."""
        if not self._function.batch_size:
            return [copy_result(returned)]
        if has_shuffled_rows(returned):
            raise ValueError(f"batch_function has reordered the rows of its DataFrame. {IN_ORDER}")
        if (rows := table_rows(returned)) is not None:
            returned = rows
        if not isinstance(returned, Iterable) or isinstance(returned, Mapping | str):
            what = "None" if returned is None else f"a {type(returned).__name__}"
            raise TypeError(
                f"batch_function must return a list of results or a table, and it returned {what}"
            )
        # A generator does its work as it is read, and that is part of the call.
        results = [copy_result(each) for each in returned]
        if len(results) != len(self._inputs):
            raise ValueError(
                f"batch_function must return one result for each item, in order. It was given "
                f"{len(self._inputs):,}, and returned {len(results):,}"
            )
        self._check_order(results)
        return results

    def _check_order(self, results: list[Any]) -> None:
        """Fail a batch whose results may belong to other items, so that it is split instead."""
        before = [id(item) for item, _ in self._inputs]
        after = [id(item) for item in self._given]
        if after != before and sorted(after) == sorted(before):
            raise ValueError(f"batch_function has reordered the list that it was given. {IN_ORDER}")
        keys = set(self._keys) - {None}
        for own, result in zip(self._keys, results, strict=True):
            claimed = _key_at(result, self._function.key_fields)
            if claimed != own and claimed in keys:
                raise ValueError(f"batch_function gave a result another item's key. {IN_ORDER}")


def _key_at(value: Any, fields: Sequence[str]) -> Any:
    """Return the `order_key` of the first of these fields that a document or a model has."""
    document = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    for field in fields:
        key = get_path(document, field)
        if key is not None:
            with suppress(InvalidDocument):  # No item has a key that cannot be stored.
                return order_key(key)
    return None


def _check_count(name: str, value: int | None, most: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= most):
        raise ConfigurationError(
            f"{name} must be a whole number from 1 to {most:,}, not {value!r}."
        )


def is_async(function: Any) -> bool:
    """Say whether a function, or a callable object's `__call__`, is defined with `async def`."""
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )
