"""Everything that a builder can reach: its values, the code in them, and that code's values.

The order of the entries is part of the digest, so the order of the steps here must not change.

A *walk* starts at the builder. Each function, class, module or builder that it finds is a *node*.
Visiting a node counts the node's code and the values that the code uses, and those values may hold
more nodes. `parts.py` turns the finished walk into a fingerprint.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint import (
    classes,
    definitions,
    documentation_use,
    imports,
    indirect,
    process_state,
    source_code,
)
from prefect_builders.incremental.fingerprint.attributes import counted_attributes, unmangled
from prefect_builders.incremental.fingerprint.changes import (
    MISSING,
    Slot,
    with_history,
)
from prefect_builders.incremental.fingerprint.computed_names import EXPRESSION_METHODS
from prefect_builders.incremental.fingerprint.declarations import untracked_by
from prefect_builders.incremental.fingerprint.entries import EntryRecorder, FingerprintEntry
from prefect_builders.incremental.fingerprint.origins import Distribution, location_of, title_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.process_state import COMPUTED_IMPORTS
from prefect_builders.incremental.fingerprint.settings import OPERATIONAL, is_builder_class
from prefect_builders.incremental.fingerprint.syntax import Dotted, Syntax
from prefect_builders.incremental.lookups.lookup import lookups_of


def walk_of(
    builder: object,
    settings: Mapping[str, Any] | None = None,
    *,
    untracked: frozenset[str] | None = None,
    max_objects: int | None = None,
) -> Walk:
    """Find all that counts in a builder.

    Parameters
    ----------
    settings : mapping, optional
        The settings of the builder's template, which count before anything else.
    untracked : frozenset of str, optional
        The names to leave out. By default they are those that the builder declares.
    max_objects : int, optional
        The most objects to read of one value, for a walk that makes no fingerprint.
    """
    if untracked is None:
        untracked = untracked_by(builder)
    walk = Walk(builder, untracked, {}, max_objects)
    walk.visit_all(settings or {})
    # Which fields of a settings object count is known only once all the code has been seen.
    if left_out := process_state.settings_fields_to_leave_out(walk):
        walk = Walk(builder, untracked, left_out, max_objects)
        walk.visit_all(settings or {})
    process_state.count_process_state(walk)
    return walk


class Walk(EntryRecorder):
    """Visits each function, class, module and builder once, in an order that only code decides.

    Use `walk_of` to make one.

    Attributes
    ----------
    unloadable : set of str
        The user's modules that the code imports, but that this process cannot import.
    modules : set of str
        The user's modules that the code reaches by name, as in `config.RATE`.
    """

    def __init__(
        self,
        builder: object,
        untracked: frozenset[str],
        left_out: Mapping[type, Set[str]],
        max_objects: int | None,
    ) -> None:
        super().__init__(builder, untracked, left_out, max_objects)
        self.unloadable: set[str] = set()
        self.modules: set[str] = set()
        self._template_settings: set[str] = set()
        self._method_names: dict[int, str] = {}
        """The name of each builder's method, by the `id` of its function."""
        self._expression_scopes: list[dict[str, Any]] = []
        """The globals of the functions that may evaluate a pandas expression."""

    @property
    def computes_import(self) -> bool:
        """Whether the code imports a module whose name it computes, and has not declared that."""
        return self.usage.computes_import and COMPUTED_IMPORTS not in self.untracked

    def visit_all(self, settings: Mapping[str, Any]) -> None:
        """Count the template's settings, the builder, and all the code and values they lead to."""
        self._template_settings = set(settings)
        for name, value in sorted(settings.items()):
            self.count(f"setting {name}", Slot(None, name, value), name, is_code=False)
        self.number(self.builder)
        self._visit_everything_found()
        queries = [lookup.query for lookup in lookups_of(self.builder).values()]
        if any(queries) and self.usage.reads_setting("lookups"):
            self.count("queries of the look-ups", Slot(None, "", queries), is_code=False)
        if "__name__" in self.usage.own_reads:
            self.entries.append(FingerprintEntry("class name", hashed(type(self.builder).__name__)))

    # Visiting code

    def _visit_everything_found(self) -> None:
        """Visit each node in turn, until no visit finds a new one."""
        visited = 0
        # Code makes attributes count by reading them, and those attributes may hold more code.
        while visited < len(self.nodes):
            while visited < len(self.nodes):
                self._visit(self.nodes[visited])
                visited += 1
            self._count_what_code_implies()

    def _count_what_code_implies(self) -> None:
        """Count the things that depend on all the code seen so far, and not on one function."""
        self._count_attributes_of_builders()
        self._count_subclasses()
        self._count_names_in_expressions()
        if not self.has_version:
            documentation_use.count_documentation(self)

    def _visit(self, node: object) -> None:
        if isinstance(node, FunctionType):
            self._visit_function(node)
        elif isinstance(node, type):
            self._visit_class(node)
        elif isinstance(node, ModuleType):
            self.modules.add(node.__name__)
            self._count_whole_module(vars(node))
        elif self.origins.is_users_class(type(node)):  # Any other node is a builder.
            self.entries.append(FingerprintEntry("", "builder", (self.number(type(node)),)))
        else:
            self.entries.append(FingerprintEntry("class", hashed(type(node).__name__)))

    def _visit_class(self, kind: type) -> None:
        self.names.update(vars(kind).get("__pydantic_fields__", ()))
        if self.is_part_of_a_builder(kind):
            self._visit_builder_class(kind)
            return
        title = f"{location_of(kind).label}.{kind.__qualname__}"
        self.count(f"class {title}", Slot(None, "", classes.declaration(kind, self.untracked)))
        for name, member in classes.members(kind):
            key = unmangled(kind, name)
            self.count(f"attribute {title}.{key}", Slot(kind, name, member), key)

    def _visit_builder_class(self, kind: type) -> None:
        """Count a builder class's bases, its methods, and its attributes but `OPERATIONAL` ones."""
        self.count("class", Slot(None, "", [kind.__bases__, type(kind)]))
        if any(self._is_librarys_mixin(base) for base in kind.__bases__):
            self.usage.handed_on = True  # The mixin may read any attribute.
        methods = list(source_code.methods(kind))
        for name, member in classes.members(kind):
            is_method = hasattr(type(member), "__get__")
            if is_method and not isinstance(member, staticmethod):
                for method_name, function in methods:
                    if method_name == name:
                        self._method_names.setdefault(id(function), name)
            if is_method or name not in OPERATIONAL:
                key = unmangled(kind, name)
                self.count(f"attribute {key}", Slot(kind, name, member), key, is_code=is_method)

    def _is_librarys_mixin(self, base: type) -> bool:
        """Say whether a base class comes from a library, and is not itself a builder class."""
        if self.origins.is_users_class(base):
            return False
        return not (location_of(base).is_standard or is_builder_class(base))

    def _visit_function(self, function: FunctionType) -> None:
        """Count a function's code, its defaults, its attributes and the variables that it uses."""
        method = self._method_names.get(id(function))
        is_constructor = method == "__init__"
        left_out = OPERATIONAL | self.untracked if is_constructor else frozenset()
        syntax = definitions.of_function(function, left_out)
        self.usage.add(syntax, method)
        if syntax.words & EXPRESSION_METHODS:
            self._expression_scopes.append(function.__globals__)
        title = title_of(function)
        label = f"method {method}" if method else f"function {title}"
        self.entries.append(FingerprintEntry(label, syntax.digest))
        for name, value in source_code.defaults(function).items():
            if name not in left_out:
                label = f"default {method or title}({name})"
                self.count(label, Slot(None, name, value), name, sets_up=is_constructor)
        for name, value in sorted(vars(function).items()):
            if not name.startswith("__"):
                self.count(f"attribute {title}.{name}", Slot(function, name, value), name)
        self._count_names_used(syntax, function.__globals__, function, is_constructor)

    # Counting variables. `function` is the one that uses the variable, if a function does.

    def _count_names_used(
        self,
        syntax: Syntax,
        scope: dict[str, Any],
        function: FunctionType | None = None,
        sets_up: bool = False,
    ) -> None:
        """Count what some code takes from its module, from its closure and from its imports."""
        cells = source_code.cells_of(function) if function else {}
        for name, *path in syntax.uses:
            if syntax.is_outer(name):
                slot = Slot(cells.get(name, scope), name, MISSING).now()
                self._count_dotted_name(slot, tuple(path), "", function, sets_up)
        if syntax.computed.any_global or ("globals",) in syntax.uses:
            self._count_whole_module(scope)
        for slot in imports.imported(syntax, scope, self.origins):
            self._note_module_of(slot)
            self._count_variable(slot, "", None, sets_up)

    def _count_whole_module(self, scope: dict[str, Any]) -> None:
        """Count every variable of a module, because the code does not say which ones it takes."""
        for name in sorted(scope):
            if name.isidentifier() and (name == "__getattr__" or not name.startswith("__")):
                self._count_variable(Slot(scope, name, scope[name]), name)

    def _count_dotted_name(
        self,
        slot: Slot,
        path: Dotted,
        key: str,
        function: FunctionType | None = None,
        sets_up: bool = False,
    ) -> None:
        """Count the variable in which `slot.a.b` ends, following the path through modules."""
        self.names.add(slot.name)
        if slot.name in self.untracked:
            return
        end = imports.followed(slot, path, self.origins)
        if end is not slot:
            self._note_module_of(end)
        self._count_variable(end, key, function, sets_up)

    def _note_module_of(self, slot: Slot) -> None:
        if isinstance(slot.holder, dict):
            self.modules.add(location_of(slot.holder).name)

    def _count_variable(
        self, slot: Slot, key: str, function: FunctionType | None = None, sets_up: bool = False
    ) -> None:
        """Count one variable, or note the library that the variable stands for."""
        if isinstance(slot.value, Distribution):
            self.libraries.add(slot.value)
            return
        if isinstance(slot.value, imports.Unloadable):
            self.unloadable.add(slot.value.name)
            slot = slot._replace(value=slot.value.digest)
        scope = slot.holder if isinstance(slot.holder, dict) else {}
        label = f"variable {slot.name}"
        if scope:
            label = f"variable {location_of(scope).label}.{slot.name}"
        is_first_use = slot.key not in self.counted
        snapshot = self.count(label, slot, key, sets_up=sets_up)
        if is_first_use and not snapshot.complete:
            # The value holds a client or the like, so the statements that made it count too.
            syntax = definitions.statements_making(slot.name, _body_around(scope, function), scope)
            code = function.__code__ if function else None
            loaded_as = (location_of(scope), slot.name, id(slot.value), code)
            self.entries.append(FingerprintEntry(label, with_history(loaded_as, syntax.digest)))
            self._count_names_used(syntax, scope)

    # Counting what the visited code reaches in other ways than through a variable

    def _count_attributes_of_builders(self) -> None:
        builders = [node for node in self.nodes if is_builder_class(type(node))]
        for builder in builders:
            self.names |= vars(builder).keys()
            for role, slot in counted_attributes(builder, self.usage):
                if not self.is_first_visit(builder, slot.name):
                    continue
                name = unmangled(type(builder), slot.name)
                if builder is self.builder and name in self._template_settings:
                    continue  # It has counted as a setting already.
                is_read = name in self.usage.own_reads or name in OPERATIONAL
                self.count(f"{role} {name}", slot, name, is_code=False, sets_up=not is_read)

    def _count_subclasses(self) -> None:
        if "__subclasses__" in self.usage.words:
            for slot in indirect.subclasses_of(list(self.nodes)):
                if self.is_first_visit(slot.holder, slot.name):
                    self.count(f"subclasses of {slot.holder.__name__}", slot)

    def _count_names_in_expressions(self) -> None:
        """Count the variables that a pandas expression such as `"x > @LIMIT"` may use."""
        if not self._expression_scopes:
            return
        texts = self.usage.words | self.usage.run_words | self.texts_in_values()
        for name, *path in indirect.names_after_at(texts):
            for scope in self._expression_scopes:
                if name in scope and self.is_first_visit(scope, ".".join([name, *path])):
                    self._count_dotted_name(Slot(scope, name, scope[name]), tuple(path), name)


def _body_around(scope: dict[str, Any], function: FunctionType | None) -> list[ast.stmt]:
    """Return the statements among which a variable is made. A closure's has an empty `scope`."""
    if not scope:
        return definitions.enclosing(function) if function else []
    if function and function.__globals__ is scope:
        return source_code.module_of(function).body
    return source_code.module_in(scope.get("__file__") or "").body
