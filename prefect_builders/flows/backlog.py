"""Keeping the scheduled runs of a slow build from piling up.

A deployment runs one build at a time, so a build that outlasts its interval leaves a queue. The run
in progress calls `skip_surplus_runs` every few seconds to keep that queue short.
"""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime, timedelta
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled

SKIPS_WITHOUT_PAUSE = 20
PAUSE_SECONDS = 0.5
"""The pause after each further request, which keeps within Prefect Cloud's rate limit."""


def skip_surplus_runs(client: SyncPrefectClient, running: FlowRun) -> None:
    """Of the automatic runs that wait for this one, keep the first with each set of parameters.

    One run builds all that is stale, so the others would find nothing to do.
    """
    now = datetime.now(UTC)
    kept: dict[str, FlowRun] = {}
    skipped = 0
    soon: dict[str, Any] = {
        "deployment_id": {"any_": [running.deployment_id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": now + timedelta(minutes=1)},  # workers ask early
    }
    order = FlowRunSort.EXPECTED_START_TIME_ASC
    for run in client.read_flow_runs(flow_run_filter=FlowRunFilter(**soon), sort=order):
        if not (_is_automatic(run) and _is_waiting(run, now)):
            continue
        work = json.dumps([run.parameters, run.job_variables], sort_keys=True)
        first = kept.setdefault(work, run)
        if first is not run:
            message = f"The run {first.name} is waiting already, and will do the same work."
            client.set_flow_run_state(run.id, Cancelled(name="Skipped", message=message))
            skipped += 1
            if skipped >= SKIPS_WITHOUT_PAUSE:
                time.sleep(PAUSE_SECONDS)


def _is_automatic(run: FlowRun) -> bool:
    """Say whether a schedule or an automation made the run, and no person is retrying it."""
    triggered = bool(run.created_by and run.created_by.type == "AUTOMATION")
    is_retry = run.run_count > 0 or run.state_name == "AwaitingRetry"
    return (run.auto_scheduled or triggered) and not is_retry


def _is_waiting(run: FlowRun, now: datetime) -> bool:
    """Say whether the run would have started by now, were the deployment free."""
    due = run.expected_start_time is not None and run.expected_start_time <= now
    return due or run.state_name == "AwaitingConcurrencySlot"
