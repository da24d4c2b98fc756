"""A builder's staged twin: a copy of it whose stores are the staged generations."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from prefect_builders.engine.checks import stores_of_checks
from prefect_builders.engine.door import describe
from prefect_builders.engine.ready_checks import ReadyCheck
from prefect_builders.errors import ConfigurationError
from prefect_builders.incremental.definition import Definition
from prefect_builders.incremental.fingerprint.parameters import clone
from prefect_builders.incremental.lookups.lookup import Lookup
from prefect_builders.incremental.user_builder import UserBuilder
from prefect_builders.releases.target import generations_of
from prefect_builders.stores import Store, as_store, is_store
from prefect_builders.stores.generations import LIVE


def is_twin(builder: UserBuilder) -> bool:
    """Return whether a builder writes a staged generation, and not its live target."""
    return any(as_store(target).generation != LIVE for target in builder.targets)


class Twins:
    """Makes the twins of a release's builders.

    Parameters
    ----------
    numbers : mapping
        The staged generation of each target, by the target's identity.
    cleanup : ExitStack
        It closes the stores that are opened for the twins.
    """

    def __init__(self, numbers: Mapping[str, int], cleanup: ExitStack) -> None:
        self._numbers = numbers
        self._cleanup = cleanup
        self._opened: dict[int, Store] = {}

    def of(self, definition: Definition) -> Any:
        """Return a builder's twin. Raise `ConfigurationError` if it would read a live target."""
        builder = definition.builder
        twin = clone(builder)
        attributes = vars(twin)
        for name, value in vars(builder).items():
            attributes[name] = self._replaced(value)
        if definition.lookups:  # To override a class attribute would change the fingerprint.
            attributes["build_staged_lookups"] = self._replaced(dict(definition.lookups))
        if stores_of_checks(definition.checks):  # They may be a class attribute too.
            attributes["checks"] = self._replaced(list(definition.checks.values()))
        for store in describe(twin).find_inputs():
            if store.identity in self._numbers and store.generation == LIVE:
                raise ConfigurationError(
                    f"{definition.name} reads {store.name} by itself, so it would not see the "
                    "staged documents. Declare a Lookup, or keep the store in an attribute of the "
                    "builder. Or leave this builder out of the release with --select."
                )
        return twin

    def _replaced(self, value: Any) -> Any:
        """Return a value with the staged generation in place of each live target in it."""
        if is_store(value):
            return self._staged(value)
        if isinstance(value, Lookup):
            return replace(value, store=self._staged(value.store))
        if isinstance(value, ReadyCheck):
            return value.with_stores(self._staged)
        if type(value) in (list, tuple) and any(isinstance(each, ReadyCheck) for each in value):
            return [self._replaced(each) for each in value]
        if type(value) is list and any(map(is_store, value)):
            return [self._replaced(each) for each in value]
        if type(value) is dict and any(map(_holds_a_store, value.values())):
            return {name: self._replaced(each) for name, each in value.items()}
        return value

    def _staged(self, given: Any) -> Any:
        store = as_store(given)
        if store.identity not in self._numbers:
            return given
        if store.generations() is None:
            raise ConfigurationError(
                f"a builder reads the staged target {store.name} through a {type(given).__name__}, "
                "which would see the live rows. Give it that target itself as its source."
            )
        if id(store) not in self._opened:
            opened = generations_of(store).open(self._numbers[store.identity])
            self._cleanup.callback(opened.close)
            self._opened[id(store)] = opened
        return self._opened[id(store)]


def _holds_a_store(value: Any) -> bool:
    return isinstance(value, Lookup) or is_store(value)
