"""What has to run before what. Pipelines and dataflows both use this graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from prefect_builders.errors import ConfigurationError


class Graph:
    """Names, and for each the names that it waits for, with a label that says why."""

    def __init__(self, names: Iterable[str]) -> None:
        self.needs: dict[str, dict[str, str]] = {name: {} for name in names}

    def link(self, before: str, after: str, label: str) -> None:
        labels = self.needs[after]
        labels[before] = f"{labels[before]}, {label}" if before in labels else label

    def followers(self, name: str) -> list[str]:
        return [other for other, needs in self.needs.items() if name in needs]

    @property
    def roots(self) -> list[str]:
        return [name for name, needs in self.needs.items() if not needs]

    def sorter(self) -> TopologicalSorter[str]:
        """A prepared sorter. A cycle is refused, with its members and what links them."""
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
        sorter, names = self.sorter(), list[str]()
        while ready := sorter.get_ready():
            names += ready
            sorter.done(*ready)
        return names

    def upstream(self, names: Iterable[str]) -> set[str]:
        """These names, and all that they wait for."""
        return _reach(names, self.needs.__getitem__)

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These names, and all that wait for them."""
        return _reach(names, self.followers)

    def only(self, names: set[str]) -> Graph:
        """A part of the graph. Two names that were linked through a third stay in order."""
        part = Graph(name for name in self.needs if name in names)
        for name in part.needs:
            direct = self.needs[name]
            for before in _reach(direct, lambda each: () if each in names else self.needs[each]):
                if before in names:
                    part.link(before, name, direct.get(before, "indirectly"))
        return part


def _reach(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found, waiting = set[str](), list(start)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += neighbours(name)
    return found
