"""Finding and digesting one part of a module, in the same way in the run's process and a worker.

A *part* is a variable, an attribute, or the code or documentation of a function or class. A part's
`Address` says where to find it in either process. Its `Signature` shows whether the two processes
have the same content there.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import Enum, auto
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from prefect_builders.incremental.fingerprint import (
    classes,
    definitions,
    documentation,
    source_code,
)
from prefect_builders.incremental.fingerprint.changes import MISSING, Slot
from prefect_builders.incremental.fingerprint.origins import (
    Origins,
    folders_of,
    location_of,
    title_of,
)
from prefect_builders.incremental.fingerprint.plain import hashed
from prefect_builders.incremental.fingerprint.values import (
    ABSENT,
    TOO_LARGE,
    ValueReader,
    ValueSnapshot,
)
from prefect_builders.stores import as_store
from prefect_builders.stores.secrets import Reference

SMALL = 20_000
"""The limit on the number of objects read from one value, except when read for a fingerprint."""


class Kind(Enum):
    """How a part belongs to its *holder*, which is the module, class or function that has it."""

    ATTRIBUTE = auto()
    CLOSED_OVER = auto()
    CODE = auto()
    SOURCE = auto()
    """The text of a function that an import hook has rewritten, as pytest does."""
    DOCUMENTATION = auto()


class Address(NamedTuple):
    """Where a part is, in a form that means the same in every process.

    For a module's variable, `holder` is the module's name: `config.RATE` is at
    `Address("config", Kind.ATTRIBUTE, "RATE")`. For any other part, `holder` is the number that
    `PartList` gave to the function, class or module. Code and documentation have no `name`.
    """

    holder: str | int
    kind: Kind
    name: str = ""

    @property
    def is_value(self) -> bool:
        return self.kind in (Kind.ATTRIBUTE, Kind.CLOSED_OVER)


class Signature(NamedTuple):
    """The two digests by which a worker and the run compare a part. They are never stored."""

    counted: str
    """The digest of the part as the fingerprint sees it, or "" if it is not in the fingerprint."""
    exact: str
    """A digest that also covers secrets, untracked attributes and the addresses of stores."""


@dataclass
class ModulePart:
    """One part, as the run's process describes it to the workers.

    Attributes
    ----------
    label : str
        The part's name in error messages, such as "variable config.RATE".
    leads_to : list of int
        The number of each function, class and module that the part holds, in order.
    copy : bytes or Proxy, optional
        The pickled value, if there is one. For a large value this is a proxy, which pickles the
        value only when a worker asks for it.
    is_assigned : bool
        Whether the user's code may have changed the value since the import. It is also set for a
        copied value that holds a store which lives only in the run's process.
    is_optional : bool
        Whether a worker may go on with its own value if it cannot be given a copy of the run's.
    is_client : bool
        Whether the value holds an object that cannot be looked into, such as a connection. The
        `exact` digest covers only the settings of such an object.
    unused_digest : str
        The `counted` digest that the value had before an earlier run changed it, as by filling a
        cache, or else "". A worker that cannot get a copy may keep a value with this digest.
    """

    address: Address
    label: str
    signature: Signature
    leads_to: list[int]
    copy: Any = None
    is_assigned: bool = False
    is_optional: bool = False
    is_client: bool = False
    unused_digest: str = ""


class Inspected(NamedTuple):
    """A part's signature and reading, and the functions, classes and modules that it holds."""

    signature: Signature
    reading: ValueSnapshot
    """The snapshot used for the `exact` digest. It is `TOO_LARGE` beyond `SMALL` objects."""
    code: tuple[Any, ...]


class Inspector:
    """Computes the signatures of parts, in the same way in every process.

    `modules` names the user's modules, which must be imported already. `untracked` names the
    attributes that the `counted` digest leaves out of objects.
    """

    def __init__(self, modules: list[str], untracked: Set[str]) -> None:
        homes = [location_of(sys.modules[name]) for name in modules]
        self._origins = Origins(homes)
        self._untracked = untracked

    def inspect(self, holder: Any, address: Address, counts: bool) -> Inspected:
        """Digest one part. `counts` says whether the part is in the fingerprint."""
        value = value_at(holder, address)
        if value is MISSING:
            return Inspected(Signature(ABSENT.digest if counts else "", ""), ABSENT, ())
        folders = folders_of(location_of(holder))
        # Mere use changes a client's pool and cookies, so the exact digest leaves them out.
        reader = ValueReader(
            self._origins, folders, frozenset(), looks_into_clients=False, max_objects=SMALL
        )
        exact = reader.read(value)
        counted = ValueSnapshot("")
        if counts:
            counted = ValueReader(self._origins, folders, self._untracked).read(value)
        code = (*exact.code, *counted.code)
        named = code if exact is TOO_LARGE else exact.code
        details = [exact.digest, *map(title_of, named), *map(_revealed, reader.secrets)]
        details += [as_store(store).identity for store in exact.stores]
        if not exact.complete:
            details.append(re.sub(r"0x\w+", "", repr(value)))  # A repr may name a database.
            details.append(_statements_making(holder, address.name))
        return Inspected(Signature(counted.digest, hashed(details)), exact, code)


def _statements_making(holder: Any, name: str) -> str:
    """Return a digest of the statements that set up a module's variable, or "" for other holders.

    When a value cannot be looked into, the fingerprint uses these statements too. An example is the
    statement `CLIENT = MongoClient(URL)`.
    """
    if not isinstance(holder, ModuleType):
        return ""
    body = source_code.module_in(holder.__file__ or "").body
    return definitions.statements_making(name, body, vars(holder)).digest


def _revealed(secret: Any) -> str:
    """Return the text by which two processes compare a secret.

    A reference to a secret is left unresolved, as each machine looks it up for itself.
    """
    return repr(secret if isinstance(secret, Reference) else secret.get_secret_value())


def value_at(holder: Any, address: Address) -> Any:
    """Return a part's value in this process, or `MISSING`."""
    match address.kind:
        case Kind.ATTRIBUTE if address.name in ("__defaults__", "__kwdefaults__"):
            return getattr(holder, address.name)
        case Kind.ATTRIBUTE:
            return vars(holder).get(address.name, MISSING)
        case Kind.CLOSED_OVER:
            return Slot(cells_of(holder).get(address.name), address.name, MISSING).now().value
        case Kind.SOURCE:
            return [ast.dump(node) for node in source_code.definitions(holder)]
        case Kind.DOCUMENTATION:
            return documentation.documentation_of(holder)
    return _code_of(holder)


def assign(holder: Any, address: Address, value: Any) -> None:
    """Replace a part's value in this process."""
    if address.kind is Kind.CLOSED_OVER:
        cells_of(holder)[address.name].cell_contents = value
    else:
        setattr(holder, address.name, value)


def cells_of(function: FunctionType) -> dict[str, Any]:
    """Return the cells of a function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _code_of(node: Any) -> list[Any]:
    """Return the facts by which the code of a function, module or class is compared."""
    if isinstance(node, FunctionType):
        syntax = definitions.of_function(node)
        return [syntax.digest, list(syntax.uses), documentation.inner_documentation(node)]
    if isinstance(node, ModuleType):
        return sorted(_variable_names(node))
    return [classes.declaration(node), list(_behaviour_names(node))]


def _variable_names(module: ModuleType) -> Iterator[str]:
    for name, value in vars(module).items():
        if name.isidentifier() and not (name.startswith("__") or isinstance(value, ModuleType)):
            yield name


def _behaviour_names(kind: type) -> Iterator[str]:
    """Yield the names of a class's methods, and of its attributes that override inherited ones."""
    for name, member in classes.members(kind):
        hides = any(name in vars(base) for base in kind.__mro__[1:])
        if hides or source_code.function_behind(member):
            yield name
