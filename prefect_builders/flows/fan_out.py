"""A deployed run whose chunks are flow runs in its work pool.

`FanOut` plans and finalizes in the parent run. `chunk_runs.py` starts and follows the chunks' runs,
and `chunk_flow.py` is the flow that each of those runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from prefect.context import FlowRunContext
from prefect.logging import get_run_logger

from prefect_builders.engine.options import Options
from prefect_builders.engine.protocol import name_of
from prefect_builders.engine.report import BuildFailed, Report
from prefect_builders.engine.run import Setting, logger_of
from prefect_builders.engine.steps.finalize import finalize
from prefect_builders.engine.steps.plan import StoredPlan
from prefect_builders.engine.steps.prechunk import prechunk, prechunk_next
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows import server
from prefect_builders.flows.chunk_flow import chunk_flow_name
from prefect_builders.flows.chunk_runs import ChunkRuns, PoolAccess
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.tasks.logs import forwarding
from prefect_builders.tasks.policy import as_task
from prefect_builders.workers import explained

T = TypeVar("T")


class FanOut:
    """Runs a builder with each chunk as a flow run. Make it inside the deployment's own run.

    Parameters
    ----------
    max_jobs : int
        The most chunks that are flow runs at once, over all of the run's builders.
    builders : mapping
        The run's builders, by the names under which the chunks' flow knows them.
    parameters : mapping
        The builder's parameters that this run changes.
    """

    def __init__(
        self, max_jobs: int, builders: Mapping[str, UserBuilder], parameters: Mapping[str, Any]
    ) -> None:
        context = FlowRunContext.get()
        run = server.this_run()
        if not (context and context.flow and run.deployment_id):
            raise ConfigurationError("only a deployment can fan out. Use deploy(fan_out=True).")
        own = server.run_client().read_deployment(run.deployment_id)
        deployment = f"{chunk_flow_name(context.flow.name)}/{own.name}"
        self._pool = PoolAccess(deployment, run, threading.Semaphore(max_jobs), threading.Lock())
        self._max_jobs = max_jobs
        self._builders = builders
        self._parameters = dict(parameters)

    def __call__(self, builder: UserBuilder, options: Options, setting: Setting) -> Report:
        """Plan, build the chunks of each stage in the pool, and finalize."""
        with forwarding(logger_of(builder).name):
            first = partial(prechunk, builder, options, setting, self._max_jobs)
            plan = _run_as_task("prechunk", first, options)
            self._build_chunks(builder, plan, setting)
            with suppress(BuildFailed):  # a chunk is not done, which `finalize` will report
                while plan.stage < plan.stages:
                    following = partial(prechunk_next, builder, plan.run)
                    plan = _run_as_task("prechunk", following, options)
                    self._build_chunks(builder, plan, setting)
            return _run_as_task("finalize", partial(finalize, builder, plan.run), options)

    def _build_chunks(self, builder: UserBuilder, plan: StoredPlan, setting: Setting) -> None:
        """Start the chunks of one stage's plan as flow runs, and wait for them all."""
        get_run_logger().info("The plan for %s: %d chunks.", name_of(builder), plan.chunks)
        name = next(name for name, each in self._builders.items() if each is builder)
        arguments = {"builder": name, "run": plan.run, "parameters": self._parameters}
        runs = ChunkRuns(self._pool, builder, plan, arguments)
        setting.on_start(runs)  # type: ignore[arg-type]  # it is cancelled as a run is
        runs.build_all()


def _run_as_task(title: str, step: Callable[[], T], options: Options) -> T:
    """Run one step as a Prefect task with this title, and return its result."""

    def work() -> T:
        with explained():
            return step()

    task = as_task(work, options, name=title, task_run_name=title)
    return task()
