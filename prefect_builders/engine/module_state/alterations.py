"""Which variables the user's code may have changed since their modules were imported.

That a worker has another value proves nothing, as a scratch folder or a client differs in each
process and is meant to. So there must also be a statement that could have made the difference.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint import source_code
from prefect_builders.incremental.fingerprint.syntax import altered_by
from prefect_builders.stores import is_store

Place = tuple[str, int] | None
"""A function's name and first line, or None for the top level of a file."""
_SET_BY_TEXT = ("setattr", "vars")


class Use(Flag):
    HANDLED = auto()
    """It is passed to a function, or one of its methods is called."""
    ALTERED = auto()
    ASSIGNED = auto()
    BY_WORKERS = auto()
    """The code that a worker runs alters it too, as when it makes a client on first use."""


@dataclass
class Alterations:
    """By the name of a variable. `config.*` stands for all that `setattr(config, ...)` may set."""

    _by_name: dict[str, Use] = field(default_factory=dict)
    _by_id: dict[int, Use] = field(default_factory=dict)

    def add(self, module: ModuleType, is_imported: bool, run: Iterable[FunctionType]) -> None:
        """Read a module. A worker runs these functions, and its top level if it imports it."""
        own = [each.__code__ for each in run if each.__globals__ is vars(module)]
        in_workers = {(code.co_name, code.co_firstlineno) for code in own}
        for text in _texts_of(module):
            for place, name, use in _uses_in(text):
                by_workers = place in in_workers
                if (is_imported and not place) or (by_workers and use is Use.HANDLED):
                    continue
                self._note(name, use | Use.BY_WORKERS if by_workers else use, module)

    def _note(self, name: str, use: Use, module: ModuleType) -> None:
        self._by_name[name] = self._by_name.get(name, Use(0)) | use
        if has_identity(value := vars(module).get(name)) and Use.ASSIGNED not in use:
            self._by_id[id(value)] = self._by_id.get(id(value), Use(0)) | use  # under any name

    def of(self, holder: str, name: str, value: Any) -> Use:
        use = self._by_name.get(name, Use(0)) | self._by_id.get(id(value), Use(0))
        use |= self._by_name.get(f"{holder}.*", Use(0))
        return use if has_identity(value) or use is not Use.HANDLED else Use(0)


def has_identity(value: Any) -> bool:
    """False for a number, a text, a path and the like, for which an equal one will do."""
    hashing: Any = type(value).__hash__
    return value is not None and (hashing in (None, object.__hash__) or is_store(value))


def _texts_of(module: ModuleType) -> list[str]:
    """Its file, or the cells that IPython has run in it."""
    file = vars(module).get("__file__") or ""
    linecache.checkcache(file)
    return vars(module).get("_ih") or ["".join(linecache.getlines(file))]


@lru_cache(maxsize=1024)
def _uses_in(text: str) -> frozenset[tuple[Place, str, Use]]:
    found: set[tuple[Place, str, Use]] = set()
    nodes: list[tuple[ast.AST, source_code.Definition | None]] = [(source_code.parse(text), None)]
    while nodes:
        node, within = nodes.pop()
        place = source_code.place_of_definition(within) if within else None
        parameters = {each.arg for each in within.args.args} - {"cls"} if within else set()
        found.update((place, name, use) for name, use in _uses_by(node, parameters))
        decorators = getattr(node, "decorator_list", [])
        inner = node if isinstance(node, source_code.Definition) else within
        nodes += [(c, within if c in decorators else inner) for c in ast.iter_child_nodes(node)]
    return frozenset(found)


def _uses_by(node: ast.AST, parameters: set[str]) -> Iterator[tuple[str, Use]]:
    match node:
        case ast.Attribute(ast.Name(name)) if name in parameters:  # such as `self.rate = 3`
            return
        case ast.Global(names):
            yield from ((name, Use.ASSIGNED) for name in names)
        case ast.Attribute(owner, name, ast.Store()):
            yield name, Use.ASSIGNED
            if isinstance(owner, ast.Call):  # as in `get_settings().rate = 3`
                yield _last_name(owner.func), Use.ALTERED
        case ast.Call(callee, [first, *_]) if _last_name(callee) in _SET_BY_TEXT:
            yield f"{_last_name(first)}.*", Use.ASSIGNED
        case ast.Attribute(owner, "register"):
            yield _last_name(owner), Use.ALTERED
    yield from ((name, Use.ALTERED) for name in altered_by(node))
    if isinstance(node, ast.Call):
        parts = [getattr(node.func, "value", node), *node.args, *(k.value for k in node.keywords)]
        yield from ((_last_name(part), Use.HANDLED) for part in parts)


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))
