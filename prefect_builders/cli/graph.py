"""`prefect-builders graph`, which reads no store and needs no Prefect server."""

from __future__ import annotations

from prefect_builders.cli import arguments, terminal
from prefect_builders.dataflow import DataFlow, Pipeline
from prefect_builders.dataflow.diagrams import as_mermaid, as_tree
from prefect_builders.engine.protocol import is_builder
from prefect_builders.errors import ConfigurationError
from prefect_builders.loading.files import load
from prefect_builders.loading.runnables import runnable_of


def graph(
    file: arguments.File,
    /,
    *,
    select: arguments.Select = None,
    upstream: arguments.Upstream = False,
    downstream: arguments.Downstream = False,
    mermaid: bool = False,
) -> None:
    """Draw a pipeline or a dataflow, as a tree or for Mermaid.

    Parameters
    ----------
    mermaid
        Print a Mermaid flowchart.
    """
    with terminal.output_to_stderr(True):
        runnable = runnable_of(load(file), select, upstream, downstream)
    if is_builder(runnable):
        runnable = Pipeline([runnable])
    if not isinstance(runnable, DataFlow):
        raise ConfigurationError(f"a {type(runnable).__name__} has no graph to draw.")
    draw = as_mermaid if mermaid else as_tree
    terminal.say(draw(runnable.graph()))
