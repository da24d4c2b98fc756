"""Everything that a builder can reach: its values, the code in them, and that code's values."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint import classes, definitions, imports, source_code
from prefect_builders.incremental.fingerprint.attributes import Use, counted, unmangled
from prefect_builders.incremental.fingerprint.changes import (
    FINALIZE,
    MISSING,
    Slot,
    authors_of,
    discounted,
    with_history,
)
from prefect_builders.incremental.fingerprint.environment import variables_named
from prefect_builders.incremental.fingerprint.origins import Origins, folders_of, place_of
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import (
    OPERATIONAL,
    is_builder_class,
    is_connection,
)
from prefect_builders.incremental.fingerprint.syntax import Syntax
from prefect_builders.incremental.fingerprint.values import ABSENT, Reader, Reading
from prefect_builders.incremental.lookups.lookup import lookups_of
from prefect_builders.stores import is_store

_OWN_FUNCTIONS = ("function", "mappers", "reducer", "combiner")  # what our builders are made of
_DATA = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
COMPUTED_IMPORTS = "import_module"
"""In `untracked`, it says that the modules which the code imports by name decide no result."""


class Step(NamedTuple):
    """One thing that counts."""

    label: str
    """Its name for people, which is not digested. Empty if it only leads on to code."""
    digest: str
    links: tuple[Any, ...] = ()
    """Its name where that matters, and the numbers of the code that it leads to."""
    is_code: bool = True
    """Whether `version` stands in for it."""


class Walk:
    """Visits each function, class, module and builder once, in an order that only code decides."""

    def __init__(
        self,
        builder: Any,
        settings: Mapping[str, Any],
        untracked: frozenset[str],
    ) -> None:
        self.builder, self._untracked = builder, untracked
        self.name = str(getattr(builder, "name", None) or type(builder).__name__)
        self.steps: list[Step] = []
        self.readings: dict[tuple[int, str], tuple[Slot, Reading, Reading]] = {}
        """Each slot with what it holds, and what it held before any run changed it."""
        self.stores: dict[tuple[str, int], Any] = {}
        self.names: set[str] = set()
        """What `untracked` may name."""
        self.nodes: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._use, self._methods = Use(), dict[int, str]()
        self._imported: set[str] = set()
        given = list(_top_functions(builder))
        written = [source_code.function_behind(each) or type(each) for each in given]
        self._tops = [*given, *filter(inspect.isfunction, written)]
        owners = [base for base in type(builder).__mro__ if is_builder_class(base)]
        # A script's class does not know its file once it has been pickled, but its methods do.
        methods = [f for _, f in source_code.methods(owners[0]) if _is_beside(f, owners[0])]
        homes = [place_of(each) for each in (*written, *methods, *owners)]
        self.origins = Origins(homes, untracked)
        self._folders = folders_of(next(filter(self.origins.is_users, homes), homes[0]))
        for name, value in sorted(settings.items()):
            self._add(f"setting {name}", Slot(None, name, value), name, is_code=False)
        self._given = set(settings)
        self._number(builder)
        self._visit_all()
        self._count_handed_over()
        self._count_environment()
        self.names |= self._use.words | self.origins.packages | {COMPUTED_IMPORTS}
        self.computes_import = self._use.computes_import and COMPUTED_IMPORTS not in untracked

    def _visit_all(self) -> None:
        """Code may read attributes, and those may hold more code."""
        visited, taken = 0, set[tuple[int, str]]()
        while visited < len(self.nodes):
            while visited < len(self.nodes):
                self._visit(self.nodes[visited])
                visited += 1
            for builder in [node for node in self.nodes if is_builder_class(type(node))]:
                self.names |= vars(builder).keys()
                for word, slot in counted(builder, self._use):
                    if (key := (id(builder), slot.name)) not in taken:
                        taken.add(key)
                        self._attribute(word, slot)
        queries = [lookup.query for lookup in lookups_of(self.builder).values()]
        if any(queries) and self._use.reads_setting("lookups"):
            self._add("queries of the look-ups", Slot(None, "", queries), is_code=False)
        if "__name__" in self._use.own_reads:
            self.steps.append(Step("class name", hashed(type(self.builder).__name__)))

    def _count_handed_over(self) -> None:
        """What another builder's run left in a variable is an input to code that only reads it."""
        for slot, present, before in self.readings.values():
            if present.digest != before.digest:
                authors = authors_of(slot, present)
                own = slot.name in self._use.altered or self.name in authors
                if not own and (isinstance(slot.value, _DATA) or FINALIZE in authors):
                    self.steps.append(Step(f"what a run left in {slot.name}", present.digest))

    def _count_environment(self) -> None:
        slots = [slot for slot, _, _ in self.readings.values()]
        words = self._use.words | self._imported
        for slot in variables_named(words, slots, self._use.deciding_words):
            self._add(f"environment variable {slot.name}", slot, slot.name)

    def _attribute(self, word: str, slot: Slot) -> None:
        name = unmangled(type(slot.holder), slot.name)
        if slot.holder is not self.builder or name not in self._given:
            read = name in self._use.own_reads or name in OPERATIONAL
            self._add(f"{word} {name}", slot, name, is_code=False, sets_up=not read)

    def _number(self, node: Any) -> int:
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[id(node)]

    def read(self, slot: Slot) -> Reading:
        if slot.value is MISSING:
            return ABSENT
        own = folders_of(place_of(slot.holder)) if isinstance(slot.holder, dict | type) else {}
        reader = Reader(self.origins, own or self._folders, self._untracked)
        reading = reader.read(slot.value)
        self.names |= reader.attributes
        return reading

    def _add(
        self, label: str, slot: Slot, key: str = "", is_code: bool = True, sets_up: bool = False
    ) -> Reading:
        """Count a value. `key` is its name, if code finds it by that and not by a number."""
        names = {slot.name, slot.name.lstrip("_"), label.partition(" ")[2]} - {""}
        self.names |= names
        if names & self._untracked:
            return ABSENT
        place = (id(slot.value if slot.holder is None else slot.holder), slot.name)
        if place not in self.readings:
            present = self.read(slot)
            self.readings[place] = slot, present, discounted(slot, present)
        _, present, reading = self.readings[place]
        own = [*getattr(self.builder, "sources", ()), *getattr(self.builder, "targets", ())]
        for store in present.stores:
            if not (sets_up and any(store is each for each in own)):
                self.stores[slot.name, id(store)] = store
        if key and (reading.digest == ABSENT.digest or is_connection(slot.value)):
            return reading
        self._use.handed_on |= is_code and slot.value is self.builder
        leads_on = isinstance(slot.value, ModuleType) or is_store(slot.value)
        leads_on |= is_code and bool(reading.code) and isinstance(slot.value, FunctionType | type)
        digest = hashed([reading.digest, list(map(self._name, reading.code))])
        digest = digest if reading.code else reading.digest
        links = (key, *map(self._number, reading.code))
        self.steps.append(Step("" if leads_on else label, digest, links, is_code))
        return reading

    def _name(self, node: Any) -> str:
        """A name can get into results, as in `{f.__name__: f(x)}`. The builder's own is free."""
        free = is_builder_class(node) or any(node is top for top in self._tops)
        return node.__name__ if isinstance(node, FunctionType | type) and not free else ""

    def _visit(self, node: Any) -> None:
        if isinstance(node, FunctionType):
            self._function(node)
        elif isinstance(node, type):
            self._class(node)
        elif isinstance(node, ModuleType):
            self._module(vars(node))
        elif self.origins.is_users_class(type(node)):
            self.steps.append(Step("", "builder", (self._number(type(node)),)))
        else:
            self.steps.append(Step("class", hashed(type(node).__name__)))

    def _class(self, kind: type) -> None:
        builds = is_builder_class(kind) or kind in type(self.builder).__mro__
        title = "" if builds else f"{place_of(kind).label}.{kind.__qualname__}"
        made_of = [kind.__bases__, type(kind)] if builds else classes.declaration(kind)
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
        title = f"{place_of(function).label}.{function.__code__.co_qualname}"
        title = title.replace(".<locals>", "")
        self.steps.append(Step(f"method {method}" if method else f"function {title}", code.digest))
        for name, value in _defaults(function).items():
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
        self._imported.update(name for _, _, taken in code.imports for name in taken)
        for name, *path in code.uses:
            if code.is_outer(name):
                self.names.add(name)
                if name not in self._untracked:
                    slot = Slot(cells.get(name, scope), name, MISSING).now()
                    slot = imports.followed(slot, tuple(path), self.origins)
                    self._variable(slot, "", function, sets_up)
            elif name == "globals":
                self._module(scope)
        for slot in imports.imported(code, scope, self.origins):
            self._variable(slot, "", None, sets_up)

    def _variable(
        self, slot: Slot, key: str, function: FunctionType | None = None, sets_up: bool = False
    ) -> None:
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


def _is_beside(function: FunctionType, kind: type) -> bool:
    return function.__globals__.get("__name__") == kind.__module__


def _top_functions(builder: Any) -> Iterator[Any]:
    """The callables that a builder was made from, if it has no class of the user's."""
    for name in _OWN_FUNCTIONS:
        held = vars(builder).get(name)
        for each in held if isinstance(held, list) else [held]:
            while isinstance(each, partial | MethodType):
                each = each.func if isinstance(each, partial) else each.__func__
            if callable(each):
                yield each


def _defaults(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    found = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    return found | (function.__kwdefaults__ or {})
