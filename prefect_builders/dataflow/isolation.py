"""Executing a node in a worker process, which is the only way to stop it whatever it is doing."""

from __future__ import annotations

from typing import Any

from prefect_builders.dataflow.node import Node
from prefect_builders.errors import ConfigurationError, NotPortable
from prefect_builders.workers import Budget, Desk, Parcel, Pool, ProcessPool, Watch


def pool_for(node: Node) -> Pool:
    """One worker, which will hold a copy of the node and its inputs."""
    try:
        parcel = Parcel(node)
    except NotPortable as error:
        raise ConfigurationError(
            f"a timeout needs a worker process, but the node {error}"
        ) from None
    return ProcessPool(parcel, Budget(1), {node.logger.name: node.logger.getEffectiveLevel()})


def execute_in(pool: Pool, node: Node, timeout: float) -> None:
    """Execute the pool's copy, and put its outputs on the node."""
    with pool.lease() as worker:
        vars(node).update(worker.call(_execute, watch=Watch(item_timeout=timeout)))


def _execute(desk: Desk) -> dict[str, Any]:
    node = desk.cargo
    desk.beacon.begin(0)  # the clock starts now, after the imports
    node.execute()
    desk.beacon.end()
    return {name: getattr(node, name) for name in node._output_vars}
