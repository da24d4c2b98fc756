"""A deployed run whose chunks are flow runs in its work pool."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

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


class FanOut:
    """Builds a builder with each chunk as a flow run. Make it in the deployment's own run.

    The run's builders share the `max_jobs`. `builders` has them by the names that the chunks' flow
    knows. `parameters` are the builder's parameters that this run changes.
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
        name = next(name for name, each in self._builders.items() if each is builder)

        def step(title: str, call: Callable[[], Any]) -> Any:
            def work() -> Any:
                with explained():
                    return call()

            return as_task(work, options, name=title, task_run_name=title)()

        def build_chunks(plan: StoredPlan) -> None:
            get_run_logger().info("The plan for %s: %d chunks.", name_of(builder), plan.chunks)
            arguments = {"builder": name, "run": plan.run, "parameters": self._parameters}
            runs = ChunkRuns(self._pool, builder, plan, arguments)
            setting.on_start(runs)  # type: ignore[arg-type]  # it is cancelled as a run is
            runs.build_all()

        with forwarding(logger_of(builder).name):
            plan = step("prechunk", lambda: prechunk(builder, options, setting, self._max_jobs))
            build_chunks(plan)
            with suppress(BuildFailed):  # a chunk is not done, which `finalize` will report
                while plan.stage < plan.stages:
                    plan = step("prechunk", lambda: prechunk_next(builder, plan.run))  # noqa: B023
                    build_chunks(plan)
            report: Report = step("finalize", lambda: finalize(builder, plan.run))
            return report
