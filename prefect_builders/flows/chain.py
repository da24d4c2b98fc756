"""A mapper chain as a Prefect flow, with a task for each stage."""

from __future__ import annotations

from typing import Any

from prefect import Flow

from prefect_builders.builders import Options
from prefect_builders.copies import copy_where_possible
from prefect_builders.engine.run import Setting
from prefect_builders.errors import TerminalError
from prefect_builders.flows.builder import flow_name
from prefect_builders.flows.deployable import DeployableFlow
from prefect_builders.flows.description import describe
from prefect_builders.flows.flow_run import run_to_end
from prefect_builders.mapreduce.chain import ChainReducer, Stage, StageFailed
from prefect_builders.tasks.policy import as_task
from prefect_builders.workers.faults import user_traceback


class _OpaqueData:
    """Data that Prefect neither walks through nor sees."""

    def __init__(self, *values: Any) -> None:
        self.values = values


def chain_flow(
    chain: ChainReducer,
    *,
    retries: int = Options.retries,
    retry_delay: float = Options.retry_delay,
    **flow_settings: Any,
) -> Flow[[], Any]:
    """Make a Prefect flow that runs a chain and returns its result.

    Parameters
    ----------
    chain : ChainReducer
    retries, retry_delay
        For each stage, as in `Options`.
    **flow_settings
        Passed on to `prefect.Flow`.
    """
    options = Options(retries=retries, retry_delay=retry_delay)
    stages = chain.stages()

    def run_stage(stage: Stage, given: _OpaqueData) -> _OpaqueData:
        try:
            # A failed attempt may have altered its arguments, so each attempt gets a copy.
            arguments = map(copy_where_possible, given.values) if retries else given.values
            return _OpaqueData(stage(*arguments))
        except StageFailed as error:
            cause = error.__cause__ or error
            failed = TerminalError if isinstance(cause, TerminalError) else StageFailed
            # The cause goes as text, as its own message may hold a password.
            raise failed(f"{error}\n{user_traceback(cause)}".rstrip()) from None

    def work(setting: Setting) -> tuple[Any, str]:
        data = _OpaqueData(*chain.arguments())
        for stage in stages:
            name = flow_name(stage.name)
            data = as_task(run_stage, options, _may_heal, name=name)(stage, data)
        return data.values[0], f"All {len(stages)} stages are done."

    def run_chain() -> Any:
        return run_to_end(work, repeatable=True)

    ours: dict[str, Any] = {"name": flow_name(f"{stages[-1].name} chain"), "persist_result": False}
    ours["description"] = describe(chain)
    vars(run_chain).update(chain=chain, options=options)
    return DeployableFlow(run_chain, **ours | flow_settings)


def _may_heal(error: BaseException) -> bool:
    """Say whether a stage is worth retrying. After a `TerminalError` it is not."""
    return isinstance(error, StageFailed)
