"""A plain function as a node."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from prefect_builders.dataflow.node import ComputationalNode
from prefect_builders.dataflow.parameters import KeyValueParameter, Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.errors import ConfigurationError


class FunctionNode(ComputationalNode):
    """Call a function. Its arguments are the inputs, and its annotations are their types.

    An argument with a default is an optional input.

    Parameters
    ----------
    node_id : str
        The node's id.
    function : callable
        It is called with keywords.
    output : str
        The name of the output.
    **parameters
        Fixed values for some of the arguments, which are then not inputs.

    Output
    ------
    result : the function's return type
        What it returned.
    """

    def __init__(
        self, node_id: str, function: Callable[..., Any], output: str = "result", **parameters: Any
    ) -> None:
        try:
            if inspect.iscoroutinefunction(function):
                raise TypeError("it is async")
            signature = inspect.signature(function, eval_str=True)
            signature.bind_partial(**parameters)
        except (TypeError, ValueError, NameError) as error:
            raise ConfigurationError(
                f"node {node_id!r} cannot use its function: {error}."
            ) from None
        self._function, self._output = function, output
        self._defaulted: set[str] = set()
        self._input_vars, self._output_vars = (
            {},
            {output: _declared_type(signature.return_annotation)},
        )
        types = {}
        for name, argument in signature.parameters.items():
            if argument.kind is argument.POSITIONAL_ONLY:
                raise ConfigurationError(f"node {node_id!r}: {name} must be able to be a keyword.")
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                types[name] = _declared_type(argument.annotation)
                if name not in parameters and argument.default is not argument.empty:
                    self._defaulted.add(name)
                    self._input_vars[name] = types[name] | None
                elif name not in parameters:
                    self._input_vars[name] = types[name]
        self.parameters = Parameters(
            **{n: KeyValueParameter(n, types.get(n, Any), value) for n, value in parameters.items()}
        )
        super().__init__(node_id)

    def execute(self) -> None:
        inputs = {name: getattr(self, name) for name in self._input_vars}
        given = {n: v for n, v in inputs.items() if v is not None or n not in self._defaulted}
        setattr(self, self._output, self._function(**given, **self.parameters.get_dict()))

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.BASE, TypeTag.CUSTOM)


def _declared_type(annotation: Any) -> Any:
    return Any if annotation is inspect.Parameter.empty else annotation
