"""The arguments that several commands share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from cyclopts import Parameter

from prefect_builders.engine.options import Option, Scope, options_in
from prefect_builders.engine.queries import parse_query

File = Annotated[
    str, Parameter(help="FILE[:NAME]: a Python file, a notebook, a module, or a JSON or YAML spec.")
]
Select = Annotated[
    list[str] | None, Parameter(help="Only the builder or node of this name. It may be repeated.")
]
Upstream = Annotated[bool, Parameter(help="Add what the selected ones depend on.")]
Downstream = Annotated[bool, Parameter(help="Add what depends on the selected ones.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print JSON, and nothing else.")]


_ALIASES = {"workers": ["-n", "--num-processes"]}  # as in mrun


def _flag(option: Option) -> Any:
    kind = str if option.name == "query" else option.kind
    usual = "" if option.default is None or kind is bool else f" The default is {option.default:g}."
    # A switch whose default depends on the builder can be turned either way.
    opposite = f"--no-{option.name.replace('_', '-')}"
    negative = opposite if kind is bool and option.default is None else ()
    alias = _ALIASES.get(option.name)
    return Annotated[kind, Parameter(help=option.help + usual, alias=alias, negative=negative)]


def _flags(scope: Scope) -> Any:
    flags = {name: _flag(option) for name, option in options_in(scope).items()}
    return TypedDict("Flags", flags, total=False)  # type: ignore[operator]


# A command takes a set of options as `**flags: Unpack[RunFlags]`, and gets those that were given.
if TYPE_CHECKING:

    class RunFlags(TypedDict): ...

    class PlanFlags(TypedDict): ...

    class FlowFlags(TypedDict): ...

else:
    RunFlags, PlanFlags, FlowFlags = map(_flags, [Scope.RUN | Scope.FLOW, Scope.PLAN, Scope.FLOW])


def options_from(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags as keywords for a flow. Its query is plain JSON, which `read_query` completes."""
    return {name: parse_query(given) if name == "query" else given for name, given in flags.items()}
