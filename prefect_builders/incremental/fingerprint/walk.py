"""Everything that a builder can reach: its values, the code in them, and that code's values.

The order of the entries is part of the digest, so the order of the steps here must not change.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint import (
    classes,
    definitions,
    documentation,
    imports,
    indirect,
    settings_models,
    settings_use,
    source_code,
)
from prefect_builders.incremental.fingerprint.attributes import counted_attributes, unmangled
from prefect_builders.incremental.fingerprint.changes import (
    FINALIZE,
    MISSING,
    Slot,
    SlotKey,
    authors_of,
    with_history,
)
from prefect_builders.incremental.fingerprint.computed_names import EXPRESSION_METHODS
from prefect_builders.incremental.fingerprint.declarations import untracked_by
from prefect_builders.incremental.fingerprint.entries import EntryRecorder, FingerprintEntry
from prefect_builders.incremental.fingerprint.environment import variables_named
from prefect_builders.incremental.fingerprint.origins import Distribution, location_of, title_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import OPERATIONAL, is_builder_class
from prefect_builders.incremental.fingerprint.syntax import Dotted, Syntax
from prefect_builders.incremental.lookups.lookup import lookups_of

_DATA_TYPES = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
COMPUTED_IMPORTS = "import_module"
"""In `untracked`, it says that the modules which the code imports by name decide no result."""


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
    if left_out := walk.settings_fields_to_leave_out():
        walk = Walk(builder, untracked, left_out, max_objects)
        walk.visit_all(settings or {})
    walk.count_process_state()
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
    handed_over : set
        The keys in `counted` of the values that count as another builder's run left them.
    documented : set of int
        The ids of the functions, classes and modules whose documentation counts.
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
        self.handed_over: set[SlotKey] = set()
        self.documented: set[int] = set()
        self._template_settings: set[str] = set()
        self._method_names: dict[int, str] = {}
        """The name of each builder's method, by the `id` of its function."""
        self._seen: set[SlotKey] = set()
        self._expression_scopes: list[dict[str, Any]] = []
        """The globals of the functions that may evaluate a pandas expression."""

    @property
    def computes_import(self) -> bool:
        """Whether the code imports a module whose name it computes, and has not declared that."""
        return self._usage.computes_import and COMPUTED_IMPORTS not in self.untracked

    def visit_all(self, settings: Mapping[str, Any]) -> None:
        """Count the template's settings, the builder, and all the code and values they lead to."""
        self._template_settings = set(settings)
        for name, value in sorted(settings.items()):
            self._count(f"setting {name}", Slot(None, name, value), name, is_code=False)
        self._number(self.builder)
        self._visit_everything_found()
        queries = [lookup.query for lookup in lookups_of(self.builder).values()]
        if any(queries) and self._usage.reads_setting("lookups"):
            self._count("queries of the look-ups", Slot(None, "", queries), is_code=False)
        if "__name__" in self._usage.own_reads:
            self.entries.append(FingerprintEntry("class name", hashed(type(self.builder).__name__)))

    def settings_fields_to_leave_out(self) -> dict[type, set[str]]:
        """Return the fields of each settings class that are untracked, or that nothing reads."""
        values = list(self.counted.values())
        left_out = {}
        for model in self._settings_models():
            fields = {
                name
                for name in model.model_fields
                if settings_models.variable_for(model, name) in self.untracked
            }
            if not self.has_version:  # With a version, an edit of the code must change nothing.
                words = self._usage.words
                fields |= settings_use.unread_fields(model, self.functions, values, words)
            if fields:
                left_out[model] = fields
        return left_out

    def count_process_state(self) -> None:
        """Count what the process supplies to the visited code, and complete `names`."""
        self._count("decimal context", indirect.decimal_context(), "decimal")
        self._count_handed_over()
        self._count_environment()
        # `untracked` may name an attribute that has no value yet, as one that `connect` will set.
        # It may not name a key of a dict that counts, as that would leave nothing out.
        self.names |= (self._usage.attributes | self._usage.altered) - self._texts_in_values()
        self.names |= self.origins.packages | {COMPUTED_IMPORTS}

    # Visiting code

    def _visit_everything_found(self) -> None:
        visited = 0
        # Code makes attributes count by reading them, and those attributes may hold more code.
        while visited < len(self.nodes):
            while visited < len(self.nodes):
                self._visit(self.nodes[visited])
                visited += 1
            self._count_what_code_implies()

    def _count_what_code_implies(self) -> None:
        self._count_attributes_of_builders()
        self._count_subclasses()
        self._count_names_in_expressions()
        if not self.has_version:
            self._count_documentation()

    def _visit(self, node: object) -> None:
        if isinstance(node, FunctionType):
            self._visit_function(node)
        elif isinstance(node, type):
            self._visit_class(node)
        elif isinstance(node, ModuleType):
            self.modules.add(node.__name__)
            self._count_whole_module(vars(node))
        elif self.origins.is_users_class(type(node)):  # Any other node is a builder.
            self.entries.append(FingerprintEntry("", "builder", (self._number(type(node)),)))
        else:
            self.entries.append(FingerprintEntry("class", hashed(type(node).__name__)))

    def _visit_class(self, kind: type) -> None:
        self.names.update(vars(kind).get("__pydantic_fields__", ()))
        if self._is_part_of_a_builder(kind):
            self._visit_builder_class(kind)
            return
        title = f"{location_of(kind).label}.{kind.__qualname__}"
        self._count(f"class {title}", Slot(None, "", classes.declaration(kind, self.untracked)))
        for name, member in classes.members(kind):
            key = unmangled(kind, name)
            self._count(f"attribute {title}.{key}", Slot(kind, name, member), key)

    def _visit_builder_class(self, kind: type) -> None:
        self._count("class", Slot(None, "", [kind.__bases__, type(kind)]))
        if any(self._is_librarys_mixin(base) for base in kind.__bases__):
            self._usage.handed_on = True  # The mixin may read any attribute.
        methods = list(source_code.methods(kind))
        for name, member in classes.members(kind):
            is_method = hasattr(type(member), "__get__")
            if is_method and not isinstance(member, staticmethod):
                for method_name, function in methods:
                    if method_name == name:
                        self._method_names.setdefault(id(function), name)
            if is_method or name not in OPERATIONAL:
                key = unmangled(kind, name)
                self._count(f"attribute {key}", Slot(kind, name, member), key, is_code=is_method)

    def _is_part_of_a_builder(self, kind: type) -> bool:
        return is_builder_class(kind) or kind in type(self.builder).__mro__

    def _is_librarys_mixin(self, base: type) -> bool:
        if self.origins.is_users_class(base):
            return False
        return not (location_of(base).is_standard or is_builder_class(base))

    def _visit_function(self, function: FunctionType) -> None:
        method = self._method_names.get(id(function))
        is_constructor = method == "__init__"
        left_out = OPERATIONAL | self.untracked if is_constructor else frozenset()
        syntax = definitions.of_function(function, left_out)
        self._usage.add(syntax, method)
        if syntax.words & EXPRESSION_METHODS:
            self._expression_scopes.append(function.__globals__)
        title = title_of(function)
        label = f"method {method}" if method else f"function {title}"
        self.entries.append(FingerprintEntry(label, syntax.digest))
        for name, value in source_code.defaults(function).items():
            if name not in left_out:
                label = f"default {method or title}({name})"
                self._count(label, Slot(None, name, value), name, sets_up=is_constructor)
        for name, value in sorted(vars(function).items()):
            if not name.startswith("__"):
                self._count(f"attribute {title}.{name}", Slot(function, name, value), name)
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
        snapshot = self._count(label, slot, key, sets_up=sets_up)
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
            for role, slot in counted_attributes(builder, self._usage):
                if not self._is_first_visit(builder, slot.name):
                    continue
                name = unmangled(type(builder), slot.name)
                if builder is self.builder and name in self._template_settings:
                    continue  # It has counted as a setting already.
                is_read = name in self._usage.own_reads or name in OPERATIONAL
                self._count(f"{role} {name}", slot, name, is_code=False, sets_up=not is_read)

    def _count_subclasses(self) -> None:
        if "__subclasses__" in self._usage.words:
            for slot in indirect.subclasses_of(list(self.nodes)):
                if self._is_first_visit(slot.holder, slot.name):
                    self._count(f"subclasses of {slot.holder.__name__}", slot)

    def _count_names_in_expressions(self) -> None:
        """Count the variables that a pandas expression such as `"x > @LIMIT"` may use."""
        if not self._expression_scopes:
            return
        texts = self._usage.words | self._usage.run_words | self._texts_in_values()
        for name, *path in indirect.names_after_at(texts):
            for scope in self._expression_scopes:
                if name in scope and self._is_first_visit(scope, ".".join([name, *path])):
                    self._count_dotted_name(Slot(scope, name, scope[name]), tuple(path), name)

    def _count_documentation(self) -> None:
        """Count the docstrings and annotations that the code, or a library, may look at."""
        introspects = self._uses_introspection()
        passed_on = self._code_passed_on()
        for node in list(self.nodes):
            if isinstance(node, FunctionType):
                counts = introspects or id(node) in passed_on
            elif isinstance(node, type):
                counts = introspects or not self._is_part_of_a_builder(node)
            else:
                counts = introspects and isinstance(node, ModuleType)
            if counts and id(node) not in self.documented:
                self.documented.add(id(node))
                self._count_documentation_of(node, documentation.documentation_of(node))
            if isinstance(node, FunctionType) and self._is_first_visit(node, "<locals>"):
                self._count_documentation_of(node, documentation.inner_documentation(node))

    def _uses_introspection(self) -> bool:
        if (self._usage.words | self._usage.imported) & documentation.INTROSPECTION:
            return True
        return any(documentation.is_introspection(slot.value) for slot in self.slots)

    def _code_passed_on(self) -> set[int]:
        """Return the ids of the code with which something else is done than to call it."""
        ids: set[int] = set()
        for value in self.counted.values():
            is_function = source_code.function_behind(value.slot.value) is not None
            if value.slot.name in self._usage.passed or not is_function:
                ids.update(id(node) for node in value.original.code)
        # The builder's own function is passed to us, and we only call it.
        for function in self._top_functions:
            if getattr(function, "__name__", "") not in self._usage.passed:
                ids.discard(id(function))
        return ids

    def _count_documentation_of(self, node: object, texts: object) -> None:
        if texts:
            key = str(self._number(node))  # so that two functions cannot swap their docstrings
            self._count(f"documentation of {title_of(node)}", Slot(None, "", texts), key)

    def _count_handed_over(self) -> None:
        """Count what another builder's run left in a variable that this builder only reads."""
        for value in self.counted.values():
            if not value.was_changed_by_a_run:
                continue
            slot = value.slot
            authors = authors_of(slot, value.present)
            is_own_cache = slot.name in self._usage.altered or self.name in authors
            is_result = isinstance(slot.value, _DATA_TYPES) or FINALIZE in authors
            if is_result and not is_own_cache:
                self.handed_over.add(slot.key)
                label = f"what a run left in {slot.name}"
                self.entries.append(FingerprintEntry(label, value.present.digest))

    def _count_environment(self) -> None:
        models = self._settings_models()
        texts = self._texts_in_values()
        for model in models:
            texts -= settings_models.own_texts(model)
        for slot in variables_named(self._usage, self.slots, texts):
            self._count(f"environment variable {slot.name}", slot, slot.name)
        for model in models:
            for variable, slot in settings_models.fields_of(model):
                self.names |= {variable, slot.name}
                if slot.name not in self.left_out.get(model, ()):
                    self._count_settings_field(f"environment variable {variable}", slot)

    def _count_settings_field(self, label: str, slot: Slot) -> None:
        digest = self._count(label, slot, slot.name).digest
        # A cached instance may still have the value that this process began with.
        with_earlier_value = with_history((slot.holder, slot.name), digest)
        if with_earlier_value != digest:
            self.entries.append(FingerprintEntry(label, with_earlier_value))

    def _settings_models(self) -> list[Any]:
        return [node for node in self.nodes if settings_models.is_settings_model(node)]

    def _texts_in_values(self) -> set[str]:
        return {text for value in self.counted.values() for text in value.original.texts}

    def _is_first_visit(self, holder: object, name: str) -> bool:
        """Return True the first time that this is asked of a name in a holder."""
        key = (id(holder), name)
        is_first = key not in self._seen
        self._seen.add(key)
        return is_first


def _body_around(scope: dict[str, Any], function: FunctionType | None) -> list[ast.stmt]:
    """Return the statements among which a variable is made. A closure's has an empty `scope`."""
    if not scope:
        return definitions.enclosing(function) if function else []
    if function and function.__globals__ is scope:
        return source_code.module_of(function).body
    return source_code.module_in(scope.get("__file__") or "").body
