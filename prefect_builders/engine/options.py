"""The options of one run.

They are listed in this file and nowhere else. The form, the command's flags, the keywords of
`builder_flow`, `serve` and `deploy`, and a deployment's entrypoint are all derived from `Options`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Any, TypedDict, get_args, get_type_hints

from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.documents.values import Document

MAX_WORKERS = 1_024
MAX_CHUNKS = 10_000


class Scope(Flag):
    """Where an option can be given."""

    RUN = auto()
    """For one run: on the form, or in the call of a flow."""
    PLAN = auto()
    """To `plan`, because it changes what would be built."""
    FLOW = auto()
    """For every run of a flow: to `builder_flow`, `serve` or `deploy`."""


@dataclass(frozen=True)
class Option:
    """What the form and the command need to know about one field of `Options`."""

    name: str
    kind: type
    """The type of a value other than None."""
    default: Any
    scope: Scope
    help: str
    least: int | None = None
    most: float = math.inf


def _option(default: Any, scope: Scope, help: str, **bounds: int) -> Any:
    """Declare a field of `Options`, with the metadata from which `OPTIONS` is made."""
    return field(default=default, metadata={"scope": scope, "help": help, **bounds})


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a builder. `OPTIONS[name].help` describes each field."""

    full: bool = _option(
        False, Scope.RUN | Scope.PLAN, "Rebuild every document, even those that are up to date."
    )
    retry_failed: bool | None = _option(
        None,
        Scope.RUN | Scope.PLAN,
        "Whether to try again what failed in earlier runs. If you do not say, a template follows "
        "its own retry_failed setting, and a hand-written builder starts afresh.",
    )
    query: Document | None = _option(  # noqa: RUF009
        None,
        Scope.RUN | Scope.PLAN,
        "Build only from the source documents that match this MongoDB query, in JSON, such as "
        '{"type": "fruit"}. Write an ObjectId as {"$oid": "..."}, and a date as '
        '{"$date": "2026-01-31T00:00:00Z"}.',
    )
    limit: int | None = _option(
        None,
        Scope.RUN | Scope.PLAN,
        "Stop after this many items. They are written to the real target, and the rest are left "
        "for a later run.",
        least=1,
    )
    take_over: bool = _option(
        False,
        Scope.RUN | Scope.PLAN,
        "Replace documents in the target that another builder, or no builder, wrote under this "
        "builder's keys. Without it, such a run stops before it writes.",
    )
    allow_deletes: bool = _option(
        False,
        Scope.RUN | Scope.PLAN,
        "Go ahead even if the run deletes or orphans more of the target than the builder's "
        "max_delete allows. Check first that the source is complete.",
    )
    keep_results: bool = _option(
        False,
        Scope.RUN | Scope.PLAN,
        "Accept the target's present documents after an edit of the code, instead of rebuilding "
        "them. Use it only if the edit changes no result.",
    )
    chunks: int | None = _option(
        None,
        Scope.RUN | Scope.FLOW,
        "How many tasks to split the work into. By default the number is chosen from the amount "
        "of work and the number of workers.",
        least=1,
        most=MAX_CHUNKS,
    )
    workers: int | None = _option(
        None,
        Scope.RUN | Scope.FLOW,
        "How many processes build at the same time. By default there is one for each core.",
        least=1,
        most=MAX_WORKERS,
    )
    retries: int = _option(
        2, Scope.FLOW, "How often a failed chunk or write is tried again.", least=0, most=50
    )
    retry_delay: float = _option(
        1.0, Scope.FLOW, "Seconds before the first retry. The wait doubles each time.", least=0
    )
    chunk_timeout: float | None = _option(
        None, Scope.FLOW, "Seconds after which an attempt at a chunk is killed.", least=0
    )
    max_failures: float = _option(
        0,
        Scope.FLOW,
        "How many failed items a successful run may have: a number, or a share such as 0.01.",
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if option.least is not None:
                whole = option.kind is int
                check_number(name, value, least=option.least, most=option.most, whole=whole)
            elif option.kind is bool and value not in (True, False, None):
                raise ConfigurationError(f"{name} must be True or False, not {value!r}.")
        check_count_or_share("max_failures", self.max_failures)
        if not isinstance(self.query, dict | None):
            raise ConfigurationError(f'query must be like {{"type": "fruit"}}, not {self.query!r}.')

    def failures_allowed(self, items: int) -> int:
        """Return how many of a builder's items may have failed in a successful run."""
        limit = self.max_failures
        return int(limit if limit >= 1 else round(limit * items, 6))


class PlanOptions(TypedDict, total=False):
    """The fields of `Options` that `builder.plan` takes, spelt out for type checkers."""

    full: bool
    retry_failed: bool | None
    query: Document | None
    limit: int | None
    take_over: bool
    allow_deletes: bool
    keep_results: bool


class RunOptions(PlanOptions, total=False):
    """The fields of `Options` that `builder.run` takes, spelt out for type checkers."""

    chunks: int | None
    chunk_timeout: float | None
    max_failures: float


# The type of each option's values: `int` for a field that is annotated `int | None`.
_KINDS = {name: (get_args(hint) or [hint])[0] for name, hint in get_type_hints(Options).items()}
OPTIONS = {f.name: Option(f.name, _KINDS[f.name], f.default, **f.metadata) for f in fields(Options)}


def options_in(scope: Scope) -> dict[str, Option]:
    """Return the options that can be given in this scope, by name."""
    return {name: option for name, option in OPTIONS.items() if option.scope & scope}


def split_options(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split keywords into the options for every run of a flow, and those that are no options.

    Raises `ConfigurationError` for a bad value, or for an option that only one run can take.
    """
    ours = {name: value for name, value in keywords.items() if name in OPTIONS}
    if misplaced := ours.keys() - options_in(Scope.FLOW):
        name = min(misplaced)
        raise ConfigurationError(
            f"{name} is chosen for each run. Give it on the form, or in the call: flow({name}=...)."
        )
    Options(**ours)  # This checks the values.
    return ours, {name: value for name, value in keywords.items() if name not in ours}


def check_count_or_share(name: str, value: object) -> None:
    """Refuse anything but a whole number from 0 up, or a fraction between 0 and 1."""
    if not (isinstance(value, int | float) and value >= 0 and (value < 1 or value % 1 == 0)):
        raise ConfigurationError(
            f"{name} must be a whole number, 0 or more, or a share such as 0.01, not {value!r}."
        )


def check_number(
    name: str, value: object, *, least: int, most: float = math.inf, whole: bool = True
) -> None:
    """Refuse anything but None or a number in the range."""
    number = isinstance(value, int) or (isinstance(value, float) and not whole)
    if value is None or (number and least <= value <= most):  # type: ignore[operator]
        return
    kind = "a whole number" if whole else "a number of seconds"
    bounds = f"{least} or more" if most == math.inf else f"from {least} to {most:,}"
    raise ConfigurationError(f"{name} must be {kind}, {bounds}, not {value!r}.")
