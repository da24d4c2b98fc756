"""The functions that a builder was made from, and the modules in which it is defined.

Those modules are the builder's *homes*. `Origins` takes their code for the user's own, even if it
was installed from a package index.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.origins import ModuleLocation, location_of
from prefect_builders.incremental.fingerprint.settings import is_builder_class

_OWN_FUNCTIONS = ("function", "mappers", "reducer", "combiner")  # what our builders are made of


def top_functions(builder: object) -> list[Any]:
    """Return the builder's own functions, both as they were given and without their decorators."""
    return [*_given_callables(builder), *filter(inspect.isfunction, _unwrapped_functions(builder))]


def homes_of(builder: object) -> list[ModuleLocation]:
    """Return the modules of the builder's functions, methods and classes, in that order."""
    classes = [base for base in type(builder).__mro__ if is_builder_class(base)]
    # A script's class does not know its file once it has been pickled, but its methods do.
    methods = [
        function
        for _, function in source_code.methods(classes[0])
        if function.__globals__.get("__name__") == classes[0].__module__
    ]
    return [location_of(each) for each in (*_unwrapped_functions(builder), *methods, *classes)]


def _unwrapped_functions(builder: object) -> list[Any]:
    """Return the function under each given callable, or else the callable's class."""
    return [source_code.function_behind(each) or type(each) for each in _given_callables(builder)]


def _given_callables(builder: object) -> Iterator[Any]:
    """Yield the callables that a builder was made from, if it has no class of the user's."""
    for name in _OWN_FUNCTIONS:
        held = vars(builder).get(name)
        for each in held if isinstance(held, list) else [held]:
            while isinstance(each, partial | MethodType):
                each = each.func if isinstance(each, partial) else each.__func__
            if callable(each):
                yield each
