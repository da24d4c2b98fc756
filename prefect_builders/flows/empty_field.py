"""A field of a flow's form that may be left empty, and that shows no default.

`form.py` uses it for each value that is set in the code. A default shown in the UI would be that of
the last deploy, and would override a later edit of the code.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, InstanceOf


class _LeftEmpty:
    """The type of `LEFT_EMPTY`."""

    def __repr__(self) -> str:
        return "LEFT_EMPTY"

    def __reduce__(self) -> str:
        return "LEFT_EMPTY"  # A copy is the same object.


LEFT_EMPTY = _LeftEmpty()
"""The answer in a field that nobody filled in. It differs from None, which is an answer too."""


@dataclass(frozen=True, eq=False)
class _ShownAs:
    """An annotation that gives a field its JSON schema."""

    schema: dict[str, Any]

    def __get_pydantic_json_schema__(self, _: Any, handler: Any) -> dict[str, Any]:
        # pydantic leaves out a default that is not JSON. That is what we want, so it need not warn.
        generator = handler.generate_json_schema
        ignored = generator.ignored_warning_kinds | {"non-serializable-default"}
        generator.ignored_warning_kinds = ignored
        return dict(self.schema)


def may_be_empty(kind: Any, schema: dict[str, Any], help: str) -> Any:
    """Return the annotation of a parameter whose default is `LEFT_EMPTY`.

    `schema` should have one type, because the UI hides the inputs of a union behind tabs.
    """
    accepted = kind | InstanceOf[_LeftEmpty] | None
    return Annotated[accepted, _ShownAs(schema), Field(description=help)]
