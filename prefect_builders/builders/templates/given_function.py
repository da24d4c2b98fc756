"""The part that all builders made by `from_function` have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prefect_builders.builders.templates.template import Template
from prefect_builders.calls.function import Function, is_async
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.fingerprint import source_code


class GivenFunction(Template):
    """A template that applies a function which it was given, and is named after that function."""

    function: Callable[..., Any]

    def build_take_function(self, function: Callable[..., Any]) -> None:
        """Keep the function. A constructor calls this before that of its base class."""
        if not callable(function):
            raise ConfigurationError("from_function takes the function, the source, the target.")
        source_code.remember_behind(function)
        self.function = function
        self.name = self.build_default_name()

    def build_default_name(self) -> str:
        name: str = getattr(self.function, "__name__", type(self.function).__name__)
        return name.strip("<>")

    def unary_function(self, item: Any, /, *args: Any, **answers: Any) -> Any:
        return self.function(item, *args, **answers)

    def build_function(self) -> Function:
        inherited = super().build_function()
        return replace(inherited, call=self.function, is_async=is_async(self.function))
