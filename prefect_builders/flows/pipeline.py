"""Many builders as one Prefect flow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prefect import Flow

from prefect_builders.dataflow import GraphReport, Pipeline
from prefect_builders.flows.dataflow import dataflow_flow
from prefect_builders.loading.runnables import SelectedNames, is_graph, runnable_of


def pipeline_flow(
    builders: Iterable[object],
    *,
    select: SelectedNames = None,
    upstream: bool = False,
    downstream: bool = False,
    **settings: Any,
) -> Flow[..., GraphReport]:
    """Make a Prefect flow that runs builders in the order that their stores imply.

    Each builder is a subflow. The flow returns a `GraphReport`, or raises `BuildFailed`, which
    has one. Its parameters are the options of one run, such as `full` and `query`.

    Parameters
    ----------
    builders : list of Builder
        In any order, except that those with one target run in the order given.
    select : str or list of str, optional
        Run only these builders.
    upstream, downstream : bool
        Also run all that they wait for, or all that waits for them.
    **settings
        As for `builder_flow`. The builders share the `workers`.
    """
    selected = runnable_of(Pipeline(builders), select, upstream, downstream)
    assert is_graph(selected)
    return dataflow_flow(selected, **settings)
