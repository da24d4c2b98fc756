"""Everything that a builder can reach: its values, the code in them, and that code's values."""

from __future__ import annotations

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
from prefect_builders.incremental.fingerprint.attributes import counted, unmangled
from prefect_builders.incremental.fingerprint.changes import (
    FINALIZE,
    MISSING,
    Slot,
    authors_of,
    with_history,
)
from prefect_builders.incremental.fingerprint.computed_names import EXPRESSION_METHODS
from prefect_builders.incremental.fingerprint.environment import variables_named
from prefect_builders.incremental.fingerprint.origins import Distribution, place_of, title_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import (
    OPERATIONAL,
    is_builder_class,
)
from prefect_builders.incremental.fingerprint.steps import Step, StepRecorder
from prefect_builders.incremental.fingerprint.syntax import Dotted, Syntax
from prefect_builders.incremental.lookups.lookup import lookups_of

_DATA = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
COMPUTED_IMPORTS = "import_module"
"""In `untracked`, it says that the modules which the code imports by name decide no result."""


class Walk(StepRecorder):
    """Visits each function, class, module and builder once, in an order that only code decides."""

    def __init__(
        self,
        builder: Any,
        settings: Mapping[str, Any],
        untracked: frozenset[str],
    ) -> None:
        self._walk(builder, settings, untracked, {})
        # Which fields of a settings object count is known only once all the code has been seen.
        if left_out := self._settings_left_out():
            self._walk(builder, settings, untracked, left_out)
        self._add("decimal context", indirect.decimal_context(), "decimal")
        self._count_handed_over()
        self._count_environment()
        self.names |= self._names_without_a_value() | self.origins.packages | {COMPUTED_IMPORTS}
        self.computes_import = self._use.computes_import and COMPUTED_IMPORTS not in untracked

    def _walk(
        self,
        builder: Any,
        settings: Mapping[str, Any],
        untracked: frozenset[str],
        left_out: Mapping[type, Set[str]],
    ) -> None:
        super().__init__(builder, untracked)
        self.left_out = left_out
        self.unloadable: set[str] = set()
        """The user's modules that the code imports, but that this process cannot import."""
        self.modules: set[str] = set()
        """The user's modules that the code reaches as such, as in `config.RATE`."""
        self.handed_over: set[tuple[int, str]] = set()
        """The keys in `readings` of the values that count as another builder's run left them."""
        self.documented: set[int] = set()
        """The ids of the functions, classes and modules whose documentation counts."""
        self._methods: dict[int, str] = {}
        self._taken: set[tuple[int, str]] = set()
        self._querying: list[dict[str, Any]] = []
        """The globals of the functions that may evaluate a pandas expression."""
        for name, value in sorted(settings.items()):
            self._add(f"setting {name}", Slot(None, name, value), name, is_code=False)
        self._given = set(settings)
        self._number(builder)
        self._visit_all()

    def _settings_left_out(self) -> dict[type, set[str]]:
        """Return the fields of each settings class that are untracked, or that nothing reads."""
        functions = [node for node in self.nodes if isinstance(node, FunctionType)]
        readings = [(slot, before) for slot, _, before in self.readings.values()]
        left_out = {}
        for model in filter(settings_models.is_settings_model, self.nodes):
            fields = {
                name
                for name in model.model_fields
                if settings_models.variable_for(model, name) in self._untracked
            }
            if not self.has_version:  # with one, an edit of the code must change nothing
                fields |= settings_use.unread_fields(model, functions, readings, self._use.words)
            if fields:
                left_out[model] = fields
        return left_out

    def _names_without_a_value(self) -> set[str]:
        """Return what else `untracked` may name, such as an attribute that `connect` will set.

        A key of a dict that counts is not among them, as naming it would leave nothing out.
        """
        return (self._use.attributes | self._use.altered) - self._held_texts()

    def _visit_all(self) -> None:
        """Code may read attributes, and those may hold more code."""
        visited = 0
        while visited < len(self.nodes):
            while visited < len(self.nodes):
                self._visit(self.nodes[visited])
                visited += 1
            for builder in [node for node in self.nodes if is_builder_class(type(node))]:
                self.names |= vars(builder).keys()
                for word, slot in counted(builder, self._use):
                    if self._is_new(builder, slot.name):
                        self._attribute(word, slot)
            self._count_indirect()
            if not self.has_version:
                self._count_documentation()
        queries = [lookup.query for lookup in lookups_of(self.builder).values()]
        if any(queries) and self._use.reads_setting("lookups"):
            self._add("queries of the look-ups", Slot(None, "", queries), is_code=False)
        if "__name__" in self._use.own_reads:
            self.steps.append(Step("class name", hashed(type(self.builder).__name__)))

    def _is_new(self, holder: Any, name: str) -> bool:
        known = (id(holder), name) in self._taken
        self._taken.add((id(holder), name))
        return not known

    def _held_texts(self) -> set[str]:
        return {text for _, _, before in self.readings.values() for text in before.texts}

    def _count_indirect(self) -> None:
        if "__subclasses__" in self._use.words:
            for slot in indirect.subclasses_of(list(self.nodes)):
                if self._is_new(slot.holder, slot.name):
                    self._add(f"subclasses of {slot.holder.__name__}", slot)
        texts = self._use.words | self._use.run_words | self._held_texts() if self._querying else ()
        for name, *path in indirect.names_after_at(texts):
            for scope in self._querying:
                if name in scope and self._is_new(scope, ".".join([name, *path])):
                    self._outer(Slot(scope, name, scope[name]), tuple(path), name)

    def _count_documentation(self) -> None:
        """Count the docstrings and annotations that the code, or a library, may look at."""
        readings = [(slot, before) for slot, _, before in self.readings.values()]
        names = self._use.words | self._use.imported
        looks = bool(names & documentation.INTROSPECTION) or any(
            documentation.is_introspection(slot.value) for slot, _ in readings
        )
        handed = {
            id(node)
            for slot, reading in readings
            if slot.name in self._use.passed or not _is_function_or_method(slot.value)
            for node in reading.code
        }
        # The builder's own function is handed to us, and we only call it.
        handed -= {
            id(top) for top in self._tops if getattr(top, "__name__", "") not in self._use.passed
        }
        for node in list(self.nodes):
            if isinstance(node, FunctionType):
                counts = looks or id(node) in handed
            elif isinstance(node, type):
                counts = looks or not (is_builder_class(node) or node in type(self.builder).__mro__)
            else:
                counts = looks and isinstance(node, ModuleType)
            if counts and id(node) not in self.documented:
                self.documented.add(id(node))
                self._document(node, documentation.documentation_of(node))
            if isinstance(node, FunctionType) and self._is_new(node, "<locals>"):
                self._document(node, documentation.inner_documentation(node))

    def _document(self, node: Any, described: Any) -> None:
        if described:
            key = str(self._number(node))  # so that two functions cannot swap their docstrings
            self._add(f"documentation of {title_of(node)}", Slot(None, "", described), key)

    def _count_handed_over(self) -> None:
        """What another builder's run left in a variable is an input to code that only reads it."""
        for slot, present, before in self.readings.values():
            if present.digest != before.digest:
                authors = authors_of(slot, present)
                own = slot.name in self._use.altered or self.name in authors
                if not own and (isinstance(slot.value, _DATA) or FINALIZE in authors):
                    self.handed_over.add((id(slot.holder), slot.name))
                    self.steps.append(Step(f"what a run left in {slot.name}", present.digest))

    def _count_environment(self) -> None:
        slots = [slot for slot, _, _ in self.readings.values()]
        models = list(filter(settings_models.is_settings_model, self.nodes))
        held = self._held_texts().difference(*map(settings_models.own_texts, models))
        for slot in variables_named(self._use, slots, held):
            self._add(f"environment variable {slot.name}", slot, slot.name)
        for variable, slot in (pair for each in models for pair in settings_models.fields_of(each)):
            self.names |= {variable, slot.name}
            if slot.name not in self.left_out.get(slot.holder, ()):
                label = f"environment variable {variable}"
                digest = self._add(label, slot, slot.name).digest
                # A cached instance may still have the value that this process began with.
                if (both := with_history((slot.holder, slot.name), digest)) != digest:
                    self.steps.append(Step(label, both))

    def _attribute(self, word: str, slot: Slot) -> None:
        name = unmangled(type(slot.holder), slot.name)
        if slot.holder is not self.builder or name not in self._given:
            read = name in self._use.own_reads or name in OPERATIONAL
            self._add(f"{word} {name}", slot, name, is_code=False, sets_up=not read)

    def _visit(self, node: Any) -> None:
        if isinstance(node, FunctionType):
            self._function(node)
        elif isinstance(node, type):
            self._class(node)
        elif isinstance(node, ModuleType):
            self.modules.add(node.__name__)
            self._module(vars(node))
        elif self.origins.is_users_class(type(node)):
            self.steps.append(Step("", "builder", (self._number(type(node)),)))
        else:
            self.steps.append(Step("class", hashed(type(node).__name__)))

    def _class(self, kind: type) -> None:
        builds = is_builder_class(kind) or kind in type(self.builder).__mro__
        title = "" if builds else f"{place_of(kind).label}.{kind.__qualname__}"
        made_of = (
            [kind.__bases__, type(kind)] if builds else classes.declaration(kind, self._untracked)
        )
        self.names.update(vars(kind).get("__pydantic_fields__", ()))
        self._add(f"class {title}".strip(), Slot(None, "", made_of))
        if builds:  # a library's mixin may read any attribute
            foreign = [base for base in kind.__bases__ if not self.origins.is_users_class(base)]
            self._use.handed_on |= any(
                not (place_of(base).is_standard or is_builder_class(base)) for base in foreign
            )
        methods = list(source_code.methods(kind)) if builds else []
        for name, member in classes.members(kind):
            is_method = hasattr(type(member), "__get__")
            if builds and is_method and not isinstance(member, staticmethod):
                for _, function in filter(lambda method: method[0] == name, methods):
                    self._methods.setdefault(id(function), name)
            if is_method or not (builds and name in OPERATIONAL):
                key = unmangled(kind, name)
                label = f"attribute {title}.{key}" if title else f"attribute {key}"
                self._add(label, Slot(kind, name, member), key, is_code=is_method or not builds)

    def _module(self, scope: dict[str, Any]) -> None:
        """All of it, because the code does not say what it takes."""
        for name in sorted(scope):
            if name.isidentifier() and (name == "__getattr__" or not name.startswith("__")):
                self._variable(Slot(scope, name, scope[name]), name)

    def _function(self, function: FunctionType) -> None:
        method, scope = self._methods.get(id(function)), function.__globals__
        sets_up = method == "__init__"
        left_out = OPERATIONAL | self._untracked if sets_up else frozenset()
        code = definitions.of_function(function, left_out)
        self._use.add(code, method)
        if code.words & EXPRESSION_METHODS:
            self._querying.append(scope)
        title = title_of(function)
        self.steps.append(Step(f"method {method}" if method else f"function {title}", code.digest))
        for name, value in source_code.defaults(function).items():
            if name not in left_out:
                label = f"default {method or title}({name})"
                self._add(label, Slot(None, name, value), name, sets_up=sets_up)
        for name, value in sorted(vars(function).items()):
            if not name.startswith("__"):
                self._add(f"attribute {title}.{name}", Slot(function, name, value), name)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._uses(code, scope, cells, function, sets_up)

    def _uses(
        self,
        code: Syntax,
        scope: dict[str, Any],
        cells: Mapping[str, Any],
        function: FunctionType | None = None,
        sets_up: bool = False,
    ) -> None:
        for name, *path in code.uses:
            if code.is_outer(name):
                slot = Slot(cells.get(name, scope), name, MISSING).now()
                self._outer(slot, tuple(path), "", function, sets_up)
        if code.computed.any_global or ("globals",) in code.uses:
            self._module(scope)
        for slot in imports.imported(code, scope, self.origins):
            self._note_module(slot)
            self._variable(slot, "", None, sets_up)

    def _outer(
        self,
        slot: Slot,
        path: Dotted,
        key: str,
        function: FunctionType | None = None,
        sets_up: bool = False,
    ) -> None:
        self.names.add(slot.name)
        if slot.name not in self._untracked:
            if (found := imports.followed(slot, path, self.origins)) is not slot:
                self._note_module(found)
            self._variable(found, key, function, sets_up)

    def _note_module(self, slot: Slot) -> None:
        if isinstance(slot.holder, dict):
            self.modules.add(place_of(slot.holder).name)

    def _variable(
        self, slot: Slot, key: str, function: FunctionType | None = None, sets_up: bool = False
    ) -> None:
        if isinstance(slot.value, Distribution):
            self.libraries.add(slot.value)
            return
        if isinstance(slot.value, imports.Unloadable):
            self.unloadable.add(slot.value.name)
            slot = slot._replace(value=slot.value.digest)
        scope = slot.holder if isinstance(slot.holder, dict) else None
        first = (id(slot.holder), slot.name) not in self.readings
        label = (
            f"variable {place_of(scope).label}.{slot.name}" if scope else f"variable {slot.name}"
        )
        if self._add(label, slot, key, sets_up=sets_up).complete or not first:
            return
        if scope:
            own = function if function and function.__globals__ is scope else None
            file = scope.get("__file__") or ""
            body = (source_code.module_of(own) if own else source_code.module_in(file)).body
        else:
            body = definitions.enclosing(function) if function else []
        code = definitions.statements_making(slot.name, body, scope or {})
        loaded = (place_of(scope or {}), slot.name, id(slot.value), function and function.__code__)
        self.steps.append(Step(label, with_history(loaded, code.digest)))
        self._uses(code, scope or {}, {})


def _is_function_or_method(value: Any) -> bool:
    return source_code.function_behind(value) is not None
