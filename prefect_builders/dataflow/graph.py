"""The graph that orders the nodes of a dataflow and the builders of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from prefect_builders.errors import ConfigurationError


class Graph:
    """A set of names. `needs[name]` maps each name that must run before it to the reason why."""

    def __init__(self, names: Iterable[str]) -> None:
        self.needs: dict[str, dict[str, str]] = {name: {} for name in names}

    def link(self, before: str, after: str, label: str) -> None:
        """Make `after` wait for `before`. The label gives the reason."""
        labels = self.needs[after]
        labels[before] = f"{labels[before]}, {label}" if before in labels else label

    def followers(self, name: str) -> list[str]:
        """Return the names that wait directly for this one."""
        return [other for other, needs in self.needs.items() if name in needs]

    @property
    def roots(self) -> list[str]:
        """The names that wait for nothing."""
        return [name for name, needs in self.needs.items() if not needs]

    def sorter(self) -> TopologicalSorter[str]:
        """Return a prepared sorter. A cycle is refused, with its members and their links."""
        sorter = TopologicalSorter[str](dict.fromkeys(self.needs, ()))  # ties go as listed
        for name, needs in self.needs.items():
            sorter.add(name, *needs)
        try:
            sorter.prepare()
        except CycleError as error:
            cycle = error.args[1]
            why = "; ".join(f"{b} waits for {a} ({self.needs[b][a]})" for a, b in pairwise(cycle))
            raise ConfigurationError(f"there is a cycle, {' → '.join(cycle)}: {why}.") from None
        return sorter

    def order(self) -> list[str]:
        """Return the names in an order in which they can run."""
        sorter = self.sorter()
        names: list[str] = []
        while ready := sorter.get_ready():
            names += ready
            sorter.done(*ready)
        return names

    def upstream(self, names: Iterable[str]) -> set[str]:
        """Return these names, and every name that they wait for, directly or not."""
        return _reach(names, self.needs.__getitem__)

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return these names, and every name that waits for them, directly or not."""
        return _reach(names, self.followers)

    def only(self, names: set[str]) -> Graph:
        """Return a part of the graph. Two names that were linked through a third stay in order."""

        def needs_if_left_out(name: str) -> Iterable[str]:
            return () if name in names else self.needs[name]

        part = Graph(name for name in self.needs if name in names)
        for name in part.needs:
            direct = self.needs[name]
            for before in _reach(direct, needs_if_left_out):
                if before in names:
                    part.link(before, name, direct.get(before, "indirectly"))
        return part


def _reach(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    """Return the starting names, and all that can be reached from them through `neighbours`."""
    found = set()
    waiting = list(start)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += neighbours(name)
    return found
