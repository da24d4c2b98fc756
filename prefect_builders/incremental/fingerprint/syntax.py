"""The user's code as plain data, without what cannot change a result. Fingerprints digest it."""

from __future__ import annotations

import ast
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.parameters import is_operational, is_secret
from prefect_builders.stores import is_store
from prefect_builders.stores.secrets import conceal

_NOT_CODE = {"ctx", "annotation", "returns", "type_comment", "type_params", "kind", "simple"}


def of_function(function: FunctionType) -> tuple[list[Any], dict[str, Any]]:
    """Its body and what it uses from its file; and the globals that other notebook cells set."""
    nodes, sets_up = source_code.definitions(function), function.__name__ == "__init__"
    parts = [_tree([getattr(n, "decorator_list", []), n.body], sets_up) for n in nodes]
    module, scope = source_code.module_of(function), function.__globals__
    used, undefined = _used(nodes, module, scope, sets_up)
    in_cell = "__file__" not in scope
    elsewhere = {name: scope[name] for name in undefined if in_cell and name in scope}
    return [parts, _tree(used)], elsewhere


def of_class(kind: type) -> Any:
    """Its definition and what that uses, if its file can be read."""
    module = sys.modules.get(kind.__module__)
    tree = source_code.module_in(getattr(module, "__file__", None) or "")
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    if found := [node for node in classes if node.name == kind.__name__]:
        return _tree([found, _used(found, tree, vars(module))[0]])
    return kind.__name__


def _used(
    nodes: Sequence[ast.AST], module: ast.Module, scope: Mapping[str, Any], sets_up: bool = False
) -> tuple[list[ast.stmt], set[str]]:
    """The statements that make what the nodes use, directly or not; and the names left over."""
    making: dict[str, list[ast.stmt]] = {}
    for statement in _top_level(module.body):
        for name in _made_by(statement) | _registered_in(statement, module):
            making.setdefault(name, []).append(statement)
    used: dict[str, list[ast.stmt]] = {}
    waiting = list(nodes)
    while waiting:
        for name in _free_names(waiting.pop()) - set(used):
            setting = is_secret(name.lower()) or (sets_up and is_operational(name.lower()))
            if not (setting or _is_connection(scope.get(name))):
                used[name] = making.get(name, [])
                waiting += used[name]
    statements = [statement for name in sorted(used) for statement in used[name]]
    return statements, {
        name for name in used if not used[name] and not isinstance(scope.get(name), ModuleType)
    }


def _is_connection(value: Any) -> bool:
    builder = hasattr(type(value), "update_targets")
    return builder or isinstance(value, logging.Logger) or is_store(value)


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A script's main block counts line by line, and an import name by name."""
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            yield from _top_level(statement.body)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [name], 0) for name in statement.names)
        elif isinstance(statement, ast.Import):
            yield from (ast.Import([name]) for name in statement.names)
        else:
            yield statement


def _made_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import([alias]) | ast.ImportFrom(_, [alias]):
            return {alias.asname or alias.name}
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {statement.name}
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "add_argument"))):
            return {name}
    stored = [n.value for n in ast.walk(statement) if source_code.is_attribute_store(n)]
    changed = [*source_code.changed_in_place(statement), *stored]
    return _names(statement, ast.Store) | {n.id for n in changed if isinstance(n, ast.Name)}


def _registered_in(statement: ast.stmt, module: ast.Module) -> set[str]:
    """The registries that a definition's decorators add it to."""
    used = {n for each in getattr(statement, "decorator_list", []) for n in _names(each, ast.Load)}
    decorators = (n for n in module.body if isinstance(n, ast.FunctionDef) and n.name in used)
    changed = (node for each in decorators for node in source_code.changed_in_place(each))
    return {node.id for node in changed if isinstance(node, ast.Name)}


def _free_names(tree: ast.AST) -> set[str]:
    if not isinstance(tree, source_code.Definition):
        return _names(tree, ast.Load)
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    body = tree.body if isinstance(tree.body, list) else [tree.body]
    parts = [*body, *tree.args.defaults, *getattr(tree, "decorator_list", [])]
    return (
        {n for part in parts for n in _names(part, ast.Load)} - arguments - _names(tree, ast.Store)
    )


def _names(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _tree(node: Any, sets_up: bool = False) -> Any:
    """The node without docstrings, annotations, layout and stores.

    A constructor, which `sets_up` the builder, loses its operational settings too.
    """
    match node:
        case list():
            return [part for each in node if (part := _tree(each, sets_up)) is not None]
        case ast.Expr(ast.Constant()) | ast.Pass():
            return None
        case ast.keyword(str(name)) | ast.Assign([ast.Attribute(ast.Name("self"), name)]) if (
            is_secret(name) or (sets_up and is_operational(name))
        ):
            return None
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name.endswith("Store"):
            return "a store"
        case ast.ClassDef(name, bases, _, body, decorators):  # a model's annotations are its code
            fields = [[n.target, n.annotation] for n in body if isinstance(n, ast.AnnAssign)]
            return [name, _tree([bases, decorators, fields, body])]
        case ast.AnnAssign(target, _, value):
            return _tree(ast.Assign([target], value), sets_up) if value else None
        case ast.JoinedStr(parts):  # some versions put empty strings between the fields
            return ["f", _tree([part for part in parts if getattr(part, "value", None) != ""])]
        case ast.Constant(value):
            return ascii(conceal(value))
        case ast.AST():
            found = [(k, _tree(v, sets_up)) for k, v in ast.iter_fields(node) if k not in _NOT_CODE]
            return [
                type(node).__name__,
                sorted(pair for pair in found if pair[1] not in (None, [])),
            ]
    return node
