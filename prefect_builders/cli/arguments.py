"""The arguments that several commands share."""

from __future__ import annotations

from collections.abc import Collection, Mapping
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
    """Return the annotation that makes an option a flag of the command."""
    kind = str if option.name == "query" else option.kind
    help = option.help
    if option.default is not None and kind is not bool:
        help += f" The default is {option.default:g}."
    negatives = []
    if option.default is None and kind is bool:
        # A switch whose default depends on the builder can be turned either way.
        negatives.append(flag_of(f"no_{option.name}"))
    alias = _ALIASES.get(option.name)
    return Annotated[kind, Parameter(help=help, alias=alias, negative=negatives)]


def flag_of(option: str) -> str:
    """Return an option's name as it is typed, such as `--max-failures`."""
    return "--" + option.replace("_", "-")


def _flags(scope: Scope, but: Collection[str] = ()) -> Any:
    """Return a `TypedDict` with a flag for each option of the scope, but for those named."""
    flags = {name: _flag(option) for name, option in options_in(scope).items() if name not in but}
    return TypedDict("Flags", flags, total=False)  # type: ignore[operator]


# A command takes a set of options as `**flags: Unpack[RunFlags]`, and gets those that were given.
if TYPE_CHECKING:

    class RunFlags(TypedDict): ...

    class PlanFlags(TypedDict): ...

    class FlowFlags(TypedDict): ...

    class PublishFlags(TypedDict): ...

else:
    RunFlags = _flags(Scope.RUN | Scope.FLOW)
    PlanFlags = _flags(Scope.PLAN)
    FlowFlags = _flags(Scope.FLOW)
    PublishFlags = _flags(Scope.RUN | Scope.FLOW, but=("full", "query", "limit"))


def options_from(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags as keywords for a flow. The query stays plain JSON, as in a form."""
    options = dict(flags)
    if "query" in options:
        options["query"] = parse_query(options["query"])
    return options
