"""What a chain's stages look like, and two that are ready to use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from copy import deepcopy
from typing import Any, Protocol, runtime_checkable

from prefect_builders.engine.options import MAX_WORKERS, check_number
from prefect_builders.errors import WorkerLost
from prefect_builders.workers import (
    Budget,
    PickledPayload,
    ProcessPool,
    Supervision,
    Worker,
    WorkerContext,
    cores,
    map_on_workers,
)


@runtime_checkable
class MapperService(Protocol):
    """A stage. Its class is called with the previous stage's output."""

    @property
    def data(self) -> Any:
        """The stage's input."""

    def run(self) -> Any:
        """Return the stage's output."""


@runtime_checkable
class ReducerService(MapperService, Protocol):
    """The last stage, whose output is the chain's result."""


def has_run(value: Any) -> bool:
    """Return whether the value has a `run` method."""
    # The class is asked, because a DataFrame has an attribute for each of its columns.
    return callable(getattr(type(value), "run", None))


def is_service(value: Any) -> bool:
    """Return whether the value has `data` and `run`."""
    # `isinstance` with the protocol would evaluate `data`, which may do the stage's work.
    return has_run(value) and "data" in dir(value)


def materialized(value: Any) -> Any:
    """Return an iterator as a list, which can be read again and has no errors left to raise.

    The iterators that it yields are read as they come, or `groupby` would leave empty groups.
    """
    if not isinstance(value, Iterator):
        return value
    items = []
    for item in value:
        if type(item) is tuple:
            items.append(tuple(map(materialized, item)))
        else:
            items.append(materialized(item))
    return items


class Consumer:
    """A reducer that hands over what the mappers made or, without any, the tuple of arguments.

    Parameters
    ----------
    data : MapperService or any
        A mapper to run, or its output.
    """

    def __init__(self, data: Any) -> None:
        self._given = data

    @property
    def data(self) -> Any:
        return self._given.run() if is_service(self._given) else self._given

    def run(self) -> Any:
        return self.data


class Each:
    """A mapper that applies a function to each element, on worker processes, and keeps the order.

    Parameters
    ----------
    function : callable
        Takes one element. It may be a lambda, or come from a script or a notebook.
    workers : int, optional
        By default, one for each core.
    timeout : float, optional
        Seconds after which a call is killed.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        workers: int | None = None,
        timeout: float | None = None,
    ) -> None:
        check_number("workers", workers, least=1, most=MAX_WORKERS)
        check_number("timeout", timeout, least=0, whole=False)
        self.function = function
        self.workers = workers
        self.timeout = timeout
        self.__name__ = f"Each({getattr(function, '__name__', type(function).__name__)})"

    def __call__(self, elements: Iterable[Any]) -> list[Any]:
        budget = Budget(self.workers or cores())
        with closing(ProcessPool(PickledPayload(self.function), budget)) as pool:
            return map_on_workers(pool, list(elements), {}, self._apply_on)

    def _apply_on(self, worker: Worker, numbered: list[tuple[int, Any]]) -> list[Any]:
        """Have one worker apply the function to some elements, each given with its position."""
        try:
            results = worker.call(_apply, numbered, supervision=Supervision(self.timeout))
        except WorkerLost as error:
            if error.position is not None:
                error.add_note(f"at element {error.position}")
            raise
        if isinstance(results, Exception):
            raise results
        return results


def _apply(context: WorkerContext, numbered: list[tuple[int, Any]]) -> list[Any] | Exception:
    """Return the results, or the function's own exception if that can be sent back."""
    function = context.payload
    results = []
    for position, element in numbered:
        context.current_item.begin(position)
        try:
            results.append(materialized(function(element)))
        except Exception as error:
            error.add_note(f"at element {position}")
            with suppress(Exception):
                return deepcopy(error)
            raise
    context.current_item.end()
    return results
