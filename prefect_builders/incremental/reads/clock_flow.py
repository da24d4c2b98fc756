"""Where the readings of the clock go in some code, through its variables and attributes.

Python raises no event when the clock is read, so this follows the syntax. A reading is harmless
only where that is plain: it is logged, or it is set against another reading to time something.

For example, `time.time() - started` is harmless if `started` is a reading too, whereas `return
{"age": time.time() - item["born"]}` lets the clock decide a result.
"""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from prefect_builders.incremental.reads.clock_functions import imported_in, is_clock, resolved

LOG_CALLS = frozenset(
    {"debug", "info", "warning", "warn", "error", "exception", "critical", "log", "print", "sleep"}
)
"""As a statement, a call of one of these puts nothing into a result."""

Variable = tuple[int, str]
"""A name in one piece of code, or an attribute of any object, for which the number is 0."""


class ClockFlow:
    """Follows each reading of the clock, such as a call of `time.time()`, through some code.

    First `add` the syntax tree of every function. Then ask `may_decide` about each reading.
    """

    def __init__(self) -> None:
        self._readings: set[ast.AST] = set()
        self._parents: dict[ast.AST, ast.AST] = {}
        self._variables: dict[ast.AST, Variable] = {}
        self._loads = defaultdict[Variable, list[ast.expr]](list)
        """The places where each variable is read."""
        self._values = defaultdict[Variable, list[ast.expr]](list)
        """The expressions that are assigned to each variable."""
        self._harmless: set[ast.AST] = set()
        self._scopes: dict[ast.AST, Mapping[str, Any]] = {}
        self._calls_taking: dict[ast.AST, list[ast.AST]] = {}
        """For each `return` statement of a followed helper, the calls that receive its value."""

    def add(self, tree: ast.AST, scope: Mapping[str, Any], decides: bool = True) -> list[ast.Call]:
        """Add a piece of code, and return its readings of the clock.

        `scope` has the values of the code's outer names. With `decides=False`, the code computes no
        result, so every use of a reading in it is harmless.
        """
        scope = {**scope, **imported_in(tree)}
        readings = []
        nodes = list(ast.walk(tree))
        for node in nodes:
            self._parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
            if isinstance(node, ast.Call) and is_clock(resolved(node.func, scope), node.args):
                readings.append(node)
            elif isinstance(node, ast.Name | ast.Attribute):
                variable = (id(tree), node.id) if isinstance(node, ast.Name) else (0, node.attr)
                self._variables[node] = variable
                if isinstance(node.ctx, ast.Load):
                    self._loads[variable].append(node)
        for node in nodes:
            for target, value in _assigned_by(node):
                if target in self._variables:
                    self._values[self._variables[target]].append(value)
        self._readings.update(readings)
        self._harmless.update(_writes_to_logs(nodes, scope) if decides else nodes)
        self._scopes |= dict.fromkeys(nodes, scope)
        return readings

    def follow_helper(self, helper: Any, definition: ast.AST) -> None:
        """Follow a helper's return values into its callers.

        Nothing is followed if the added code does more with the helper than call it, since the
        helper may then have callers that cannot be seen.
        """
        uses = [
            node
            for node, (_, name) in self._variables.items()
            if name == helper.__name__ and resolved(node, self._scopes[node]) is helper  # type: ignore[arg-type]
        ]
        calls = [self._parents[use] for use in uses]
        if not calls or [getattr(call, "func", None) for call in calls] != uses:
            return
        returns = [node for node in ast.walk(definition) if isinstance(node, ast.Return)]
        self._calls_taking |= dict.fromkeys(returns, calls)
        if all(node.value and self._is_moment(node.value, ()) for node in returns):
            self._readings.update(calls)

    def may_decide(self, node: ast.AST, seen: set[Variable]) -> bool:
        """Say whether the value of an expression may end up in a result, or affect one.

        The search climbs from `node` through the expressions that enclose it. The answer is False
        if the value is only logged, or is used with another reading of the clock to time something.
        If the value is assigned to a variable, the search goes on at each use of that variable. If
        a followed helper returns the value, the search goes on at each call of that helper. Any
        other statement, such as an `if` or a `return`, gives True.

        For example, after `now = time.time()`, the answer for the call is False if the only use of
        `now` is `print(now)`. It is True if the code has `return {"at": now}`. It is also True if
        the code never reads `now`, because code that was not added may read the variable.

        `seen` holds the variables and `return` statements that have been followed already, so that
        the search ends. Pass an empty set to begin.
        """
        while node not in self._harmless and (parent := self._parents.get(node)):
            if self._is_timing(parent) or _is_logging(parent):
                return False
            # In `a, b = x, y`, a tuple stands between the value and its assignment.
            statement = self._parents[parent] if isinstance(parent, ast.Tuple) else parent
            targets = [target for target, value in _assigned_by(statement) if value is node]
            if any(self._variable_may_decide(target, seen) for target in targets):
                return True
            if isinstance(parent, ast.Lambda):  # The callers of a lambda are not followed.
                return True
            # No use of the variables matters. An assignment statement ends the search, whereas
            # `(a := x)` also passes its value to the expression around it.
            if targets and isinstance(statement, ast.stmt):
                return False
            if calls := self._calls_taking.get(parent):  # `parent` is a helper's `return`.
                is_new = (id(parent), "") not in seen
                seen.add((id(parent), ""))
                return is_new and any(self.may_decide(call, seen) for call in calls)
            if isinstance(parent, ast.stmt):
                return True
            node = parent
        return False

    def _variable_may_decide(self, target: ast.expr, seen: set[Variable]) -> bool:
        """Say whether any later use of an assigned variable may decide a result."""
        variable = self._variables.get(target)
        if not variable or not self._loads[variable]:  # Unseen code may read the value.
            return True
        if variable in seen:
            return False
        seen.add(variable)
        return any(self.may_decide(load, seen) for load in self._loads[variable])

    def _is_timing(self, node: ast.AST) -> bool:
        """Say whether the node subtracts or compares two readings, so that the date cancels out."""
        match node:
            case ast.BinOp(left, ast.Sub(), right) | ast.Compare(left, _, [right]):
                return self._is_moment(left, ()) and self._is_moment(right, ())
        return False

    def _is_moment(self, node: ast.AST, seen: tuple[Variable, ...]) -> bool:
        """Say whether the expression is a reading, give or take some amount."""
        match node:
            case ast.Call(ast.Attribute(moment, "timestamp")) | ast.NamedExpr(_, moment):
                return self._is_moment(moment, seen)
            case ast.Call(ast.Name("int" | "round"), [moment]):
                return self._is_moment(moment, seen)
            case ast.BinOp(moment, ast.Mult(), ast.Constant()):  # as in milliseconds
                return self._is_moment(moment, seen)
            case ast.BinOp(left, ast.Add(), right):
                return self._is_moment(left, seen) != self._is_moment(right, seen)
            case ast.BinOp(left, ast.Sub(), right):
                return self._is_moment(left, seen) and not self._is_moment(right, seen)
        variable = self._variables.get(node)
        if not variable or variable in seen:
            return node in self._readings
        values = [each for each in self._values[variable] if not isinstance(each, ast.Constant)]
        return bool(values) and all(self._is_moment(each, (*seen, variable)) for each in values)

    def comes_from_the_clock(self, expression: ast.AST, seen: set[Variable]) -> bool:
        """Say whether the expression, or a variable or function in it, reads the clock."""
        for node in ast.walk(expression):
            if node in self._readings:
                return True
            if (variable := self._variables.get(node)) and variable not in seen:
                seen.add(variable)
                if any(self.comes_from_the_clock(each, seen) for each in self._values[variable]):
                    return True
        return False

    def follow_calls(self, module: ast.Module) -> None:
        """Let the name of each function in the module stand for what that function returns."""
        for function in ast.walk(module):
            if isinstance(function, ast.FunctionDef):
                returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
                returned = [node.value for node in returns if node.value]
                self._values[id(module), function.name] += returned


def _assigned_by(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield the targets of an assignment, each with the value that it gets."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            yield from zip(targets, values, strict=True)
        case ast.Assign(targets, value):
            yield from ((target, value) for target in targets)
        case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
            yield target, value


def _writes_to_logs(nodes: list[ast.AST], scope: Mapping[str, Any]) -> Iterator[ast.AST]:
    """Yield the calls that write to the terminal, or to a file that is opened for appending."""
    appended = set()
    for node in nodes:
        match node:
            case ast.withitem(ast.Call(_, [*_, ast.Constant("a")]), ast.Name(name)):
                appended.add(name)
            case ast.Call(ast.Attribute(ast.Name(name), "write")) if name in appended:
                yield node
            case ast.Call(ast.Attribute(file, "write")):
                if any(resolved(file, scope) is each for each in (sys.stdout, sys.stderr)):
                    yield node


def _is_logging(node: ast.AST) -> bool:
    """Say whether the node is a statement that only logs, prints, sleeps or raises."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(_, name) | ast.Name(name))):
            return name in LOG_CALLS
    return isinstance(node, ast.Raise)
