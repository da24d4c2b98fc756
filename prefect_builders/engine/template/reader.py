"""Reading a chunk's items, on the worker's side, so that every one is accounted for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.protocol import TemplateBuilder, items_of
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
"""A `ReadItem` with its position in place of its key. An item that the builder drops is None."""


class ItemReader:
    """`on_gone` is given the positions of the items that the sources no longer have."""

    def __init__(
        self,
        builder: TemplateBuilder,
        lineage: Lineage,
        work: Sequence[Work],
        on_gone: Callable[[list[int]], None],
    ) -> None:
        self._builder, self._lineage, self._work, self._on_gone = builder, lineage, work, on_gone

    def items(self, positions: Sequence[int]) -> Iterator[PlacedItem]:
        if not positions:
            return iter(())
        if attribute_use.overrides(self._builder, "get_items"):
            return self._through_get_items(self._read(positions))
        return self._read(positions)

    def _read(self, positions: Sequence[int]) -> Iterator[PlacedItem]:
        work = list(map(self._work.__getitem__, positions))
        keys = list(map(itemgetter(0), work))
        waiting = dict(zip(equality_keys(keys), positions, strict=True))
        yield from self._take(waiting, list(map(itemgetter(0, 2), work)))
        if not waiting:
            return
        self._lineage.check()  # a dropped source must not pass for deleted documents
        keys = [self._work[position][0] for position in waiting.values()]
        still_there = [(key, hint) for key, _, hint in self._lineage.current(keys)]
        if still_there:
            self._lineage.look_again()
        yield from self._take(waiting, still_there)
        keys = [self._work[position][0] for position in waiting.values()]
        self._on_gone([waiting.pop(equality_key(key)) for key in self._lineage.absent(keys)])
        yield from ((position, {}, None, UNREADABLE) for position in waiting.values())

    def _take(self, waiting: dict[Any, int], wanted: list[Any]) -> Iterator[PlacedItem]:
        for key, stamp, item, problem in self._lineage.read_to_build(wanted):
            # A key that comes twice has a new twin, which the next run reports.
            if (position := waiting.pop(equality_key(key), None)) is not None:
                yield position, stamp, item, problem

    def _through_get_items(self, items: Iterator[PlacedItem]) -> Iterator[PlacedItem]:
        builder, offered = self._builder, dict[Any, tuple[int, Document, str]]()
        key_field = builder.target.key

        def offer() -> Iterator[Any]:
            for position, stamp, item, problem in items:
                offered[order_key(self._work[position][0])] = position, stamp, problem
                if item is not None:
                    yield item

        builder.build_items = supply = offer()
        try:
            for item in items_of(builder):
                identity = order_key(builder.build_envelope(item)[key_field])
                if identity not in offered:
                    raise ConfigurationError(
                        f"{builder.name}.get_items gave an item that super().get_items() did not. "
                        "Derive from Builder or FlatMapBuilder to make items of your own."
                    )
                position, stamp, problem = offered.pop(identity)
                yield position, stamp, item, problem
        finally:
            builder.build_items = None
        if any(True for _ in supply):
            raise ConfigurationError(
                f"{builder.name}.get_items stopped before the end of super().get_items(). "
                "To build only some items, use query= or run with a limit."
            )
        for position, stamp, problem in offered.values():  # dropped, so a clean build lacks them
            yield position, stamp, None, problem * (problem == UNREADABLE)
