"""A node's parameters, which pydantic checks as they are set."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import IOBase
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from prefect_builders.copies import copy_where_possible
from prefect_builders.dataflow.type_checks import describe
from prefect_builders.errors import ConfigurationError
from prefect_builders.stores.secrets import conceal, redact, remember

MAX_SHOWN = 200


class SimpleParameter:
    """The base of all parameters.

    Parameters
    ----------
    is_mandatory : bool
        Refuse None, which otherwise stands for a value that was not given.
    """

    name: str
    value: Any

    def __init__(self, is_mandatory: bool = False) -> None:
        self.is_mandatory = is_mandatory


class KeyValueParameter(SimpleParameter):
    """A named value of a given type.

    Parameters
    ----------
    name : str
        Its key in `Parameters.get_dict`, and so the keyword that a library function gets.
    p_type : type
        Any type or class. One that pydantic cannot check, such as a Protocol, takes any value.
    value : optional
        It is converted as pydantic would, so a tuple will do for a list.
    is_mandatory : bool
        Refuse None.
    """

    def __init__(
        self, name: str, p_type: Any, value: Any = None, is_mandatory: bool = False
    ) -> None:
        super().__init__(is_mandatory)
        self.name = name
        self.type = p_type
        self.value = value

    @property
    def value(self) -> Any:
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        remember(value, self.name)
        if value is None and self.is_mandatory:
            raise ConfigurationError(f"parameter {self.name} is required.")
        checked = None if value is None else self._checked(value)
        if _is_used_up_by_reading(checked):
            raise ConfigurationError(
                f"parameter {self.name} is a {type(checked).__name__}, which can be read only "
                "once, so a retry would miss its start. Give a list, a path or a function."
            )
        self._value = checked

    def _checked(self, value: Any) -> Any:
        """Return the value as pydantic converts it, or raise `ConfigurationError`."""
        # The type is put in a tuple, as pydantic takes no configuration for a bare model.
        kind: Any = tuple[self.type]  # type: ignore[name-defined]
        try:
            adapter = TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
        except (PydanticUserError, SchemaError):  # such as a Protocol, which it cannot check
            return value
        try:
            [checked] = adapter.validate_python((value,))
            # For an `Iterable` it makes an iterator, which a retry would find empty.
            is_lazy = isinstance(checked, Iterator) and checked is not value
            return list(checked) if is_lazy else checked
        except ValidationError as error:
            problem = redact(error.errors()[0]["msg"])
        raise ConfigurationError(
            f"parameter {self.name} must be {describe(self.type)}, "
            f"not {self._show(value)}: {problem}."
        )

    def _show(self, value: Any) -> str:
        return redact(repr(conceal(value, self.name)))[:MAX_SHOWN]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        remember(self._value, self.name)  # a worker process masks passwords too

    def __repr__(self) -> str:
        return f"{self.name}={self._show(self._value)}"


def _is_used_up_by_reading(value: Any) -> bool:
    """Return whether a value is a generator, a cursor or an input file that cannot be copied."""
    is_for_writing = isinstance(value, IOBase) and value.writable()
    return (
        isinstance(value, Iterator) and not is_for_writing and copy_where_possible(value) is value
    )


class Parameters:
    """A node's parameters. Each is an attribute: `parameters.path.value`.

    Parameters
    ----------
    **parameters : KeyValueParameter
    """

    def __init__(self, /, **parameters: SimpleParameter) -> None:
        self._parameters: dict[str, SimpleParameter] = {}
        self._groups: dict[str, list[str]] = {}
        for key, parameter in parameters.items():
            self.add_parameter(key, parameter)

    def add_parameter(self, key: str, parameter: SimpleParameter) -> None:
        if not isinstance(parameter, SimpleParameter):
            kind = type(parameter).__name__
            raise ConfigurationError(
                f"parameter {key} is a {kind}. Give KeyValueParameter({key!r}, {kind}, value)."
            )
        self._parameters[key] = parameter

    def add_group(self, group: str, keys: Iterable[str]) -> None:
        """Name some of the parameters, such as those that one function takes."""
        keys = list(keys)
        if unknown := [key for key in keys if key not in self._parameters]:
            raise ConfigurationError(
                f"group {group!r}: there is no parameter {unknown[0]!r} "
                f"(there are: {', '.join(self._parameters)})."
            )
        self._groups[group] = keys

    def get_dict(self) -> dict[str, Any]:
        """Return every value by its parameter's name, ready to be passed as keywords."""
        return self._values(self._parameters)

    def get_dict_from_group(self, group: str) -> dict[str, Any]:
        """Return the values of one group by their parameters' names."""
        if group not in self._groups:
            known = ", ".join(self._groups) or "none"
            raise ConfigurationError(f"there is no group {group!r} (there are: {known}).")
        return self._values(self._groups[group])

    @contextmanager
    def temporary_copies(self) -> Iterator[None]:
        """Within the block each value is a copy. Afterwards the originals are back."""
        originals = [(vars(each), dict(vars(each))) for each in self._parameters.values()]
        try:
            for attributes, original in originals:
                attributes.update(copy_where_possible(original))
            yield
        finally:
            for attributes, original in originals:
                attributes.update(original)

    def _values(self, keys: Iterable[str]) -> dict[str, Any]:
        return {self._parameters[key].name: self._parameters[key].value for key in keys}

    def __getattr__(self, key: str) -> SimpleParameter:
        try:
            parameter: SimpleParameter = vars(self)["_parameters"][key]
        except KeyError:
            raise AttributeError(f"there is no parameter {key!r}") from None
        return parameter

    def __repr__(self) -> str:
        return f"Parameters({', '.join(map(repr, self._parameters.values()))})"
