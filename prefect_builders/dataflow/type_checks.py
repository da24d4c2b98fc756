"""The comparison of the types that nodes declare for their variables."""

from __future__ import annotations

from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


def alternatives(kind: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the type alone."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return tuple(each for member in get_args(kind) for each in alternatives(member))
    return (NoneType if kind is None else kind,)


def is_optional(kind: Any) -> bool:
    return NoneType in alternatives(kind)


def fits(given: Any, wanted: Any) -> bool:
    """Return whether every value of one type will do for the other. `Any` fits both ways."""
    accepted = alternatives(wanted)
    return all(any(_fits(one, other) for other in accepted) for one in alternatives(given))


def _fits(given: Any, wanted: Any) -> bool:
    if Any in (given, wanted) or given == wanted:
        return True
    if get_origin(given) is Literal:
        return all(_fits(type(value), wanted) for value in get_args(given))
    # The abstract types take in numpy's numbers too.
    if wanted is int:
        wanted = Integral
    elif wanted is float:
        wanted = Real
    try:
        related = issubclass(get_origin(given) or given, get_origin(wanted) or wanted)
    except TypeError:  # a Literal, a TypeVar or a Protocol, of which classes say nothing
        return True
    pairs = zip(get_args(given), get_args(wanted), strict=False)
    return related and all(fits(*pair) for pair in pairs)


def describe(kind: Any) -> str:
    """Spell a type as one would write it, such as `pandas.DataFrame | None`."""
    return " | ".join(map(_describe, alternatives(kind)))


def _describe(kind: Any) -> str:
    if kind is NoneType:
        return "None"
    if kind is Any or not isinstance(kind, type):
        return str(kind).replace("typing.", "")
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package in ("builtins", "__main__") else f"{package}.{kind.__name__}"
