"""The reader of a chunk's items, on the worker's side. It accounts for every one of them.

A source document may change or go between the plan and the reading. So each position is either
yielded, perhaps with a problem, or reported as gone. `TemplateJob` is the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prefect_builders.engine.definition import TemplateDefinition
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.lineages.lineage import Lineage
from prefect_builders.incremental.planner.findings import Work
from prefect_builders.stores.documents.values import (
    Document,
    equality_key,
    equality_keys,
    order_key,
)

UNREADABLE = "it is in the source, but changed each time that it was to be read"

PlacedItem = tuple[int, Document, Any, str]
"""An item's position in its chunk, its stamp, the item, and why it cannot be built, if so.

The item is None if the builder's own `get_items` has dropped it. This is a plain tuple for speed.
"""


class ItemReader:
    """Reads items by their positions in the chunk's `work`.

    `on_gone` is given the positions of the items that the sources no longer have.
    """

    def __init__(
        self,
        definition: TemplateDefinition,
        lineage: Lineage,
        work: Sequence[Work],
        on_gone: Callable[[list[int]], None],
    ) -> None:
        self._definition = definition
        self._lineage = lineage
        self._work = work
        self._on_gone = on_gone

    def items(self, positions: Sequence[int]) -> Iterator[PlacedItem]:
        """Yield the items in any order. Nothing is read until the first is asked for."""
        if not positions:
            return iter(())
        if "get_items" in self._definition.overrides:
            return self._through_get_items(self._read(positions))
        return self._read(positions)

    def _read(self, positions: Sequence[int]) -> Iterator[PlacedItem]:
        work = [self._work[position] for position in positions]
        keys = [key for key, _, _ in work]
        unread = dict(zip(equality_keys(keys), positions, strict=True))
        yield from self._take(unread, [(key, hint) for key, _, hint in work])
        if unread:
            yield from self._look_for_missing(unread)

    def _look_for_missing(self, unread: dict[Any, int]) -> Iterator[PlacedItem]:
        """Deal with items that were not where the plan saw them. They have changed, or gone."""
        self._lineage.check()  # A dropped source must not pass for deleted documents.
        current = self._lineage.current(self._keys_of(unread))
        still_there = [(key, hint) for key, _, hint in current]
        if still_there:
            self._lineage.look_again()
        yield from self._take(unread, still_there)
        absent = self._lineage.absent(self._keys_of(unread))
        self._on_gone([unread.pop(equality_key(key)) for key in absent])
        for position in unread.values():
            yield position, {}, None, UNREADABLE

    def _take(self, unread: dict[Any, int], wanted: list[tuple[Any, Any]]) -> Iterator[PlacedItem]:
        """Read the wanted keys, each with its hint, and remove those found from `unread`."""
        for key, stamp, item, problem in self._lineage.read_to_build(wanted):
            position = unread.pop(equality_key(key), None)
            # A key that comes twice has a new duplicate in the source, which the next run reports.
            if position is not None:
                yield position, stamp, item, problem

    def _keys_of(self, unread: dict[Any, int]) -> list[Any]:
        return [self._key_at(position) for position in unread.values()]

    def _key_at(self, position: int) -> Any:
        key, _, _ = self._work[position]
        return key

    def _through_get_items(self, items: Iterator[PlacedItem]) -> Iterator[PlacedItem]:
        """Pass the items through the builder's own `get_items`, which may alter or drop them."""
        definition = self._definition
        offered: dict[Any, tuple[int, Document, str]] = {}

        def offer() -> Iterator[Any]:
            for position, stamp, item, problem in items:
                offered[order_key(self._key_at(position))] = (position, stamp, problem)
                if item is not None:
                    yield item

        supply = offer()
        for item in definition.through_get_items(supply):
            key = order_key(definition.shape.envelope(item)[definition.target.key])
            if key not in offered:
                raise ConfigurationError(
                    f"{definition.name}.get_items gave an item that super().get_items() did not. "
                    "Derive from Builder or FlatMapBuilder to make items of your own."
                )
            position, stamp, problem = offered.pop(key)
            yield position, stamp, item, problem
        if next(supply, None) is not None:
            raise ConfigurationError(
                f"{definition.name}.get_items stopped before the end of super().get_items(). "
                "To build only some items, use query= or run with a limit."
            )
        # A clean build lacks the items that were dropped, so only one that was never read fails.
        for position, stamp, problem in offered.values():
            yield position, stamp, None, UNREADABLE if problem == UNREADABLE else ""
