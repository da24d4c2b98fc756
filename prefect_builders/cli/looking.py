"""What the commands that write nothing have in common: finding the builders in a file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.cli import terminal
from prefect_builders.engine.door import is_incremental
from prefect_builders.engine.protocol import is_builder, name_of, stores_of
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import Runnable, SelectedNames, is_graph, runnable_of
from prefect_builders.stores import as_store
from prefect_builders.workers import explained

if TYPE_CHECKING:
    from prefect_builders.dataflow import DataFlow


@dataclass(frozen=True)
class Builders:
    """A file's builders by name, in the order of a run. `dataflow` is None for a single one."""

    by_name: dict[str, UserBuilder]
    dataflow: DataFlow | None = None

    def after(self, name: str) -> list[str]:
        """Return the builders and nodes that the named builder directly waits for."""
        return list(self.dataflow.graph().needs[name]) if self.dataflow else []

    def before(self, name: str) -> set[str]:
        """Return every step that the named builder waits for, directly or not."""
        return self.dataflow.graph().upstream(self.after(name)) if self.dataflow else set()

    def awaits_sources(self, name: str) -> bool:
        """Say whether a source is missing that an earlier step is yet to write."""
        return bool(self.after(name)) and not all_exist(self.by_name[name].sources)

    def require_templates(self) -> dict[str, IncrementalBuilder]:
        """Return the incremental builders. Raises `ConfigurationError` if the file has none."""
        found = {
            name: each
            for name, each in self.by_name.items()
            if isinstance(each, IncrementalBuilder) and is_incremental(each)
        }
        if found:
            return found
        raise ConfigurationError(
            f"{next(iter(self.by_name))} finds its own items, so nothing records them. "
            "This command is for MapBuilder, GroupBuilder and the other templates."
        )


def all_exist(stores: list[Any]) -> bool:
    return all(as_store(store).exists() for store in stores)


@contextmanager
def looking_into(
    file: str, as_json: bool, select: SelectedNames, upstream: bool, downstream: bool
) -> Iterator[Builders]:
    """Yield a file's builders, connected in a way that creates no missing file.

    Inside the block, standard output may go to standard error. So print the results after it.
    """
    with terminal.output_to_stderr(as_json), explained():
        builders = _builders_in(runnable_of(load(file), select, upstream, downstream))
        for name, builder in builders.by_name.items():
            stores = builder.targets if builders.awaits_sources(name) else stores_of(builder)
            for store in stores:
                as_store(store).connect_without_creating()
        yield builders


def _builders_in(runnable: Runnable) -> Builders:
    if is_builder(runnable):
        return Builders({name_of(runnable): runnable})
    if not is_graph(runnable):
        raise ConfigurationError(f"this command is for builders, not a {type(runnable).__name__}.")
    by_name = runnable.builders()
    if not by_name:
        raise ConfigurationError(f"{runnable.id} has no builders, which this command is for.")
    return Builders(by_name, runnable)
