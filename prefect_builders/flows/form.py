"""A flow's parameters, which the Prefect UI shows as a form."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter

from prefect_builders.engine.options import Option, Options, Scope, options_in
from prefect_builders.engine.queries import parse_query, read_query
from prefect_builders.flows.builder_parameters import (
    BuilderParameter,
    own_parameters,
    with_answers,
)
from prefect_builders.flows.empty_field import LEFT_EMPTY, may_be_empty
from prefect_builders.flows.summary import Inputs

RUN_FIELDS = options_in(Scope.RUN)
PLAN_ONLY = "plan_only"
_PLAN_ONLY_HELP = (
    "Only look: show what a run would do, and update the status page. "
    "Nothing is written to the database."
)
_RESERVED = {*RUN_FIELDS, PLAN_ONLY, "return_state", "wait_for"}


class Form:
    """The options of one run, and a builder's own parameters that are numbers, text or flags.

    The UI sends a field's default as if it had been typed, and the server keeps the defaults of
    the last deploy. So a field whose value is set in the code has no default here: it is
    `LEFT_EMPTY` until someone fills it in.
    """

    def __init__(self, defaults: Options, builder: Any = None) -> None:
        self._defaults, self._builder = defaults, builder
        own = own_parameters(builder) if builder is not None else {}
        self._own = {name: each for name, each in own.items() if name not in _RESERVED}

    def attach_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function of `**answers` the form's fields as its signature."""
        fields = [_own_field(name, parameter) for name, parameter in self._own.items()]
        fields.append(_switch(PLAN_ONLY, _PLAN_ONLY_HELP))
        fields += [_option_field(o, getattr(self._defaults, n)) for n, o in RUN_FIELDS.items()]
        function.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
        function.__annotations__ = {field.name: field.annotation for field in fields}
        return function

    def options(self, answers: Mapping[str, Any]) -> Options:
        chosen = {n: answers[n] for n in RUN_FIELDS if answers.get(n, LEFT_EMPTY) is not LEFT_EMPTY}
        if isinstance(query := chosen.get("query"), str):
            query = parse_query(query) if query.strip() else None
        if "query" in chosen:
            chosen["query"] = read_query(query)
        return replace(self._defaults, **chosen)

    def inputs(self, answers: Mapping[str, Any]) -> Inputs:
        usual = {name: parameter.value for name, parameter in self._own.items()}
        changes = self._changes(answers)
        return Inputs(self.options(answers), usual | changes, {n: usual[n] for n in changes})

    def _changes(self, answers: Mapping[str, Any]) -> dict[str, Any]:
        """The builder's parameters that this run sets to another value than the code's."""
        return {
            name: answer
            for name, parameter in self._own.items()
            if (answer := answers.get(name, LEFT_EMPTY)) not in (LEFT_EMPTY, parameter.value)
            and (answer is not None or parameter.takes_none)
        }

    def builder(self, answers: Mapping[str, Any]) -> Any:
        changes = self._changes(answers)
        return with_answers(self._builder, changes) if changes else self._builder


def _option_field(option: Option, value: Any) -> inspect.Parameter:
    if option.default is False:
        return _switch(option.name, option.help)
    if option.name == "query":  # the UI gives an object a JSON editor, and the server checks it
        return _empty_field(option.name, dict[str, Any] | str, {"type": "object"}, option.help)
    most = None if option.most == math.inf else option.most
    kind: Any = Annotated[option.kind, Field(ge=option.least, le=most)]
    help = option.help if value is None else f"{option.help} {_if_empty('the usual value', value)}"
    return _empty_field(option.name, kind, _schema(kind), help)


def _own_field(name: str, parameter: BuilderParameter) -> inspect.Parameter:
    finite = Annotated[float, Field(allow_inf_nan=False)]
    kind = finite if parameter.kind is float else parameter.kind
    help = f"{parameter.help} {_if_empty('the value in the code', parameter.value)}"
    return _empty_field(name, kind, _schema(kind), help)


def _if_empty(meaning: str, value: Any) -> str:
    shown = json.dumps(value, ensure_ascii=False)
    return f"Leave it empty for {meaning}, which was {shown} at the last deploy."


def _schema(kind: Any) -> dict[str, Any]:
    schema = TypeAdapter(kind).json_schema()
    if schema.get("type") == "boolean":  # a list, since a switch cannot be left empty
        return schema | {"enum": [True, False]}
    return schema | {"enum": list(get_args(kind))} if "const" in schema else schema


def _switch(name: str, help: str) -> inspect.Parameter:
    return _field(name, Annotated[bool, Field(description=help)], False)


def _empty_field(name: str, kind: Any, schema: dict[str, Any], help: str) -> inspect.Parameter:
    return _field(name, may_be_empty(kind, schema, help), LEFT_EMPTY)


def _field(name: str, hint: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
