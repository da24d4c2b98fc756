"""A flow made by a factory, which Prefect can deploy as if it had been made by `@flow`."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar, cast

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.exceptions import ParameterTypeError
from prefect.types.entrypoint import EntrypointType

from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.empty_field import LEFT_EMPTY

if TYPE_CHECKING:
    from prefect.deployments.runner import RunnerDeployment

P = ParamSpec("P")
R = TypeVar("R")
_PICKLED_CODE = "<dynamic-code>"  # the file name that cloudpickle gives
DEPLOY_AGAIN = "the code has changed since it was deployed, so deploy again."


class Variable(NamedTuple):
    """A module-level variable, by which another process can find the same object."""

    module: str
    file: str
    name: str


def find_variable(holds: Callable[[object], bool]) -> Variable | None:
    """Return a variable whose value passes the test, from the module that loaded first."""
    # Python moves a module to the end when its import finishes, but the script stays in front.
    # The script is in fact the last to finish, so it is sorted to the end.
    for module in sorted(sys.modules.copy(), key=lambda name: name in ("__main__", "__mp_main__")):
        variables = dict(getattr(sys.modules.get(module), "__dict__", {}))
        for name, value in variables.items():
            if holds(value) and variables.get("__file__"):
                return Variable(module, variables["__file__"], name)
    return None


class DeployableFlow(Flow[P, R]):
    """A `prefect.Flow` whose entrypoint is the module-level variable that holds it.

    Prefect would name the flow's function, which is local to its factory, so the deployment
    would register and every run would crash. Deployments made from this flow also run one at a
    time, unless they are given another limit.
    """

    _script: list[str] | None = None
    """The lines of the script that is serving this flow."""

    def with_options(self, **options: Any) -> DeployableFlow[P, R]:
        """Return a changed copy of the same class. Prefect's own method gives a plain `Flow`."""
        flow = object.__new__(type(self))
        vars(flow).update(vars(super().with_options(**options)))
        return flow

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Leave out the fields that were left empty, which have no value to store."""
        given = {name: value for name, value in parameters.items() if value is not LEFT_EMPTY}
        if all(type(value) in (bool, int, str, type(None)) for value in given.values()):
            return given  # as Prefect would, after importing FastAPI to find that out
        return super().serialize_parameters(given)

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Add advice to Prefect's error, since a form checks the types of the last deploy."""
        try:
            return super().validate_parameters(parameters)
        except ParameterTypeError as error:
            raise ParameterTypeError(f"{error}\nIf a form allowed that, {DEPLOY_AGAIN}") from None

    def serve(self, *args: Any, **kwargs: Any) -> None:
        """Serve the flow. Each run gets it pickled, with the script's source."""
        self._script = linecache.getlines(getattr(sys.modules["__main__"], "__file__", ""))
        try:
            super().serve(*args, **kwargs)
        finally:
            self._script = None

    def to_deployment(self, *args: Any, **kwargs: Any) -> Any:
        """Make a deployment. Like Prefect's method, it returns a coroutine in async code."""
        made = super().to_deployment(*args, **kwargs)
        return self._amend_later(made) if hasattr(made, "__await__") else self._amend(made)

    async def ato_deployment(self, *args: Any, **kwargs: Any) -> RunnerDeployment:
        return self._amend(await super().ato_deployment(*args, **kwargs))

    async def _amend_later(self, made: Any) -> RunnerDeployment:
        return self._amend(await made)

    def _amend(self, deployment: Any) -> RunnerDeployment:
        """Give the deployment a limit of one run at a time, and an entrypoint that loads."""
        if deployment.concurrency_limit is None:
            deployment.concurrency_limit = 1
        # `from_source` was given an entrypoint, and `serve` hands the flow itself to each run.
        if not deployment.storage and self._script is None:
            deployment.entrypoint = self._variable_entrypoint(deployment.entrypoint_type)
        return cast("RunnerDeployment", deployment)

    def _variable_entrypoint(self, kind: EntrypointType) -> str:
        """Return the entrypoint that names the variable which holds this flow."""
        found = find_variable(lambda value: value is self)
        if not found:
            # As with `@flow`, an unnamed result of `with_options` deploys the original flow.
            found = find_variable(lambda value: type(value) is type(self) and value.fn is self.fn)
        if not found:
            raise ConfigurationError(
                f"a worker could not find the flow {self.name}. "
                "Assign it to a variable at the top level of a Python file."
            )
        if kind is EntrypointType.FILE_PATH:
            return f"{os.path.relpath(found.file)}:{found.name}"
        if found.module == "__main__":
            raise ConfigurationError(
                f"the flow {self.name} is in a script, which has no module path. "
                "Import it from a module, or deploy it by its file."
            )
        return f"{found.module}.{found.name}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a running flow as a stand-in. Prefect sends it with every remote task."""
        context = FlowRunContext.get()
        if context and context.flow is self:
            return _stand_in, (self.name, self.version)
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the script's source, which pickling drops and a builder's fingerprint needs."""
        vars(self).update(state)
        if self._script:
            linecache.cache[_PICKLED_CODE] = (0, None, self._script, _PICKLED_CODE)


def _stand_in(name: str, version: str | None) -> Flow[[], None]:
    """Return a flow with only a name and a version, which is all that a remote task needs."""

    def elsewhere() -> None:
        raise ConfigurationError(f"the flow {name} cannot be called from one of its own tasks.")

    return Flow(elsewhere, name=name, version=version, validate_parameters=False)
