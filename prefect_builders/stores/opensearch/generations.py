"""An index's generations, which are indexes beside it.

From the first swap on, the live name is an alias. The index behind it keeps its generation's name,
and no longer counts as a generation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefect_builders.errors import StoreConfigurationError, StoreUnavailable
from prefect_builders.stores.generations import (
    Generations,
    generation_name,
    numbers_among,
    split_name,
)
from prefect_builders.stores.opensearch.cluster import Cluster, reason_in
from prefect_builders.stores.seams import BaseSink

COPY_SECONDS = 24 * 3600
_OF_ONE_INDEX = (
    "index.uuid",
    "index.creation_date",
    "index.provided_name",
    "index.version.",
    "index.history.",
    "index.resize.",
    "index.blocks.",
)
"""The beginnings of the settings that a copy of an index must not have."""


class IndexGenerations(Generations[BaseSink]):
    """A staged index is made from `body` if there is one, so a release can change the mappings."""

    def __init__(
        self, cluster: Cluster, index: str, body: dict[str, Any], opener: Callable[[int], BaseSink]
    ) -> None:
        self._cluster = cluster
        self._index = index
        self._body = body
        self._opener = opener

    def _live(self) -> dict[str, Any]:
        """Return the aliases, mappings and settings of each index that the live name leads to."""
        with self._cluster.using() as client:
            found = client.indices.get(
                index=self._index, ignore_unavailable=True, flat_settings=True
            )
        return dict(found)

    def check(self) -> None:
        for name in self._live():
            base, _ = split_name(name)
            if base != self._index:
                raise StoreConfigurationError(
                    f"{self._index} cannot be staged, because it is an alias of {name}, which a "
                    "swap would delete. Give the sink an index of its own, or run without staging."
                )

    def numbers(self) -> list[int]:
        with self._cluster.using() as client:
            beside = client.indices.get_alias(index=f"{self._index}._release_*")
        names = [name for name, found in beside.items() if self._index not in found["aliases"]]
        return numbers_among(names, self._index)

    def open(self, number: int) -> BaseSink:
        return self._opener(number)

    def create(self, number: int, *, empty: bool) -> None:
        # A staged index must not show through an alias of the live one.
        body = {name: part for name, part in self._body.items() if name != "aliases"}
        self._create(number, body or self._like_live(), empty)

    def keep_live(self, number: int) -> None:
        if self._live():
            self._create(number, self._like_live(), empty=False)

    def _like_live(self) -> dict[str, Any]:
        for live in self._live().values():
            settings = live["settings"].items()
            kept = {name: value for name, value in settings if not name.startswith(_OF_ONE_INDEX)}
            return {"mappings": live["mappings"], "settings": kept}
        return {}

    def _create(self, number: int, body: dict[str, Any], empty: bool) -> None:
        name = generation_name(self._index, number)
        with self._cluster.using() as client:
            client.indices.create(index=name, body=body)
            if empty or not self._live():
                return
            client.indices.refresh(index=self._index)
            copy = {"source": {"index": self._index}, "dest": {"index": name}}
            reply = client.reindex(body=copy, refresh=True, request_timeout=COPY_SECONDS)
        if reply["failures"] or reply["timed_out"]:
            raise StoreUnavailable(f"cannot copy {self._index}: {reason_in(reply['failures'][:1])}")

    def swap(self, incoming: int, outgoing: int) -> None:
        if incoming not in self.numbers():
            return
        self.check()
        new = generation_name(self._index, incoming)
        aliases = {self._index: {}, **self._body.get("aliases", {})}
        actions: list[dict[str, Any]] = []
        for name, live in self._live().items():
            aliases |= live["aliases"]
            actions.append({"remove_index": {"index": name}})
        for alias, options in aliases.items():
            actions.append({"add": {"index": new, "alias": alias, **options}})
        with self._cluster.using() as client:
            client.indices.update_aliases(body={"actions": actions})

    def drop(self, number: int) -> None:
        if number in self.numbers():
            with self._cluster.using() as client:
                client.indices.delete(index=generation_name(self._index, number))
