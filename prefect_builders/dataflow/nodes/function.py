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
        signature = _signature(node_id, function, parameters)
        self._function = function
        self._output = output
        self._defaulted: set[str] = set()
        self._input_vars = {}
        self._output_vars = {output: _declared_type(signature.return_annotation)}
        parameter_types = {}
        for name, argument in signature.parameters.items():
            if argument.kind is argument.POSITIONAL_ONLY:
                raise ConfigurationError(f"node {node_id!r}: {name} must be able to be a keyword.")
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                continue
            kind = _declared_type(argument.annotation)
            if name in parameters:
                parameter_types[name] = kind
            elif argument.default is argument.empty:
                self._input_vars[name] = kind
            else:
                self._defaulted.add(name)
                self._input_vars[name] = kind | None
        self.parameters = Parameters()
        for name, value in parameters.items():
            kind = parameter_types.get(name, Any)
            self.parameters.add_parameter(name, KeyValueParameter(name, kind, value))
        super().__init__(node_id)

    def execute(self) -> None:
        inputs = {}
        for name in self._input_vars:
            value = getattr(self, name)
            if value is not None or name not in self._defaulted:  # Otherwise the default applies.
                inputs[name] = value
        setattr(self, self._output, self._function(**inputs, **self.parameters.get_dict()))

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.BASE, TypeTag.CUSTOM)


def _signature(
    node_id: str, function: Callable[..., Any], parameters: dict[str, Any]
) -> inspect.Signature:
    """Return the function's signature, and refuse a function that does not take `parameters`."""
    try:
        if inspect.iscoroutinefunction(function):
            raise TypeError("it is async")
        signature = inspect.signature(function, eval_str=True)
        signature.bind_partial(**parameters)
    except (TypeError, ValueError, NameError) as error:
        raise ConfigurationError(f"node {node_id!r} cannot use its function: {error}.") from None
    return signature


def _declared_type(annotation: Any) -> Any:
    return Any if annotation is inspect.Parameter.empty else annotation
