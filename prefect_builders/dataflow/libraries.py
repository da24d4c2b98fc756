"""Libraries of nodes: ours, and those that other packages add through an entry point."""

from __future__ import annotations

import inspect
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType

from prefect_builders.dataflow.extras import MissingLibrary
from prefect_builders.dataflow.node import Node
from prefect_builders.dataflow.tags import Tags
from prefect_builders.errors import ConfigurationError
from prefect_builders.workers.faults import headline

ENTRY_POINTS = "prefect_builders.nodes"
BUILT_IN = ("builder", "function", "pandas", "sklearn")


def installed_nodes() -> tuple[list[type[Node]], list[str]]:
    """Return the node classes in order of tag and name, and a message for each broken library."""
    libraries = [(name, f"{__package__}.nodes.{name}") for name in BUILT_IN]
    libraries += [(entry.name, entry.module) for entry in entry_points(group=ENTRY_POINTS)]
    tagged: dict[type[Node], Tags] = {}
    problems = []
    for name, module in libraries:
        try:
            tagged |= {node: _tags_of(node) for node in _nodes_in(import_module(module))}
        except MissingLibrary as error:
            problems.append(str(error))
        except ModuleNotFoundError as error:
            problems.append(f"the {name} nodes need {error.name}. Install it.")
        except Exception as error:  # noqa: BLE001 - one broken library must not hide the others
            problems.append(f"the {name} nodes cannot be loaded: {headline(error)}")
    return sorted(tagged, key=lambda node: (tagged[node], node.__name__)), problems


def _tags_of(node: type[Node]) -> Tags:
    tags = node._get_tags()
    if not isinstance(tags, Tags):
        raise ConfigurationError(f"{node.__name__}._get_tags must return Tags(library, type).")
    return tags


def _nodes_in(module: ModuleType) -> set[type[Node]]:
    """Return the node classes that a module exports, without the abstract ones."""
    public = [name for name in vars(module) if not name.startswith("_")]
    values = (getattr(module, name) for name in getattr(module, "__all__", public))
    classes = (value for value in values if isinstance(value, type) and issubclass(value, Node))
    return {node for node in classes if not inspect.isabstract(node)}
