"""The generations of a sink, each of which has the same generation of the sink's state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from prefect_builders.stores.base import Store
from prefect_builders.stores.generations import Generations
from prefect_builders.stores.seams import BaseSink


@dataclass(frozen=True)
class SinkGenerations(Generations[Store]):
    """Passes each call on to the sink's own generations.

    The state holds nothing itself. Its side stores count as those of the target, and are swapped
    like any others. `adapt` makes a store of a sink and its state.
    """

    of_sink: Generations[BaseSink]
    of_state: Generations[Store]
    adapt: Callable[[BaseSink, Store], Store]

    def check(self) -> None:
        self.of_sink.check()
        self.of_state.check()

    def numbers(self) -> list[int]:
        return self.of_sink.numbers()

    def open(self, number: int) -> Store:
        sink = self.of_sink.open(number)
        state = self.of_state.open(number)
        sink.state = state
        return self.adapt(sink, state)

    def create(self, number: int, *, empty: bool) -> None:
        self.of_sink.create(number, empty=empty)

    def match_live(self, number: int) -> list[str]:
        return self.of_sink.match_live(number)

    def keep_live(self, number: int) -> None:
        self.of_sink.keep_live(number)

    def swap(self, incoming: int, outgoing: int) -> None:
        self.of_sink.swap(incoming, outgoing)

    def drop(self, number: int) -> None:
        self.of_sink.drop(number)
