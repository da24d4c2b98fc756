"""A clear failure for a run that was given a parameter which the code no longer has.

A deployment's form is that of its last deploy, so it can have fields that the code has lost since.
`deployments/entrypoint.py` checks for that as each run starts.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from prefect import Flow

from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.deployable import DEPLOY_AGAIN


def flow_for_answers(flow: Flow[..., Any], answers: Mapping[str, Any]) -> Flow[..., Any]:
    """Return the flow, or if it cannot take these parameters, one that fails and says what to do.

    Prefect would crash the run before it starts, with only an exit status for a message.
    """
    fields = inspect.signature(flow.fn).parameters
    lost = [name for name in answers if name not in fields]
    if not lost:
        return flow

    def refuse(**_: Any) -> None:
        raise ConfigurationError(
            f"{flow.name} has no parameter {', '.join(lost)}. If its form has that field, "
            f"{DEPLOY_AGAIN} Its parameters are: {', '.join(fields) or 'none'}."
        )

    accepted = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in answers]
    refuse.__signature__ = inspect.Signature(accepted)  # type: ignore[attr-defined]
    return Flow(refuse, name=flow.name, validate_parameters=False, persist_result=False)
