"""A function's code without what cannot change a result, and the names that it uses."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Set
from types import ModuleType
from typing import Any

from prefect_builders.incremental.fingerprint.computed_names import ComputedNames
from prefect_builders.incremental.fingerprint.mutations import MutationKind, mutations_by
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.settings import LOGIN
from prefect_builders.stores.maggma.adapter import METHODS
from prefect_builders.stores.secrets import MASK, URI_LOGIN, Reference

_NOT_CODE = {"ctx", "annotation", "returns", "type_comment", "type_params", "kind", "simple"}
_NOT_CODE |= {"is_lazy"}  # Python 3.15 gives every import this field.

Dotted = tuple[str, ...]


def is_secret_class(kind: Any) -> bool:
    return isinstance(kind, type) and (
        hasattr(kind, "get_secret_value") or issubclass(kind, Reference)
    )


def without_login(text: str) -> str:
    """A URI's own syntax says which part of it is a password."""
    return URI_LOGIN.sub(rf"\1{MASK}@", text) if "://" in text else text


class Syntax:
    """What a piece of code says. A name from outside it is a number, so renaming is no edit.

    Parameters
    ----------
    outer : set of str
        The names that it takes from its module or from an enclosing function.
    scope : mapping
        Their values, by which a call that makes a store or a secret is known.
    own : str, optional
        The name of its first parameter, which in a method is `self`.
    settings : set of str
        In a builder's constructor, the attributes whose assignment is left out.
    """

    def __init__(
        self,
        outer: Set[str],
        scope: Mapping[str, Any],
        own: str | None = None,
        settings: Set[str] = frozenset(),
    ) -> None:
        self._outer, self._scope, self._own, self._settings = outer, scope, own, settings
        self._numbers: dict[str, int] = {}
        self.digest = ""
        self.uses: dict[Dotted, None] = {}
        """Each name with the attributes taken from it, such as `("helpers", "clean")`."""
        self.imports: list[tuple[str, str, Dotted]] = []
        """The name that each import binds, its module, and what it takes from that."""
        self.words: set[str] = set()
        """The attributes that it reads, from any object."""
        self.texts: set[str] = set()
        self.fragments: set[str] = set()
        """The fixed parts of its f-strings."""
        self.called: set[str] = set()
        self.passed: set[str] = set()
        """The variables and attributes that it does something else with than call them."""
        self._callees: set[ast.AST] = set()
        self.own_reads: set[str] = set()
        """The attributes that it reads from `self`."""
        self.hands_on_self = False
        self.altered: set[str] = set()
        """The names and attributes that it assigns, or whose members it adds or removes."""
        self.computes_import = False
        """Whether it imports a module whose name is not written out."""
        self.computed = ComputedNames()

    def read(self, code: Any) -> Syntax:
        self.digest = hashed(self._tree(code))
        self._scope = {}
        self._callees.clear()
        return self

    def is_outer(self, name: str) -> bool:
        return name in self._outer

    def _tree(self, node: Any) -> Any:
        for mutation in mutations_by(node):
            if mutation.kind is not MutationKind.DELETES:  # Deleting an attribute fills no cache.
                self.altered.update(mutation.names)
        match node:
            case list():
                return [part for each in node if (part := self._tree(each)) is not None]
            case ast.Expr(ast.Constant()) | ast.Pass():
                return None
            case ast.Constant(str(text)):
                self.texts.add(text)
                return ascii(without_login(text))
            case ast.Constant(value):
                return ascii(value)
            case ast.Name() | ast.Attribute():
                return self._dotted(node)
            case ast.Assign([ast.Attribute(ast.Name(self._own), name)]) if name in self._settings:
                return None
            case ast.AnnAssign(target, _, value):
                return self._tree(ast.Assign([target], value)) if value else None
            case ast.Call():
                return self._call(node)
            case ast.ClassDef():  # a model's annotations are its code
                fields = [n.annotation for n in node.body if isinstance(n, ast.AnnAssign)]
                names = [n.target for n in node.body if isinstance(n, ast.AnnAssign)]
                return [self._fields(node), self._tree([names, fields])]
            case ast.JoinedStr(parts):
                return self._formatted(parts)
            case ast.Import() | ast.ImportFrom():
                self.imports += _imports(node)
            case ast.Global() | ast.Nonlocal():
                return type(node).__name__
            case ast.Dict(keys, values):  # the key of `**other` is None, and its place matters
                return ["Dict", [self._tree(key) for key in keys], self._tree(values)]
            case ast.arguments(kw_defaults=defaults):
                return [self._fields(node), [default is None for default in defaults]]
            case ast.MatchSingleton(value):
                return ascii(value)
        return self._fields(node) if isinstance(node, ast.AST) else node

    def _fields(self, node: ast.AST) -> Any:
        """Empty fields are left out, because each Python version adds some."""
        names = sorted(set(node._fields) - _NOT_CODE)
        found = [(name, self._tree(getattr(node, name, None))) for name in names]
        return [type(node).__name__, [pair for pair in found if pair[1] not in (None, [])]]

    def _formatted(self, parts: list[ast.expr]) -> Any:
        """Python versions differ in where they split an f-string's text."""
        pieces: list[Any] = [""]
        for part in parts:
            if isinstance(part, ast.Constant):
                pieces[-1] += part.value
            else:
                pieces += [self._tree(part), ""]
        self.fragments.update(pieces[::2])
        return ["f", pieces]

    def _dotted(self, node: ast.expr) -> Any:
        base, path = split_dotted(node)
        read = path if isinstance(getattr(node, "ctx", None), ast.Load) else path[:-1]
        self.words.update(read)
        names = (base.id, *path) if isinstance(base, ast.Name) else path
        self.passed.update(names[:-1] if node in self._callees else names)
        if not isinstance(base, ast.Name):
            match base, path:
                case ast.Call(ast.Name("type"), [ast.Name(self._own)]), ("__name__", *_):
                    self.own_reads.add("__name__")
            return [self._tree(base), path]
        self.uses[base.id, *path] = None
        if base.id == self._own:
            self.own_reads.update(read[1:2] if read[:1] == ("__class__",) else read[:1])
            self.hands_on_self |= path[:1] in ((), ("__dict__",))
        if base.id in self._outer:
            return [self._numbers.setdefault(base.id, len(self._numbers)), path]
        return [base.id, path]

    def _call(self, node: ast.Call) -> Any:
        base, path = split_dotted(node.func)
        self.called.update(path[-1:])
        self._callees.add(node.func)
        name = base.id if isinstance(base, ast.Name) else ""
        callee = self._scope.get(name) if name in self._outer else None
        for attribute in path:
            callee = vars(callee).get(attribute) if isinstance(callee, ModuleType) else None
        left_out: Set[str] = self._settings if path[-1:] == ("__init__",) else set()
        if is_secret_class(callee):
            return "a secret"
        if isinstance(callee, type) and all(hasattr(callee, method) for method in METHODS):
            if self._settings:  # the builder keeps it, and a store may move
                return "a store"
            left_out = LOGIN
        match (name, *path)[-1], node.args:
            case "super", _:
                return ["super", self._tree(node.args[:1])]
            case "import_module" | "__import__", [ast.Constant(str(module)), *_]:
                self.imports.append(("", module, ()))
            case "import_module" | "__import__", _:
                self.computes_import = True
        keywords = [keyword for keyword in node.keywords if keyword.arg not in left_out]
        given = node.args
        if path[-1:] == ("__init__",):  # `Base.__init__(self)` does not give the builder away
            given = [each for each in given if getattr(each, "id", "") != self._own]
        return self._fields(ast.Call(node.func, given, keywords))


def split_dotted(node: ast.expr) -> tuple[ast.expr, Dotted]:
    path: Dotted = ()
    while isinstance(node, ast.Attribute):
        path = (node.attr, *path)
        node = node.value
    return node, path


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, Dotted]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            yield alias.asname or alias.name, "." * node.level + (node.module or ""), (alias.name,)
        elif alias.asname:
            yield alias.asname, alias.name, ()
        else:  # `import a.b` loads `a.b` and binds `a`
            package = alias.name.partition(".")[0]
            yield package, package, ()
