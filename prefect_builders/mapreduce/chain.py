"""`ChainReducer`, which passes data in memory through a row of mappers and one reducer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from prefect_builders.copies import copy_where_possible
from prefect_builders.errors import BuildersError, ConfigurationError
from prefect_builders.mapreduce.services import Consumer, has_run, is_service, materialized
from prefect_builders.workers.faults import headline


class StageFailed(BuildersError, ValueError):
    """A stage raised. Its exception is the `__cause__`."""


@dataclass(frozen=True)
class Stage:
    """One step of a chain, numbered from 1. `service` is a class with `run()`, or a function."""

    service: Callable[..., Any]
    number: int

    @property
    def name(self) -> str:
        """The service's name, without that of any function in which it was defined."""
        service = self.service.func if isinstance(self.service, partial) else self.service
        name = getattr(service, "__qualname__", "") or getattr(service, "__name__", "")
        if not name:
            return type(service).__name__
        return name.split("<locals>.")[-1]

    def __call__(self, *arguments: Any) -> Any:
        try:
            output = self.service(*arguments)
            if is_service(output) or (isinstance(self.service, type) and has_run(output)):
                output = output.run()
            return materialized(output)
        except Exception as error:
            where = ", ".join([headline(error), *getattr(error, "__notes__", [])])
            raise StageFailed(f"stage {self.number} ({self.name}) failed: {where}") from error


class ChainReducer:
    """Passes data through mappers, each taking the output of the last, and then a reducer.

    Parameters
    ----------
    chain_map : iterable of stages, optional
        A stage is a `MapperService` class or a function.
    reducer : stage, optional
    map_args : tuple, optional
        The arguments of the first stage.
    """

    def __init__(
        self,
        chain_map: Iterable[Callable[..., Any]] | None = None,
        reducer: Callable[..., Any] | None = None,
        map_args: tuple[Any, ...] | None = None,
    ) -> None:
        self._mappers = [_checked(mapper) for mapper in chain_map or ()]
        self._reducer = None if reducer is None else _checked(reducer)
        self._data: tuple[Any, ...] | None = None
        self._steps_taken = 0
        self._state: Any = None
        if map_args is not None:
            self.add_data(map_args)

    @classmethod
    def build_with(
        cls,
        chain_map: Iterable[Callable[..., Any]],
        reducer: Callable[..., Any],
        map_args: tuple[Any, ...] | None = None,
    ) -> Self:
        """Make a whole chain, as the constructor does."""
        return cls(chain_map, reducer, map_args)

    def add_data(self, data_tuple: tuple[Any, ...]) -> Self:
        """Set the first stage's arguments."""
        if not isinstance(data_tuple, tuple):
            raise ConfigurationError(
                f"the data must be a tuple of arguments, not a {type(data_tuple).__name__}. "
                "For one argument, write (data,)."
            )
        self._data = tuple(map(materialized, data_tuple))
        return self.reset()

    def add_mapper(self, map_function: Callable[..., Any]) -> Self:
        """Add a stage after the other mappers."""
        self._mappers.append(_checked(map_function))
        return self.reset()

    def set_reducer(self, reducer: Callable[..., Any]) -> Self:
        """Set the last stage."""
        self._reducer = _checked(reducer)
        return self.reset()

    @property
    def state(self) -> Any:
        """The output of the last step taken, or None before the first."""
        return self._state

    def reset(self) -> Self:
        """Go back to before the first step. The data and the stages stay."""
        self._steps_taken = 0
        self._state = None
        return self

    def stages(self) -> list[Stage]:
        """Return the mappers and then the reducer."""
        if self._reducer is None:
            raise ConfigurationError("the chain has no reducer. Call set_reducer.")
        services = [*self._mappers, self._reducer]
        return [Stage(service, number) for number, service in enumerate(services, 1)]

    def arguments(self) -> tuple[Any, ...]:
        """Return a copy of the data, so that a stage which alters it cannot spoil the next run."""
        if self._data is None:
            raise ConfigurationError("the chain has no data. Call add_data.")
        data = tuple(map(copy_where_possible, self._data))
        if self._reducer is Consumer and not self._mappers:
            return (data,)  # With no mapper's output to hand over, it hands over all the arguments.
        return data

    def run_step(self) -> Any:
        """Run the next stage and return its output. After the reducer, return the result again."""
        stages = self.stages()
        if self._steps_taken < len(stages):
            # A copy, because the caller holds the last output, and may try a failed step again.
            arguments = (
                (copy_where_possible(self._state),) if self._steps_taken else self.arguments()
            )
            self._state = stages[self._steps_taken](*arguments)
            self._steps_taken += 1
        return self._state

    def run(self) -> Any:
        """Run all the stages from the start, and return the result. A next step is the first."""
        self.reset()
        stages = self.stages()
        arguments = self.arguments()
        for stage in stages:
            arguments = (stage(*arguments),)
        self._state = arguments[0]
        return self._state


def _checked(stage: Any) -> Callable[..., Any]:
    if not callable(stage):
        raise ConfigurationError(
            f"a stage must be a class or a function, not an instance of {type(stage).__name__}."
        )
    checked: Callable[..., Any] = stage
    return checked
