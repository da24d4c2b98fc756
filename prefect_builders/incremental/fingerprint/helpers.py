"""The part of a builder that one `@cached` helper can reach, which decides the helper's results.

`reads/helper_versions.py` digests this part. So a helper's cached results survive an edit to any
other part of the builder.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from prefect_builders.incremental.fingerprint import (
    classes,
    definitions,
    process_state,
    source_code,
)
from prefect_builders.incremental.fingerprint.attributes import counted_attributes, unmangled
from prefect_builders.incremental.fingerprint.changes import Slot
from prefect_builders.incremental.fingerprint.entries import FingerprintEntry
from prefect_builders.incremental.fingerprint.mutations import mutations_in
from prefect_builders.incremental.fingerprint.syntax import Syntax, split_dotted
from prefect_builders.incremental.fingerprint.walk import Walk

MARKER = "__cached_helper__"
"""The attribute in which a helper's innermost function holds its `Helper`."""


@dataclass(frozen=True, eq=False)
class Helper:
    """What the user gave to `@cached`. `call` is the function, with any decorators below ours."""

    name: str
    call: Callable[..., Any]
    version: object
    untracked: frozenset[str]
    is_made_by_a_run: bool
    """Whether a builder's running code has defined it, so that no fingerprint has seen it."""


def helpers_in(walk: Walk) -> list[Helper]:
    """Return the cached helpers among the functions that a walk has found."""
    return [vars(function)[MARKER] for function in walk.functions if MARKER in vars(function)]


def walk_of_helper(helper: Helper, whole: Walk) -> HelperWalk:
    """Find all that counts in a helper. `whole` is the walk of its builder."""
    walk = HelperWalk(helper, whole, {})
    if left_out := process_state.settings_fields_to_leave_out(walk):
        walk = HelperWalk(helper, whole, left_out)
    process_state.count_process_state(walk)
    return walk


class HelperWalk(Walk):
    """A walk that starts at a helper, and not at its builder.

    Some of what a helper uses comes to it from the builder's other code. So these count too:

    - the builder's attributes and methods that it takes from `self`;
    - the members of the user's other classes that it names, as an argument may be of such a class;
    - the statements that set a variable or an attribute which it reads, such as those in `connect`.

    Attributes
    ----------
    setters : list of function
        The functions that hold those statements.
    """

    def __init__(self, helper: Helper, whole: Walk, left_out: Mapping[type, Set[str]]) -> None:
        super().__init__(whole.builder, whole.untracked | helper.untracked, left_out, None)
        self.version = helper.version
        self.has_version = helper.version is not None
        self.setters: list[FunctionType] = []
        self._whole = whole
        self._variables_and_attributes_set: set[str] = set()
        for name, function in source_code.methods(type(self.builder)):
            self._method_names.setdefault(id(function), name)
        self.top_functions = [*self.top_functions, source_code.function_behind(helper.call)]
        self.count("", Slot(None, "", helper.call))
        self._visit_everything_found()

    def _count_what_code_implies(self) -> None:
        entries_before = None
        while entries_before != len(self.entries):  # Each step may give the others more to find.
            entries_before = len(self.entries)
            self._count_what_self_gives()
            self._count_members_of_other_classes()
            for function in self._whole.functions:
                if id(function) not in self._numbers:
                    self._count_statements_that_set_inputs(function)
        if self.usage.handed_on:
            self.number(self.builder)
        super()._count_what_code_implies()

    def _count_what_self_gives(self) -> None:
        """Count the builder's methods and attributes that the helper takes from `self`."""
        taken = set(self.usage.own_reads)
        kind = type(self.builder)
        if any("super" in function.__code__.co_names for function in self.functions):
            taken |= {name for name, _ in source_code.methods(kind)} & self.usage.words
        for base in source_code.users_classes(kind):
            self._count_members(base, taken)
        for role, slot in counted_attributes(self.builder, self.usage):
            name = unmangled(kind, slot.name)
            if name in taken and self.is_first_visit(self.builder, slot.name):
                self.count(f"{role} {name}", slot, name, is_code=False)

    def _count_members_of_other_classes(self) -> None:
        """Count the members that the helper may use of classes that only the builder reaches."""
        for kind in self._whole.nodes:
            is_other_class = isinstance(kind, type) and not self.is_part_of_a_builder(kind)
            if is_other_class and id(kind) not in self._numbers:
                self._count_members(kind, self.usage.words | _special_methods(kind))

    def _count_members(self, kind: type, names: Set[str]) -> None:
        for name, member in classes.members(kind):
            key = unmangled(kind, name)
            if key in names and self.is_first_visit(kind, name):
                self.count(f"attribute {key}", Slot(kind, name, member), key)

    def _count_statements_that_set_inputs(self, function: FunctionType) -> None:
        """Count the statements by which a function outside the helper sets the helper's inputs."""
        method = self._method_names.get(id(function))
        if method == "__init__":  # What it has set counts by its value.
            return
        for name in sorted(self._inputs_in_reach_of(function, method)):
            if self.is_first_visit(function, f"sets {name}"):
                self._count_statements_that_set(name, function, method)

    def _inputs_in_reach_of(self, function: FunctionType, method: str | None) -> set[str]:
        """Return the names that the helper reads, and that this other function may also mean."""
        syntax = definitions.of_function(function)
        variables = {slot.name for slot in self.slots if not _is_attribute(slot, self.builder)}
        names = variables & {*function.__code__.co_names, *function.__code__.co_freevars}
        is_another_objects_method = source_code.first_parameter(function.__code__) == "self"
        if method or not is_another_objects_method:
            names |= self.usage.own_reads
        if method != "connect":
            names &= syntax.altered
        # What the helper alters by itself is its own counter or cache.
        its_own = self.usage.altered - self._variables_and_attributes_set
        return names - its_own - self.untracked

    def _count_statements_that_set(
        self, name: str, function: FunctionType, method: str | None
    ) -> None:
        """Count a function's statements that set `name`, and the values that those use.

        If the statements cannot be picked out, as in a lambda, the whole function counts.
        """
        code = function.__code__
        trees = source_code.definitions(function)
        if not trees or isinstance(trees[0], ast.Lambda) or not source_code.is_as_written(function):
            self.number(function)
            return
        statements = _statements_setting(
            name, trees[0].body, {*code.co_varnames, *code.co_cellvars}
        )
        if not statements:
            return
        own = source_code.first_parameter(code) if method else None
        scope = function.__globals__ | source_code.closed_over(function)
        used = _variables_in(statements)
        parameters = {node.arg for node in ast.walk(trees[0].args) if isinstance(node, ast.arg)}
        if used & (parameters - {own}):  # The value comes from a caller, which may be any code.
            self.number(self.builder)
        syntax = Syntax((used & scope.keys()) - {"__name__"}, scope, own).read(statements)
        self._variables_and_attributes_set |= syntax.altered - self.usage.altered
        self.usage.add(syntax, method)
        self.entries.append(FingerprintEntry(f"what sets {name}", syntax.digest))
        self._count_names_used(syntax, function.__globals__, function)
        self.setters.append(function)


def _is_attribute(slot: Slot, builder: object) -> bool:
    return slot.holder is builder or isinstance(slot.holder, type)


def _special_methods(kind: type) -> set[str]:
    """Return the names of a class's methods, such as `__str__`, that code calls without naming."""
    return {
        name
        for name, function in source_code.methods(kind)
        if name.startswith("__") and name not in source_code.CONSTRUCTORS
        if function.__globals__.get("__name__") == kind.__module__
        if source_code.definitions(function)
    }


def _statements_setting(name: str, body: list[ast.stmt], local_names: Set[str]) -> list[ast.stmt]:
    """Return the statements that set a name, and those that set the local variables they use."""
    local_names = local_names - {"self"}
    wanted = {name}
    while True:
        found = [statement for statement in body if wanted.intersection(_names_set_by(statement))]
        used = _variables_in(found) & local_names
        if used <= wanted:
            return found
        wanted |= used


def _variables_in(statements: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _names_set_by(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that a statement binds or alters, or whose object it calls to set it up."""
    if isinstance(statement, ast.Global | ast.Nonlocal):
        return
    for mutation in mutations_in(statement):
        yield from mutation.names
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0]
            case ast.Expr(
                ast.Call(ast.Attribute(owner)) | ast.Await(ast.Call(ast.Attribute(owner)))
            ):
                base, path = split_dotted(owner)
                yield from path
                if isinstance(base, ast.Name):
                    yield base.id
