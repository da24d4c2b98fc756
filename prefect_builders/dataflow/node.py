"""The three kinds of node, and the edges between their variables."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self

from prefect_builders.dataflow.parameters import Parameters
from prefect_builders.dataflow.tags import LibTag, Tags, TypeTag
from prefect_builders.engine.options import Options, check_number
from prefect_builders.errors import ConfigurationError

EDGE_EXAMPLE = 'a @ "dataset" > b @ "dataset"'
_RESERVED = {"execute", "logger", "node_id", "parameters", "with_options"}


class Node(ABC):
    """A step of a dataflow. Derive from `InputNode`, `ComputationalNode` or `OutputNode`.

    `_input_vars` and `_output_vars` give each variable's type, and add to those of the parent
    classes. An input whose type allows None is optional.

    Parameters
    ----------
    node_id : str
        The node's name, which is unique in its dataflow.

    Attributes
    ----------
    parameters : Parameters
    logger : logging.Logger
        In a flow, its records reach Prefect's logs.
    """

    # Not ClassVar: a node may declare variables of its own in `__init__`.
    _input_vars: dict[str, Any] = {}
    _output_vars: dict[str, Any] = {}
    _retries: int | None = None
    _timeout: float | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for side in ("_input_vars", "_output_vars"):
            variables: dict[str, Any] = {}
            for base in reversed(cls.__mro__):
                variables |= vars(base).get(side, {})
            setattr(cls, side, variables)

    def __init__(self, node_id: str) -> None:
        if not (isinstance(node_id, str) and node_id):
            raise ConfigurationError(f"{type(self).__name__} takes its id first, as text.")
        self.node_id = node_id
        for name in (*self._input_vars, *self._output_vars):
            if name in _RESERVED:
                raise ConfigurationError(f"node {node_id!r}: a variable cannot be called {name}.")
            vars(self).setdefault(name, None)
        if self._input_vars and isinstance(self, InputNode):
            raise ConfigurationError(f"{type(self).__name__} is an InputNode, but has inputs.")
        if self._output_vars and isinstance(self, OutputNode):
            raise ConfigurationError(f"{type(self).__name__} is an OutputNode, but has outputs.")

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters()

    @cached_property
    def logger(self) -> logging.Logger:
        return logging.getLogger(type(self).__name__)

    @abstractmethod
    def execute(self) -> Any:
        """Read the inputs from their attributes, and assign the outputs to theirs."""

    @classmethod
    def _get_tags(cls) -> Tags:
        return Tags(LibTag.OTHER, TypeTag.OTHER)

    def _reads(self) -> Iterable[Any]:
        """Return the stores that the node reads. It runs after the nodes that write them."""
        return ()

    def _writes(self) -> Iterable[Any]:
        """Return the stores that the node writes."""
        return ()

    def _checks_against(self) -> Iterable[Any]:
        """Return the stores that only its checks read. It runs after their writers, if it can."""
        return ()

    def _reads_files(self) -> Iterable[Any]:
        """Return the paths that the node reads. It runs after their writers, if it can."""
        return ()

    def _writes_files(self) -> Iterable[Any]:
        """Return the paths that the node writes."""
        return ()

    def with_options(self, *, retries: int | None = None, timeout: float | None = None) -> Self:
        """Set the retries, and the seconds for each attempt, that this node has in a flow."""
        check_number("timeout", timeout, least=0, whole=False)
        if retries is not None:
            self._retries = Options(retries=retries).retries
        if timeout is not None:
            self._timeout = timeout
        return self

    def __matmul__(self, variable: str) -> Port:
        return Port(self, variable)

    def __gt__(self, other: object) -> NoReturn:
        raise ConfigurationError(f"name the variables at both ends of an edge: {EDGE_EXAMPLE}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, 'node_id', None)!r}, {self.parameters!r})"


class InputNode(Node):
    """A node that brings data in. It declares `_output_vars`."""


class ComputationalNode(Node):
    """A node that transforms data. It declares `_input_vars` and `_output_vars`."""


class OutputNode(Node):
    """A node that stores or sends data. It declares `_input_vars`."""


@dataclass(frozen=True)
class Port:
    """One variable of one node: `node @ "dataset"`."""

    node: Node
    variable: str

    def __gt__(self, other: Port) -> Edge:
        if not isinstance(other, Port):
            raise ConfigurationError(f"name the variables at both ends of an edge: {EDGE_EXAMPLE}.")
        return Edge(self, other)

    def __str__(self) -> str:
        return f"{self.node.node_id} @ {self.variable!r}"


@dataclass(frozen=True)
class Edge:
    """An output that feeds an input."""

    source: Port
    target: Port

    def __bool__(self) -> NoReturn:
        # Python reads `a > b > c` as `a > b and b > c`, which would drop the first edge.
        raise ConfigurationError("edges cannot be chained. List each one: [a > b, b > c].")
