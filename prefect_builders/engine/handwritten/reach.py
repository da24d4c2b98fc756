"""All the code that some of a builder's methods may run, and the values that this code uses."""

from __future__ import annotations

import inspect
from types import FunctionType, ModuleType

from prefect_builders.engine.handwritten import attribute_use
from prefect_builders.engine.module_state.parts import SMALL
from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.mutations import Mutation, MutationKind
from prefect_builders.incremental.fingerprint.reach import PartialWalk
from prefect_builders.stores import is_store


class Reach:
    """What these methods of a builder lead to, in the builder and in the user's helpers.

    Attributes
    ----------
    methods : list of function
        The methods, and the builder's other methods that they may call.
    helpers : list of function
        The user's other functions that those may call, at any depth.
    variables : list of Slot
        The values of modules and classes that they use.
    """

    def __init__(self, builder: object, *methods: str) -> None:
        self._builder = builder
        self._names = methods
        self.methods = [each for _, each in attribute_use.reachable(type(builder), methods)]
        starts = [Slot(None, "", each) for each in self.methods]
        for name in sorted({*methods, *attribute_use.mentioned(builder, *methods)}):
            value = inspect.getattr_static(builder, name, MISSING)
            if value is not MISSING:
                holder = builder if name in vars(builder) else type(builder)
                starts.append(Slot(holder, name, value))
        self._walk = PartialWalk(builder, starts, SMALL)
        self.helpers = [each for each in self._walk.functions if each not in self.methods]
        named = [slot for slot in self._walk.slots if slot.holder is not None]
        self._attributes = [slot for slot in named if slot.holder is builder]
        self.variables = [slot for slot in named if slot.holder is not builder]

    def changed(self) -> set[str]:
        """Return the names of the builder's attributes, and other variables, that may change."""
        directly = attribute_use.changed(self._builder, *self._names)
        return directly | self._with_changing_objects(self._attributes) | self.changed_variables()

    def _classes_in(self, slot: Slot) -> list[type]:
        """Return the user's classes whose objects the slot holds, at any depth."""
        if isinstance(slot.value, type):
            return []
        found = self._walk.counted[slot.key].present.code
        return [each for each in found if isinstance(each, type)]

    def _with_changing_objects(self, slots: list[Slot]) -> set[str]:
        """Return the names of the slots that hold an object which changes itself when it is used.

        An example is `self.tracker`, if the code calls a `record` method that adds to `self.ids`.
        """
        return {
            slot.name
            for slot in slots
            for kind in self._classes_in(slot)
            for _, method in source_code.methods(kind)
            if method in self.helpers and _changes_its_object(method, slot.value)
        }

    def changed_variables(self) -> set[str]:
        """Return the names of the globals and class attributes that the code may change."""
        names = attribute_use.changed_on_the_class(self._builder, self.methods)
        for function in (*self.methods, *self.helpers):
            for mutation in source_code.mutations_of(function):
                if self._changes_a_variable(mutation, function):
                    names.add(mutation.names[-1])
        return names | self._with_changing_objects(self.variables)

    def _changes_a_variable(self, mutation: Mutation, function: FunctionType) -> bool:
        """Return whether a change is to a global, or to part of the user's module or class."""
        all_code = list(source_code.nested(function.__code__))
        if any(mutation.variable in (*code.co_varnames, *code.co_cellvars) for code in all_code):
            return False
        if mutation.kind is MutationKind.REBINDS:
            return True
        outer = function.__globals__ | source_code.closed_over(function)
        value = outer.get(mutation.variable, MISSING)
        if not mutation.attributes:
            return attribute_use.may_be_a_container(value)
        if _writes_to_a_store(mutation, value):
            return False
        if isinstance(value, ModuleType):
            return value.__name__ in self._walk.modules
        return self._walk.origins.is_users_class(value if isinstance(value, type) else type(value))


def _changes_its_object(method: FunctionType, owner: object) -> bool:
    """Return whether a method, other than a constructor, may change `owner` when called on it."""
    if method.__name__ in source_code.CONSTRUCTORS:
        return False
    name_of_self = source_code.first_parameter(method.__code__)
    return any(
        mutation.variable == name_of_self and not _writes_to_a_store(mutation, owner)
        for mutation in source_code.mutations_of(method)
    )


def _writes_to_a_store(mutation: Mutation, start: object) -> bool:
    """Return whether a change is a call such as `start.store.update(...)`, which keeps no state."""
    value = start
    for name in mutation.attributes:
        value = inspect.getattr_static(value, name, None)
    return mutation.kind is MutationKind.ALTERS and is_store(value)
