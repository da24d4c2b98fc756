"""A function's code without what cannot change a result, and the names that it uses.

Comments, layout, docstrings and most annotations are left out of the digest, so editing them
rebuilds nothing. The walk follows the collected names to more values and code.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Set
from types import ModuleType
from typing import Any, NamedTuple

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
    """Return whether the objects of a class are secrets, or references to secrets."""
    return isinstance(kind, type) and (
        hasattr(kind, "get_secret_value") or issubclass(kind, Reference)
    )


def without_login(text: str) -> str:
    """Return the text with the password of any URI in it masked."""
    return URI_LOGIN.sub(rf"\1{MASK}@", text) if "://" in text else text


class ImportedName(NamedTuple):
    """One import inside a function. `from a.b import c as d` is `("d", "a.b", ("c",))`."""

    bound: str
    module: str
    taken: Dotted = ()


class Syntax:
    """A digest of a piece of code, and the names that the code uses.

    In the digest, a name from outside the code is a number, so renaming a variable is no edit.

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
        self._outer = outer
        self._scope = scope
        self._own = own
        self._settings = settings
        self._numbers: dict[str, int] = {}
        self.digest = ""
        self.uses: dict[Dotted, None] = {}
        """Each name with the attributes taken from it, such as `("helpers", "clean")`."""
        self.imports: list[ImportedName] = []
        self.words: set[str] = set()
        """The attributes that it reads, from any object."""
        self.texts: set[str] = set()
        """Its string constants."""
        self.fragments: set[str] = set()
        """The fixed parts of its f-strings."""
        self.called: set[str] = set()
        """The attributes that it calls."""
        self.passed: set[str] = set()
        """The variables and attributes that it does something else with than call them."""
        self._callees: set[ast.AST] = set()
        self.own_reads: set[str] = set()
        """The attributes that it reads from `self`."""
        self.hands_on_self = False
        """Whether it passes `self` to other code, which may then read any attribute."""
        self.altered: set[str] = set()
        """The names and attributes that it assigns, or whose members it adds or removes."""
        self.computes_import = False
        """Whether it imports a module whose name is not written out."""
        self.computed = ComputedNames()

    def read(self, code: Any) -> Syntax:
        """Digest a syntax tree, or lists of trees, and collect the names in it. Return `self`."""
        self.digest = hashed(self._tree(code))
        self._scope = {}
        self._callees.clear()
        return self

    def is_outer(self, name: str) -> bool:
        """Say whether the code takes this name from its module or from an enclosing function."""
        return name in self._outer

    def _tree(self, node: Any) -> Any:
        """Return the node as nested lists that are the same on every Python version.

        The result is None for a node that cannot change a result, such as a docstring.
        """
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
                fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
                names = [field.target for field in fields]
                annotations = [field.annotation for field in fields]
                return [self._fields(node), self._tree([names, annotations])]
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

    def _fields(self, node: ast.AST) -> list[Any]:
        """Describe a node by its fields. Empty ones are left out, as each Python adds some."""
        fields = []
        for name in sorted(set(node._fields) - _NOT_CODE):
            described = self._tree(getattr(node, name, None))
            if described not in (None, []):
                fields.append((name, described))
        return [type(node).__name__, fields]

    def _formatted(self, parts: list[ast.expr]) -> Any:
        """Describe an f-string as text and values in turn. Pythons split its text differently."""
        pieces: list[Any] = [""]
        for part in parts:
            if isinstance(part, ast.Constant):
                pieces[-1] += part.value
            else:
                pieces += [self._tree(part), ""]
        self.fragments.update(pieces[::2])
        return ["f", pieces]

    def _dotted(self, node: ast.Name | ast.Attribute) -> list[Any]:
        """Describe a name or a chain of attributes, and note how the code uses each part."""
        base, path = split_dotted(node)
        attributes_read = path if isinstance(node.ctx, ast.Load) else path[:-1]
        self.words.update(attributes_read)
        names = (base.id, *path) if isinstance(base, ast.Name) else path
        self.passed.update(names[:-1] if node in self._callees else names)
        if not isinstance(base, ast.Name):
            match base, path:  # `type(self).__name__`
                case ast.Call(ast.Name("type"), [ast.Name(self._own)]), ("__name__", *_):
                    self.own_reads.add("__name__")
            return [self._tree(base), path]
        self.uses[base.id, *path] = None
        if base.id == self._own:
            if attributes_read[:1] == ("__class__",):
                attributes_read = attributes_read[1:]
            self.own_reads.update(attributes_read[:1])
            if not path or path[0] == "__dict__":
                self.hands_on_self = True
        if base.id in self._outer:
            number = self._numbers.setdefault(base.id, len(self._numbers))
            return [number, path]
        return [base.id, path]

    def _call(self, node: ast.Call) -> Any:
        """Describe a call, without the secrets, logins and builder's settings that it passes."""
        base, path = split_dotted(node.func)
        variable = base.id if isinstance(base, ast.Name) else ""
        method = path[-1] if path else ""
        if method:
            self.called.add(method)
        self._callees.add(node.func)
        callee = self._value_of(variable, path)
        if is_secret_class(callee):
            return "a secret"
        arguments = node.args
        left_out: Set[str] = set()
        if method == "__init__":
            left_out = self._settings
            # `Base.__init__(self)` does not give the builder away.
            arguments = [each for each in arguments if getattr(each, "id", "") != self._own]
        if _is_store_class(callee):
            if self._settings:  # A builder's constructor keeps the store, and a store may move.
                return "a store"
            left_out = LOGIN
        match method or variable, node.args:
            case "super", _:
                return ["super", self._tree(node.args[:1])]
            case "import_module" | "__import__", [ast.Constant(str(module)), *_]:
                self.imports.append(ImportedName("", module))
            case "import_module" | "__import__", _:
                self.computes_import = True
        keywords = [keyword for keyword in node.keywords if keyword.arg not in left_out]
        return self._fields(ast.Call(node.func, arguments, keywords))

    def _value_of(self, variable: str, path: Dotted) -> object:
        """Return what an outer variable holds, followed through modules only, or else None."""
        value = self._scope.get(variable) if variable in self._outer else None
        for attribute in path:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        return value


def _is_store_class(kind: object) -> bool:
    return isinstance(kind, type) and all(hasattr(kind, method) for method in METHODS)


def split_dotted(node: ast.expr) -> tuple[ast.expr, Dotted]:
    """Split an expression such as `f(x).a.b` into its base `f(x)` and `("a", "b")`."""
    path: Dotted = ()
    while isinstance(node, ast.Attribute):
        path = (node.attr, *path)
        node = node.value
    return node, path


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[ImportedName]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield ImportedName(alias.asname or alias.name, module, (alias.name,))
        elif alias.asname:
            yield ImportedName(alias.asname, alias.name)
        else:  # `import a.b` loads `a.b` and binds `a`
            package = alias.name.partition(".")[0]
            yield ImportedName(package, package)
