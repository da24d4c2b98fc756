"""Whether code can change an object through its methods, as it would a cache of its own.

If it cannot, what another builder's run did to the object is an input, and counts.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.settings import is_builder_class
from prefect_builders.incremental.fingerprint.syntax import Syntax

_CONSTRUCTORS = {"__init__", "__post_init__", "__setstate__"}


def alters_through_methods(inside: Iterable[Any], code: Mapping[FunctionType, Syntax]) -> bool:
    """`inside` is the user's code in the object, and `code` is all that the builder reaches."""
    classes = (each for each in inside if isinstance(each, type) and not is_builder_class(each))
    methods = {
        function: name
        for kind in classes
        for name, function in source_code.methods(kind)
        if function in code
    }
    # Python calls special methods without their being named.
    named = {name for name in methods.values() if name.startswith("__") and name.endswith("__")}
    named -= _CONSTRUCTORS
    named.update(*(syntax.words for function, syntax in code.items() if function not in methods))
    while called := [function for function, name in methods.items() if name in named]:
        for function in called:
            if not code[function].altered.isdisjoint(function.__code__.co_varnames[:1]):
                return True
            named |= code[function].words
            del methods[function]
    return False
