"""A flow's parameters, which the Prefect UI shows as a form."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter

from prefect_builders.engine.door import is_incremental
from prefect_builders.engine.options import Option, Options, Scope, options_in
from prefect_builders.engine.queries import parse_query, read_query
from prefect_builders.errors import ConfigurationError
from prefect_builders.flows.builder_parameters import (
    BuilderParameter,
    own_parameters,
    with_answers,
)
from prefect_builders.flows.empty_field import LEFT_EMPTY, may_be_empty
from prefect_builders.flows.summary import Inputs
from prefect_builders.incremental.user_builder import UserBuilder

RUN_FIELDS = options_in(Scope.RUN)
PLAN_ONLY = "plan_only"
_PLAN_ONLY_HELP = (
    "Only look: show what a run would do, and update the status page. "
    "Nothing is written to the database."
)
RELEASE_ACTION = "release_action"
FormAction = Literal["stage", "diff", "publish", "rollback", "discard"]
_RELEASE_HELP = (
    "Leave it empty to build in place. Or stage a release beside the live targets, compare it with "
    "them, publish it, roll back to the previous release, or discard the staged one."
)
_RESERVED = {*RUN_FIELDS, PLAN_ONLY, RELEASE_ACTION, "return_state", "wait_for"}


class Form:
    """The options of one run, and a builder's own parameters that are numbers, text or flags.

    The UI sends a field's default as if it had been typed, and the server keeps the defaults of
    the last deploy. So a field whose value is set in the code has no default here: it is
    `LEFT_EMPTY` until someone fills it in.
    """

    def __init__(self, defaults: Options, builder: UserBuilder | None = None) -> None:
        self._defaults = defaults
        self._builder = builder
        own = own_parameters(builder) if builder is not None else {}
        self._own = {name: each for name, each in own.items() if name not in _RESERVED}

    def attach_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function of `**answers` the form's fields as its signature."""
        fields = [_own_field(name, parameter) for name, parameter in self._own.items()]
        fields.append(_switch(PLAN_ONLY, _PLAN_ONLY_HELP))
        for name, option in RUN_FIELDS.items():
            fields.append(_option_field(option, getattr(self._defaults, name)))
        if self._builder is None or is_incremental(self._builder):
            schema = _schema(FormAction)
            fields.append(_empty_field(RELEASE_ACTION, FormAction, schema, _RELEASE_HELP))
        function.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
        function.__annotations__ = {field.name: field.annotation for field in fields}
        return function

    def options(self, answers: Mapping[str, Any]) -> Options:
        """Return the flow's options, overridden by the fields that were filled in."""
        chosen = {
            name: answer
            for name, answer in answers.items()
            if name in RUN_FIELDS and answer is not LEFT_EMPTY
        }
        if "query" in chosen:
            query = chosen["query"]
            if isinstance(query, str):
                query = parse_query(query) if query.strip() else None
            chosen["query"] = read_query(query)
        return replace(self._defaults, **chosen)

    def release_action(self, answers: Mapping[str, Any]) -> FormAction | None:
        """Return the step of a release that the run is to take, if any."""
        answer = answers.get(RELEASE_ACTION)
        action: FormAction | None = None if answer is LEFT_EMPTY else answer
        if action and answers.get(PLAN_ONLY):
            raise ConfigurationError(f"give {PLAN_ONLY} or {RELEASE_ACTION}, but not both.")
        return action

    def inputs(self, answers: Mapping[str, Any]) -> Inputs:
        """Return what a run with these answers is asked to do."""
        in_code = {name: parameter.value for name, parameter in self._own.items()}
        changes = self._changes(answers)
        return Inputs(
            options=self.options(answers),
            parameters=in_code | changes,
            changed={name: in_code[name] for name in changes},
        )

    def _changes(self, answers: Mapping[str, Any]) -> dict[str, Any]:
        """Return the builder's parameters that this run sets to another value than the code's."""
        changes = {}
        for name, parameter in self._own.items():
            answer = answers.get(name, LEFT_EMPTY)
            is_empty = answer is LEFT_EMPTY or (answer is None and not parameter.takes_none)
            if not is_empty and answer != parameter.value:
                changes[name] = answer
        return changes

    def builder(self, answers: Mapping[str, Any]) -> UserBuilder:
        """Return the builder, or a copy of it if the answers change its parameters."""
        assert self._builder is not None, "the form of a graph has no builder"
        changes = self._changes(answers)
        return with_answers(self._builder, changes) if changes else self._builder


def _option_field(option: Option, value: Any) -> inspect.Parameter:
    """Return the field for an option of one run. `value` is what the flow was made with."""
    if option.default is False:
        return _switch(option.name, option.help)
    if option.name == "query":  # the UI gives an object a JSON editor, and the server checks it
        return _empty_field(option.name, dict[str, Any] | str, {"type": "object"}, option.help)
    most = None if option.most == math.inf else option.most
    kind: Any = Annotated[option.kind, Field(ge=option.least, le=most)]
    help = option.help
    if value is not None:
        help += " " + _if_empty("the usual value", value)
    return _empty_field(option.name, kind, _schema(kind), help)


def _own_field(name: str, parameter: BuilderParameter) -> inspect.Parameter:
    """Return the field for one of the builder's own parameters."""
    finite = Annotated[float, Field(allow_inf_nan=False)]
    kind = finite if parameter.kind is float else parameter.kind
    help = f"{parameter.help} {_if_empty('the value in the code', parameter.value)}"
    return _empty_field(name, kind, _schema(kind), help)


def _if_empty(meaning: str, value: Any) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    return f"Leave it empty for {meaning}, which was {shown} at the last deploy."


def _schema(kind: Any) -> dict[str, Any]:
    """Return a field's JSON schema. The UI shows an `enum` as a list, which may be left empty."""
    schema = TypeAdapter(kind).json_schema()
    if schema.get("type") == "boolean":  # a switch could not be left empty
        schema["enum"] = [True, False]
    elif "const" in schema:  # a `Literal` with one choice
        schema["enum"] = list(get_args(kind))
    return schema


def _switch(name: str, help: str) -> inspect.Parameter:
    """Return a field that is on or off, and off by default."""
    return _field(name, Annotated[bool, Field(description=help)], False)


def _empty_field(name: str, kind: Any, schema: dict[str, Any], help: str) -> inspect.Parameter:
    """Return a field whose default is `LEFT_EMPTY`."""
    return _field(name, may_be_empty(kind, schema, help), LEFT_EMPTY)


def _field(name: str, hint: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
