"""Checking a work pool, and the job variables that are given for it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectNotFound
from prefect.utilities.schema_tools.validation import preprocess_schema, validate

from prefect_builders.deployments.options import HEARTBEAT_SECONDS, NOT_IN_A_NAME
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.secrets import conceal

_HEARTBEAT = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS)}
_NOT_IN_A_URL_PATH = NOT_IN_A_NAME | {"?", "#"}
_POOLS_LISTED = 20


def read_pool(client: SyncPrefectClient, name: str) -> WorkPool:
    """Return the work pool of this name, or raise an error that lists the pools there are."""
    if name and not set(name) & _NOT_IN_A_URL_PATH:
        with suppress(ObjectNotFound):
            return client.read_work_pool(name)
    known = ", ".join(pool.name for pool in client.read_work_pools(limit=_POOLS_LISTED))
    hint = f" (there are: {known})" if known else ""
    raise ConfigurationError(
        f"there is no work pool {name!r}{hint}. Create one with `prefect work-pool create`."
    )


def job_variables_for(pool: WorkPool, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the variables against the pool's template, and add the heartbeat setting.

    Without heartbeats, the automation that marks silent runs as crashed would never fire.
    """
    schema = pool.base_job_template.get("variables", {})
    known = schema.get("properties", {})
    variables = _nested(given)
    if unknown := sorted(set(variables) - set(known)):
        raise ConfigurationError(
            f"the {pool.type} pool {pool.name} has no job variable {unknown[0]}. "
            f"It has: {', '.join(known) or 'none'}."
        )
    env = variables.get("env", {})
    _refuse_passwords(env if isinstance(env, dict) else {"env": env}, by_name=True)
    _refuse_passwords(variables, by_name=False)
    if "env" in known and isinstance(env, dict):
        variables["env"] = _HEARTBEAT | env
    checked = preprocess_schema(schema)
    errors = validate(variables, checked, ignore_required=True, allow_none_with_default=True)
    if errors:
        path = ".".join(map(str, errors[0].path))
        raise ConfigurationError(f"job variable {path}: {errors[0].message}.")
    return variables


def _nested(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the variables in which `env.NAME` has become an entry of `env`."""
    try:
        variables: dict[str, Any] = json.loads(json.dumps(dict(given), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"job variables must be JSON values: {error}") from None
    for dotted in [name for name in variables if "." in name]:
        outer, _, inner = dotted.partition(".")
        if not isinstance(variables.setdefault(outer, {}), dict):
            raise ConfigurationError(f"the job variables {outer} and {dotted} clash.")
        variables[outer][inner] = variables.pop(dotted)
    return variables


def _refuse_passwords(variables: Mapping[str, Any], by_name: bool) -> None:
    """Refuse a value that holds a password. With `by_name`, a name like TOKEN counts too."""
    for name, value in variables.items():
        if isinstance(value, dict):
            _refuse_passwords(value, by_name)
            continue
        is_block_reference = "{{" in str(value)
        concealed = conceal(value, name if by_name else "")
        if concealed != value and not is_block_reference:
            raise ConfigurationError(
                f"Prefect would show the password in the job variable {name} to everyone. Save it "
                "in a secret block, and give '{{ prefect.blocks.secret.NAME }}' as the value."
            )
