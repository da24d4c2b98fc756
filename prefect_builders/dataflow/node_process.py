"""Executing a node in a worker process, which is the only way to stop it whatever it is doing."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from prefect_builders.dataflow.node import Node
from prefect_builders.errors import Cancelled, ConfigurationError, NotPortable
from prefect_builders.workers import (
    Budget,
    PickledPayload,
    Pool,
    ProcessPool,
    Supervision,
    WorkerContext,
)
from prefect_builders.workers.stopper import Stopper


def execute_node(node: Node, timeout: float | None, stopper: Stopper) -> None:
    """Execute a node: in a worker process if it has a timeout, and otherwise in this one."""
    if stopper.stopped:
        raise Cancelled("the run was stopped")
    if not timeout:
        node.execute()
        return
    with closing(pool_for(node)) as pool:
        stopper.add(pool.close)
        execute_in(pool, node, timeout)


def pool_for(node: Node) -> Pool:
    """Return a pool of one worker, which will hold a copy of the node and its inputs."""
    try:
        pickled = PickledPayload(node)
    except NotPortable as error:
        raise ConfigurationError(
            f"a timeout needs a worker process, but the node {error}"
        ) from None
    return ProcessPool(pickled, Budget(1), {node.logger.name: node.logger.getEffectiveLevel()})


def execute_in(pool: Pool, node: Node, timeout: float) -> None:
    """Execute the pool's copy, and put its outputs on the node."""
    with pool.lease() as worker:
        vars(node).update(worker.call(_execute, supervision=Supervision(item_timeout=timeout)))


def _execute(context: WorkerContext) -> dict[str, Any]:
    node = context.payload
    context.current_item.begin(0)  # the clock starts now, after the imports
    node.execute()
    context.current_item.end()
    return {name: getattr(node, name) for name in node._output_vars}
