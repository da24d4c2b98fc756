"""The wrapper that each of our flows puts around its work.

`run_to_end` limits the rate of logs, skips the scheduled runs that pile up behind this one, and
turns the work's outcome into the flow's final state.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.logging import get_run_logger
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner

from prefect_builders import withholding
from prefect_builders.engine.run import Setting
from prefect_builders.errors import Cancelled
from prefect_builders.flows import server
from prefect_builders.flows.backlog import skip_surplus_runs
from prefect_builders.flows.cards import set_aside_earlier_attempts
from prefect_builders.stores.secrets import redact
from prefect_builders.tasks.logs import rate_limited

Work = Callable[[Setting], tuple[Any, str]]
"""Does a flow's work, and returns its result with a message for the Completed state."""
_TIMEOUT_HEAD_START_SECONDS = 1
"""The clock of a flow's timeout starts a little before our work does."""


@dataclass
class WorkOutcome:
    """How the work ended, which is known before Prefect has recorded it."""

    reached: Event = field(default_factory=Event)
    result: Any = None
    error: BaseException | None = None


outcome_listener: ContextVar[WorkOutcome | None] = ContextVar("outcome_listener", default=None)
"""Set it to learn how the outermost flow's work ended, even if the server never does."""


def run_to_end(work: Work, *, repeatable: bool) -> Any:
    """Do a flow's work, and return the flow's final state.

    `repeatable` says that doing part of the work twice does no harm.
    """
    run = server.this_run()
    outcome = outcome_listener.get()
    if outcome is None or run.parent_task_run_id:  # a subflow must not speak for its parent
        outcome = WorkOutcome()
    outcome.reached.clear()
    try:
        with ExitStack() as stack:
            stack.enter_context(rate_limited())
            stack.enter_context(withholding.reporting_to_prefect())
            set_aside_earlier_attempts()
            if _holds_lease():
                stack.enter_context(server.repeating(_skip_surplus, lambda: server.POLL_SECONDS))
                server.in_background(_skip_surplus)
            outcome.result, message = _work_despite_lost_lease(work, repeatable)
    except BaseException as error:
        outcome.error = error
        if isinstance(error, Cancelled):
            return CancelledState(name=type(error).__name__, message=str(error))
        raise
    else:
        outcome.error = None
        # After an attempt that failed in this process, Prefect would raise its error for a state.
        retried = run.run_count > 1 and run.empirical_policy.retries
        return outcome.result if retried else completed(outcome.result, message)
    finally:
        outcome.reached.set()


def completed(result: Any, message: str) -> State[Any]:
    """Return a Completed state whose message holds no password."""
    return Completed(data=result, message=redact(message))


def _skip_surplus() -> None:
    skip_surplus_runs(server.run_client(), server.this_run())


def _holds_lease() -> bool:
    """Say whether this is the run of a deployment that limits how many run at once."""
    state = server.this_run().state
    return bool(state and state.state_details.deployment_concurrency_lease_id)


def _work_despite_lost_lease(work: Work, repeatable: bool) -> tuple[Any, str]:
    """Carry on when Prefect interrupts the run because it cannot renew the deployment's lease.

    A server forgets its leases when it restarts. The interruption is a `CancelledError`, which
    otherwise only the flow's timeout raises. It comes once, and the stores know what is done.
    """
    context = FlowRunContext.get()
    started = time.monotonic()
    assert context and context.flow  # noqa: PT018
    run = server.this_run()
    remote = not isinstance(context.task_runner, ThreadPoolTaskRunner)
    setting = Setting(run_id=str(run.id), retrying=run.run_count > 1, remote=remote)
    try:
        return work(setting)
    except asyncio.CancelledError:
        timeout = context.flow.timeout_seconds
        timed_out = timeout and time.monotonic() - started > timeout - _TIMEOUT_HEAD_START_SECONDS
        if timed_out or not (repeatable and _holds_lease()):
            raise
    get_run_logger().warning("Prefect lost this run's lease. The run carries on with what is left.")
    return work(replace(setting, retrying=True))
