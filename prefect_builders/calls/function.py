"""A template's function, and how it is to be called."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prefect_builders.calls.event_loop import awaited, wait_for
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.arguments import as_fields, projectable
from prefect_builders.stores.documents.values import Document
from prefect_builders.stores.local.projection import projector

BATCH_SIZE = 100
MAX_BATCH_SIZE = 1_000_000
MAX_CONCURRENCY = 10_000

Input = tuple[Any, Document]
"""What the function is given for one item: the item, and each look-up's answer by its name."""


@dataclass(frozen=True, kw_only=True)
class Function:
    """`unary_function` or `batch_function`, with the builder's settings for calling it.

    Attributes
    ----------
    batch_size : int, optional
        None if the function takes one item.
    """

    call: Callable[..., Any]
    is_async: bool = False
    batch_size: int | None = None
    concurrency: int | None = None
    rate_limit: float | None = None
    cache_on: Sequence[str] | None = None

    def check(self) -> None:
        """Refuse settings that are out of range."""
        for name, most in (("batch_size", MAX_BATCH_SIZE), ("concurrency", MAX_CONCURRENCY)):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and 1 <= value <= most):
                raise ConfigurationError(
                    f"{name} must be a whole number from 1 to {most:,}, not {value!r}."
                )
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
            as_fields(self.cache_on)

    @property
    def is_plain(self) -> bool:
        """Whether it is just called for one item after another."""
        return not (self.is_async or self.batch_size or self.needs_shared_state)

    @property
    def needs_shared_state(self) -> bool:
        return bool(self.concurrency or self.rate_limit or self.cache_on)

    def visible(self, item: Any) -> Any:
        """What the function may see of an item."""
        if not self.cache_on:
            return item
        return dict(sorted(self._project(item).items()))

    @cached_property
    def _project(self) -> Callable[[Document], Document]:
        paths = projectable(self.cache_on or ())
        has_id = any(path.partition(".")[0] == "_id" for path in paths)
        return projector(dict.fromkeys(paths, 1) | ({} if has_id else {"_id": 0}))

    def result_for(self, item: Any, answers: Document) -> Any:
        """Call it for one item, here and now."""
        [result] = self.results([(self.visible(item), answers)])
        if isinstance(result, Exception):
            raise result
        return result

    def results(self, inputs: Sequence[Input]) -> list[Any]:
        """Make one call. It gives a result, or an exception, for each input."""
        return self._as_results(wait_for(self._begin(inputs)), len(inputs))

    async def results_async(self, inputs: Sequence[Input]) -> list[Any]:
        return self._as_results(await awaited(self._begin(inputs)), len(inputs))

    def _begin(self, inputs: Sequence[Input]) -> Any:
        item, answers = inputs[0]
        if not self.batch_size:
            return self.call(item, **answers)
        lists = {name: [each[name] for _, each in inputs] for name in answers}
        return self.call([item for item, _ in inputs], **lists)

    def _as_results(self, returned: Any, count: int) -> list[Any]:
        if not self.batch_size:
            returned = [returned]
        elif not isinstance(returned, Iterable) or isinstance(returned, Mapping | str):
            what = "None" if returned is None else f"a {type(returned).__name__}"
            raise TypeError(f"batch_function must return a list of results, and it returned {what}")
        # A generator does its work as it is read, and that is part of the call.
        results = [list(each) if isinstance(each, Iterator) else each for each in returned]
        if len(results) != count:
            raise ValueError(
                f"batch_function must return one result for each item, in order. It was given "
                f"{count:,}, and returned {len(results):,}"
            )
        return results


def is_async(function: Any) -> bool:
    """Whether it is defined with `async def`, or is an object whose `__call__` is."""
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )
