"""A list of builders as a dataflow whose order comes from their stores alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Unpack

from prefect_builders.builders.base import serial_options
from prefect_builders.builders.incremental import IncrementalBuilder
from prefect_builders.dataflow.dataflow import DataFlow
from prefect_builders.dataflow.local_run import LocalGraphRun
from prefect_builders.dataflow.nodes.builder import BuilderNode
from prefect_builders.dataflow.releasing import selection_of_graph
from prefect_builders.engine.door import define
from prefect_builders.engine.options import Options, RunOptions
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.report import Report
from prefect_builders.engine.run import Setting
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.releases import staging
from prefect_builders.releases.diff import SAMPLES, Diff, diff
from prefect_builders.releases.publishing import publish
from prefect_builders.releases.rollback import discard_staged, roll_back
from prefect_builders.releases.survey import Selection
from prefect_builders.stores import as_store


class Pipeline(DataFlow):
    """Builders, each of which runs after those that write what it reads.

    Parameters
    ----------
    builders : list of Builder
        In any order, except that those with one target run in the order given.
    """

    def __init__(self, builders: Iterable[object]) -> None:
        super().__init__("pipeline")
        if not isinstance(builders, Iterable) or not (given := list(builders)):
            raise ConfigurationError("a pipeline needs a list of one or more builders.")
        listed: list[UserBuilder] = []
        for each in given:
            builder = define(each).builder
            if any(builder is earlier for earlier in listed):
                raise ConfigurationError(f"one {name_of(builder)} is listed twice.")
            listed.append(builder)
        _check_told_apart(listed)
        self.add_nodes(map(BuilderNode, _distinct_names(listed), listed))
        self.graph()  # refuses a cycle

    def run(self, *, stage: bool = False, **options: Unpack[RunOptions]) -> Report:
        """Run the builders here and now, one at a time. The keywords are those of `Builder.run`.

        Any builder's error is in the report.
        """
        if stage:
            return staging.stage(self._selection(), serial_options(options))
        return _run_serially(self, serial_options(options))

    def diff(self, samples: int = SAMPLES) -> list[Diff]:
        """Compare each staged target with the live one, in the order of a run."""
        return diff(self._selection(), samples)

    def publish(self, **options: Unpack[RunOptions]) -> Report:
        """Catch up on the edits since staging, run the checks, and make the staged targets live."""
        return publish(self._selection(), serial_options(options))

    def rollback(self, *, staged: bool = False) -> Report:
        """Make the previous release live again or, with `staged`, discard the staged one."""
        return discard_staged(self._selection()) if staged else roll_back(self._selection())

    def _selection(self) -> Selection:
        return selection_of_graph(self, _run_serially)


def _run_serially(dataflow: DataFlow, options: Options) -> Report:
    return LocalGraphRun(dataflow, options, Setting(serial=True)).run()


def _check_told_apart(builders: list[UserBuilder]) -> None:
    """Refuse builders that a target's manifest could not tell apart.

    Two builders of a target with one name, source and query would take each other's place.
    """
    seen = set()
    for builder in (each for each in builders if isinstance(each, IncrementalBuilder)):
        identity = builder.build_identities()[0]
        target = as_store(builder.target)
        if (known := (identity.name, identity.scope_digest, target.identity)) in seen:
            raise ConfigurationError(
                f"two builders called {builder.name} build {target.name} from the same source and "
                "query, so their documents cannot be told apart. Give each a name=."
            )
        seen.add(known)


def _distinct_names(builders: list[UserBuilder]) -> list[str]:
    """Return a distinct name for each builder, adding its target, and then a number, if needed.

    The builders keep their own names, which mark their documents in a target.
    """
    counts = Counter(map(name_of, builders))
    names = [
        f"{name_of(each)}.{_collection(each.targets[0])}"
        if counts[name_of(each)] > 1 and each.targets
        else name_of(each)
        for each in builders
    ]
    return [
        f"{name}.{names[: position + 1].count(name)}" if names.count(name) > 1 else name
        for position, name in enumerate(names)
    ]


def _collection(store: Any) -> str:
    return getattr(store, "collection_name", None) or as_store(store).name
