"""The task runner for an existing Dask cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from prefect_builders.errors import ConfigurationError

if TYPE_CHECKING:
    from prefect.task_runners import TaskRunner

CONNECT_SECONDS = 5


def task_runner_for(address: str, *, connect: bool = True) -> TaskRunner[Any]:
    """Return a `DaskTaskRunner` for a scheduler. With `connect`, check that it answers."""
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise ConfigurationError(
            "Dask is not installed. Install it with: pip install 'prefect-builders[dask]'"
        ) from None
    try:
        get_address_host_port(address, strict=False)
    except (ValueError, NotImplementedError):
        raise ConfigurationError(
            f"{address!r} is not the address of a Dask scheduler, such as tcp://10.0.0.5:8786."
        ) from None
    if connect:
        try:
            Client(address, timeout=CONNECT_SECONDS, set_as_default=False).close()  # type: ignore[no-untyped-call]
        except (OSError, RuntimeError, TypeError) as error:
            raise ConfigurationError(
                f"cannot reach a Dask scheduler at {address}: {error}"
            ) from None
    return DaskTaskRunner(address=address)
